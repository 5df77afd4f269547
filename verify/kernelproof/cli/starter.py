"""The `starter` command."""

import typer

from kernelproof.plugin.registry import find_board


def starter(board: str) -> None:
    """Print a board's naive submission, which states the problem."""
    typer.echo(find_board(board).starter.read_bytes(), nl=False)
