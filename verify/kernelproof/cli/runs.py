"""Saving a run, and putting its verdict into words."""

from pathlib import Path
from typing import Any

import typer

from kernelproof.cli.output import new_file, write_file
from kernelproof.judge.host.supervise import Judgement
from kernelproof.records.base import Failure
from kernelproof.records.files import to_json
from kernelproof.records.run import Run
from kernelproof.rules.status import run_status

INTERRUPTED_STATUS = 130


def stop_if_interrupted(failure: Failure | None) -> None:
    if failure and failure.kind == "interrupted":
        raise typer.Exit(INTERRUPTED_STATUS)


def save_run(judgement: Judgement, out: Path) -> Path:
    """`out` is a folder or a .json file."""
    run = judgement.run
    stem = f"{run.problem}-{run.finished_at.replace('-', '').replace(':', '')}"
    write_file(path := out if out.suffix == ".json" else new_file(out, stem), to_json(run.model_dump(mode="json")))
    if judgement.output:
        write_file(path.with_suffix(".log"), judgement.output.encode())
    return path


def verdict_line(run: Run) -> str:
    summary = run.summary
    if run.failure:
        return f"{run.verdict}: {run.failure}"
    if summary.speedup and summary.speedup_ci:
        low, high = summary.speedup_ci
        return f"PASSED: {summary.speedup:.3f}x (95% interval {low:.3f} to {high:.3f}), score {summary.score_us:.1f} us"
    count = len(run.tests + run.hidden + run.probes) + len(run.benchmarks)
    return f"PASSED: {count} cases; a {run.mode} run with no score"


def run_report(file: Path, saved: Path, run: Run) -> dict[str, Any]:
    shown = run.model_dump(mode="json", include={"problem", "mode", "summary", "failure"})
    return {"file": str(file), "run": str(saved), **shown, "status": run_status(run), "verdict": run.verdict}
