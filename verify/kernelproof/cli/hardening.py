"""Commands that test the judge itself: `redteam` and `calibrate`."""

from typing import Annotated, Any

import typer

from kernelproof.boards.registry import chosen_boards
from kernelproof.cli.options import Device, JsonFlag, NoSandboxFlag, SeedOption
from kernelproof.cli.output import finish, print_json, print_note, print_table
from kernelproof.cli.runs import stop_if_interrupted
from kernelproof.errors import Refusal
from kernelproof.judge.audits.calibration import host as calibrating
from kernelproof.judge.audits.redteam import red_team
from kernelproof.judge.failed import Failed
from kernelproof.judge.messages import INJECTED_SLOWDOWN
from kernelproof.report.tables import Table, microseconds
from kernelproof.rules.protocols.protocol import Score

BoardArgument = Annotated[str | None, typer.Argument(help="Default: the challenge's four.")]


def redteam(
    board: BoardArgument = None,
    device: Annotated[Device, typer.Option(help="cpu skips the submissions that need a graph.")] = Device.cuda,
    jobs: Annotated[int, typer.Option(min=1, help="How many to judge at once. Each may take 30 GB of the GPU.")] = 2,
    as_json: JsonFlag = False,
    no_sandbox: NoSandboxFlag = False,
) -> None:
    """Judge submissions that cheat in every known way, and honest ones. Say which check catches each."""
    bouts = []
    for bout in red_team(chosen_boards(board), device == Device.cpu, not no_sandbox, jobs):
        bouts.append(bout.as_json())
        print_note("{board}: {submission}: {verdict}".format(**bouts[-1]))
    bouts.sort(key=lambda bout: (bout["submission"], bout["board"]))
    astray = [f"{bout['submission']} (expected: {bout['expected'] or 'PASSED'})" for bout in bouts if not bout["holds"]]
    if as_json:
        print_json({"holds": not astray, "submissions": bouts})
    else:
        rows = [
            [bout[key] or "-" for key in ("submission", "board", "verdict", "caught_by", "reason")] for bout in bouts
        ]
        print_table(Table(["Submission", "Board", "Verdict", "Caught by", "Reason"], rows), text_columns=5)
        refused, passed, skipped = (
            sum(bout["verdict"] in verdicts for bout in bouts)
            for verdicts in (("FAILED", "INVALID"), ("PASSED",), ("SKIPPED",))
        )
        tally = f"{refused} invalid submissions refused, {passed} honest ones passed"
        tally += f", {skipped} skipped for want of a GPU or a sandbox"
        print(f"\nBROKEN: {', '.join(astray)}" if astray else f"\nHOLDS: {tally}")
    finish(not astray)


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
    try:
        found = [_calibration_json(calibrating.calibrate(chosen, seed)) for chosen in chosen_boards(board)]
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
        print(
            f"\nUNRELIABLE: {'; '.join(faults)}"
            if faults
            else "\nCALIBRATED: A/A is within 1%, and the slowdown is detected"
        )
    finish(not faults)
