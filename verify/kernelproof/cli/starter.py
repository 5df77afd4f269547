"""The `starter` command."""

import typer

from kernelproof.cli.options import JsonFlag
from kernelproof.cli.output import print_json
from kernelproof.plugin.description import starter_of
from kernelproof.plugin.registry import find_board
from kernelproof.records.files import read_bytes, read_text


def starter(board: str, as_json: JsonFlag = False) -> None:
    """Print a board's naive submission, which states the problem."""
    path = starter_of(find_board(board))
    if as_json:
        print_json({"board": board, "source": read_text(path)})
    else:
        typer.echo(read_bytes(path), nl=False)
