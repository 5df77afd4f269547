"""The `new-board` command."""

from pathlib import Path
from typing import Annotated

import typer

from kernelproof.cli.options import JsonFlag
from kernelproof.cli.output import print_json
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
        print(f"The board is in {folder}. Next:\n\npip install --editable {folder.absolute()}")
        print(f"kernelproof judge {starter} --device cpu")
