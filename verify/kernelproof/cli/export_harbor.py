"""The `export-harbor` command."""

from pathlib import Path
from typing import Annotated

import typer

from kernelproof.cli.options import JsonFlag
from kernelproof.cli.output import print_json, print_lines
from kernelproof.formats.folders import write_folder
from kernelproof.plugin.registry import find_board


def export_harbor(
    board: str,
    out: Annotated[Path | None, typer.Option(help="The task's folder. Default: build/harbor/BOARD.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a board as a Harbor task: the instruction, the starter, the floors and a grader, but no solution."""
    from kernelproof.formats.harbor import task_files

    files = task_files(find_board(board))
    write_folder(folder := out or Path("build", "harbor", board), files)
    if as_json:
        print_json({"name": board, "folder": str(folder)})
    else:
        print_lines(f"The task is in {folder}")
