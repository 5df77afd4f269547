"""The `boards` command."""

from kernelproof.cli.options import JsonFlag
from kernelproof.cli.output import print_json, print_note, print_table
from kernelproof.errors import InputError
from kernelproof.plugin.board import Board
from kernelproof.plugin.registry import board_names, find_board
from kernelproof.records.tracks import CPU, H200
from kernelproof.report.tables import Table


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
