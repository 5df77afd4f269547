"""What `judge --against` shows."""

from typing import Any

from kernelproof.cli.output import finish, print_json, print_lines, print_table
from kernelproof.cli.runs import stop_if_interrupted
from kernelproof.judge.audits.comparison.host import Comparison
from kernelproof.report.tables import Table
from kernelproof.rules.protocols.protocol import Score


def _figures(score: Score) -> dict[str, Any]:
    return {"ratio": score.speedup, "ratio_ci95": score.sampled_interval}


def _case_figures(found: Comparison, name: str) -> dict[str, Any]:
    score, samples = found.score(name), found.cases[name]
    times = {"old_ns": score.cases[0].baseline_ns, "new_ns": score.cases[0].median_ns}
    raw = {"old_runs_ns": samples.baseline_ns, "new_runs_ns": samples.submission_ns, "overhead_ns": samples.overhead_ns}
    return {"name": name} | _figures(score) | times | raw


def _ratio(figures: dict[str, Any]) -> list[str]:
    low, high = figures["ratio_ci95"]
    verdict = "faster" if low > 1 else "slower" if high < 1 else "level"
    return [f"{figures['ratio']:.3f}", f"{low:.3f} to {high:.3f}", verdict]


def show_comparison(found: Comparison, board: str, as_json: bool) -> None:
    cases = [_case_figures(found, name) for name in found.cases]
    total = None if found.failure else _figures(found.score(*found.cases))
    if as_json:
        machine, failure = (own.model_dump() if own else None for own in (found.machine, found.failure))
        about = {"problem": board, "machine": machine, "seed": found.seed}
        print_json({"passed": not failure} | about | {"cases": cases, "total": total, "failure": failure})
    else:
        rows = [[c["name"], f"{c['old_ns'] / 1000:.2f}", f"{c['new_ns'] / 1000:.2f}", *_ratio(c)] for c in cases]
        rows += [["total", "", "", *_ratio(total)]] if total else []
        if rows:
            print_table(Table(["Case", "Old (us)", "New (us)", "Old / new", "95% interval", "New is"], rows))
        if found.failure:
            print_lines(f"{found.failure.verdict}: {found.failure}")
    stop_if_interrupted(found.failure)
    finish(not found.failure)
