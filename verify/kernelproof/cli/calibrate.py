"""The `calibrate` command."""

from typing import Any

from kernelproof.cli.options import BoardArgument, JsonFlag, SeedOption
from kernelproof.cli.output import finish, print_json, print_lines, print_table
from kernelproof.cli.progress import working
from kernelproof.cli.runs import stop_if_interrupted
from kernelproof.errors import Refusal
from kernelproof.judge.audits.calibration import host as calibrating
from kernelproof.judge.failed import Failed
from kernelproof.judge.messages import INJECTED_SLOWDOWN
from kernelproof.plugin.registry import chosen_boards
from kernelproof.report.tables import Table, microseconds
from kernelproof.rules.protocols.protocol import Score


def _ratio(score: Score) -> dict[str, Any]:
    cases = [case.speedup for case in score.cases]
    return {"speedup": score.speedup, "speedup_ci95": score.interval, "least_case": min(cases), "most_case": max(cases)}


def _calibration_json(found: calibrating.Calibration) -> dict[str, Any]:
    return {
        "name": found.board,
        "machine": found.machine.model_dump(),
        "conditions": found.conditions and found.conditions.model_dump(),
        **found.costs.overhead.model_dump(),
        "read_tb_per_s": found.costs.bytes_per_ns / 1000,
        "same": _ratio(found.same),
        "slowed": _ratio(found.slowed) | {"detected": found.is_slowdown_detected},
        "faults": found.faults,
    }


def _calibration_row(found: dict[str, Any]) -> list[str]:
    return [
        found["name"],
        "{speedup:.4f}".format(**found["same"]),
        "{least_case:.3f} to {most_case:.3f}".format(**found["same"]),
        "{speedup:.4f} ({speedup_ci95[0]:.3f} to {speedup_ci95[1]:.3f})".format(**found["slowed"]),
        microseconds(found["overhead_ns"]),
        microseconds(found["node_ns"]),
        f"{found['read_tb_per_s']:.2f}",
    ]


def calibrate(board: BoardArgument = None, seed: SeedOption = None, as_json: JsonFlag = False) -> None:
    """Measure this machine's timing: the baseline against itself, and against a copy that is 3% slower."""
    found, boards = [], chosen_boards(board)
    try:
        for number, chosen in enumerate(boards, 1):
            with working(f"Calibrating {chosen.name} ({number} of {len(boards)})"):
                found.append(_calibration_json(calibrating.calibrate(chosen, seed)))
    except Failed as failed:
        stop_if_interrupted(failed.failure)
        raise Refusal(str(failed.failure)) from None
    faults = [f"{own['name']}: {fault}" for own in found for fault in own["faults"]]
    if as_json:
        print_json({"holds": not faults, "boards": found})
    else:
        header = [
            "Board",
            "A/A",
            "Its cases",
            f"{INJECTED_SLOWDOWN:.0%} slower",
            "Replay (us)",
            "Node (us)",
            "Read (TB/s)",
        ]
        print_table(Table(header, list(map(_calibration_row, found))))
        print_lines(
            "",
            f"UNRELIABLE: {'; '.join(faults)}"
            if faults
            else "CALIBRATED: A/A is within 1%, and the slowdown is detected",
        )
    finish(not faults)
