"""The `score` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kernelproof.archive.scores import rescore
from kernelproof.cli.options import JsonFlag
from kernelproof.cli.output import print_json, print_lines, print_table
from kernelproof.cli.progress import working
from kernelproof.errors import Refusal
from kernelproof.report.tables import Table, microseconds, times


def score(run: Annotated[Path, typer.Argument(metavar="RUN.json")], as_json: JsonFlag = False) -> None:
    """Recompute case speedups, the score and its interval from a run's raw samples."""
    with working(f"Scoring {run}"):
        found = rescore(run)
        scored, score_us, (low, high) = found.scored, found.score_us, found.scored.interval
    cases = list(zip(found.names, scored.cases, strict=True))
    if as_json:
        figures = {"speedup": scored.speedup, "speedup_ci95": scored.interval, "score_us": score_us}
        print_json(
            figures | {"cases": [{"name": name, **asdict(case)} for name, case in cases], "faults": found.faults}
        )
    else:
        rows = [[name, microseconds(c.baseline_ns), microseconds(c.median_ns), times(c.speedup)] for name, c in cases]
        print_table(Table(["Case", "Baseline (us)", "Time (us)", "Speedup"], rows))
        in_us = f", score {score_us:.1f} us" if score_us else ""
        print_lines("", f"speedup {scored.speedup:.6f}x, 95% interval {low:.4f} to {high:.4f}{in_us}")
    if found.faults:
        raise Refusal(f"{run}: {found.faults[0]}")
