"""The `new-board` command."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from kernelproof.cli.options import JsonFlag
from kernelproof.cli.output import print_json, print_lines
from kernelproof.formats.folders import write_folder


def new_board(
    name: str,
    out: Annotated[Path | None, typer.Option(help="The package's folder. Default: NAME.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the package of a new board, with a small working problem to replace."""
    from kernelproof.formats.scaffold import board_files

    write_folder(folder := out or Path(name), board_files(name))
    starter = folder / "src" / name / "starter.py"
    if as_json:
        print_json({"name": name, "folder": str(folder), "starter": str(starter)})
    else:
        install = shlex.join(["pip", "install", "--editable", str(folder.absolute())])
        judge = shlex.join(["kernelproof", "judge", str(starter), "--device", "cpu"])
        print_lines(f"The board is in {folder}. Next:", "", install, judge)
