"""Commands that only read: `equivalent`, `score`, `compare` and `boards`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import check_equivalence
from kernelproof.archive.rescoring import rescore
from kernelproof.boards.registry import BOARDS, board_names, find_board
from kernelproof.cli.output import JsonFlag, finish, print_json, print_note, print_table
from kernelproof.errors import InputError, Refusal
from kernelproof.records.files import read_json, validate
from kernelproof.records.run import Run
from kernelproof.report.tables import RunOutline, Table, compare_cases, microseconds, times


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
    scored, board = found.scored, BOARDS.get(found.problem or "")
    score_us = (
        board.baseline_us / scored.speedup
        if board and board.baseline_us and len(scored.cases) == len(board.scored)
        else None
    )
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


def _outline(path: Path) -> RunOutline:
    if "format_version" in (document := read_json(path)):  # ours, which may have no baseline to be scored against
        run = validate(Run, document, path)
        return RunOutline(run.problem, run.summary.speedup, {benchmark.name: benchmark for benchmark in run.benchmarks})
    found = rescore(path)
    return RunOutline(found.problem, found.scored.speedup, dict(zip(found.names, found.scored.cases, strict=True)))


def compare(a: Path, b: Path, as_json: JsonFlag = False) -> None:
    """Show two runs of one board case by case."""
    left, right = _outline(a), _outline(b)
    if left.problem and right.problem and left.problem != right.problem:
        raise InputError(f"{a} is a run of {left.problem} and {b} of {right.problem}")
    cases = compare_cases(left, right)
    if as_json:
        speedups = {"a_speedup": left.speedup, "b_speedup": right.speedup}
        print_json({"problem": left.problem or right.problem, **speedups, "cases": [asdict(case) for case in cases]})
        return
    rows = [[case.case, microseconds(case.a_ns), microseconds(case.b_ns), times(case.b_over_a)] for case in cases]
    print_table(Table(["Case", "A (us)", "B (us)", "B over A"], rows))
    print(f"\nspeedup: A {times(left.speedup)}, B {times(right.speedup)}")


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
                "tests": [{"name": case.name, **case.identity} for case in board.tests],
                "probes": [{"name": case.name, **case.identity} for case in board.probes],
                "scored": [{"name": case.name, **case.identity} for case in board.scored],
            }
            for board in found
        ]
        print_json({"boards": listed})
        return
    rows = [[b.name, b.title, str(len(b.tests)), str(len(b.scored)), f"{b.baseline_us or '-'}"] for b in found]
    print_table(Table(["Board", "Problem", "Tests", "Scored cases", "Official baseline (us)"], rows), text_columns=2)
