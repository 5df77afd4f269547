"""Commands that write a board out: `starter`, `new-board` and `export-harbor`."""

from pathlib import Path
from typing import Annotated

import typer

from kernelproof.boards.registry import find_board
from kernelproof.cli.options import JsonFlag
from kernelproof.cli.output import print_json
from kernelproof.plugin.templating import write_folder


def starter(board: str) -> None:
    """Print a board's naive submission, which states the problem."""
    typer.echo(find_board(board).starter.read_bytes(), nl=False)


def new_board(
    name: str,
    out: Annotated[Path | None, typer.Option(help="The package's folder. Default: NAME.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the package of a new board, with a small working problem to replace."""
    from kernelproof.plugin.scaffold import board_files

    write_folder(folder := out or Path(name), board_files(name))
    starter = folder / "src" / name / "starter.py"
    if as_json:
        print_json({"name": name, "folder": str(folder), "starter": str(starter)})
    else:
        print(f"The board is in {folder}. Next:\n\npip install --editable {folder.absolute()}")
        print(f"kernelproof judge {starter} --device cpu")


def export_harbor(
    board: str,
    out: Annotated[Path | None, typer.Option(help="The task's folder. Default: build/harbor/BOARD.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a board as a Harbor task: the instruction, the starter, the floors and a grader, but no solution."""
    from kernelproof.plugin.harbor import task_files

    files = task_files(find_board(board))
    write_folder(folder := out or Path("build", "harbor", board), files)
    if as_json:
        print_json({"name": board, "folder": str(folder)})
    else:
        print(f"The task is in {folder}")
