"""The `compare` command."""

from dataclasses import asdict
from pathlib import Path

from kernelproof.archive.comparison import compare_runs
from kernelproof.cli.options import JsonFlag
from kernelproof.cli.output import print_json, print_lines, print_table
from kernelproof.report.tables import Table, microseconds, times


def compare(a: Path, b: Path, as_json: JsonFlag = False) -> None:
    """Show two runs of one board case by case."""
    left, right, cases = compare_runs(a, b)
    if as_json:
        speedups = {"a_speedup": left.speedup, "b_speedup": right.speedup}
        print_json({"problem": left.problem or right.problem, **speedups, "cases": [asdict(case) for case in cases]})
        return
    rows = [[case.case, microseconds(case.a_ns), microseconds(case.b_ns), times(case.b_over_a)] for case in cases]
    print_table(Table(["Case", "A (us)", "B (us)", "B over A"], rows))
    print_lines("", f"speedup: A {times(left.speedup)}, B {times(right.speedup)}")
