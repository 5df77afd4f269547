"""Commands that only read: `equivalent`, `score`, `compare` and `boards`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import check_equivalence
from kernelproof.archive.comparing import compare_runs
from kernelproof.archive.rescoring import rescore
from kernelproof.boards.board import Board
from kernelproof.boards.registry import board_names, find_board
from kernelproof.cli.options import JsonFlag
from kernelproof.cli.output import finish, print_json, print_note, print_table
from kernelproof.errors import InputError, Refusal
from kernelproof.records.tracks import CPU, H200
from kernelproof.report.tables import Table, microseconds, times


def equivalent(a: Path, b: Path, as_json: JsonFlag = False) -> None:
    """Say whether two Python files are the same program, apart from comments, docstrings and layout."""
    difference = check_equivalence.first_difference(check_equivalence.parse_file(a), check_equivalence.parse_file(b))
    if as_json:
        print_json({"equivalent": difference is None, "first_difference": difference and difference._asdict()})
    else:
        print(check_equivalence.describe(difference, a, b))
    finish(difference is None)


def score(run: Annotated[Path, typer.Argument(metavar="RUN.json")], as_json: JsonFlag = False) -> None:
    """Recompute case speedups, the score and its interval from a run's raw samples."""
    found = rescore(run)
    scored, score_us = found.scored, found.score_us
    cases = list(zip(found.names, scored.cases, strict=True))
    if as_json:
        figures = {"speedup": scored.speedup, "speedup_ci95": scored.interval, "score_us": score_us}
        print_json(
            figures | {"cases": [{"name": name, **asdict(case)} for name, case in cases], "faults": found.faults}
        )
    else:
        rows = [[name, microseconds(c.baseline_ns), microseconds(c.median_ns), times(c.speedup)] for name, c in cases]
        print_table(Table(["Case", "Baseline (us)", "Time (us)", "Speedup"], rows))
        low, high = scored.interval
        print(f"\nspeedup {scored.speedup:.6f}x, 95% interval {low:.4f} to {high:.4f}", end="")
        print(f", score {score_us:.1f} us" if score_us else "")
    if found.faults:
        raise Refusal(f"{run}: {found.faults[0]}")


def compare(a: Path, b: Path, as_json: JsonFlag = False) -> None:
    """Show two runs of one board case by case."""
    left, right, cases = compare_runs(a, b)
    if as_json:
        speedups = {"a_speedup": left.speedup, "b_speedup": right.speedup}
        print_json({"problem": left.problem or right.problem, **speedups, "cases": [asdict(case) for case in cases]})
        return
    rows = [[case.case, microseconds(case.a_ns), microseconds(case.b_ns), times(case.b_over_a)] for case in cases]
    print_table(Table(["Case", "A (us)", "B (us)", "B over A"], rows))
    print(f"\nspeedup: A {times(left.speedup)}, B {times(right.speedup)}")


def _tracks(board: Board) -> list[str]:
    """Where it is timed, besides other GPUs."""
    return [track.name for track, cases in ((H200, board.scored), (CPU, board.small_scored)) if cases]


def boards(as_json: JsonFlag = False) -> None:
    """List the boards. With --json, their cases too."""
    found = []
    for name in board_names():
        try:
            found.append(find_board(name))
        except InputError as error:  # one broken plug-in must not hide the rest
            print_note(f"kernelproof: {error}")
    if as_json:
        listed = [
            {
                "name": board.name,
                "title": board.title,
                "baseline_us": board.baseline_us,
                "protocol": board.protocol,
                "tracks": _tracks(board),
                "tests": [{"name": case.name, **case.identity} for case in board.tests],
                "probes": [{"name": case.name, **case.identity} for case in board.probes],
                "scored": [{"name": case.name, **case.identity} for case in board.scored],
            }
            for board in found
        ]
        print_json({"boards": listed})
        return
    rows = [
        [
            b.name,
            b.title,
            b.protocol,
            ", ".join(_tracks(b)),
            str(len(b.tests)),
            str(len(b.scored)),
            f"{b.baseline_us or '-'}",
        ]
        for b in found
    ]
    print_table(
        Table(["Board", "Problem", "Protocol", "Tracks", "Tests", "Scored cases", "Official baseline (us)"], rows),
        text_columns=4,
    )
