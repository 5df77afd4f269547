"""The `redteam` command."""

from typing import Annotated

import typer

from kernelproof.cli.options import BoardArgument, Device, JsonFlag, NoSandboxFlag
from kernelproof.cli.output import finish, print_json, print_lines, print_note, print_table
from kernelproof.judge.audits.redteam import red_team
from kernelproof.plugin.registry import chosen_boards
from kernelproof.report.tables import Table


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
        print_lines("", f"BROKEN: {', '.join(astray)}" if astray else f"HOLDS: {tally}")
    finish(not astray)
