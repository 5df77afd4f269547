"""What a reader should know of a board that was made from a problem's files, or that lacks some of the usual checks."""

from collections.abc import Iterator

from kernelproof.records.board import BoardRecord


def problem_notes(board: BoardRecord) -> Iterator[str]:
    """Whole sentences, as plain text."""
    if origin := board.origin:
        sizes = ", ".join(f"{name}={value}" for name, value in origin.sizes.items())
        resized = f", with {sizes} in place of its own sizes" if sizes else ""
        yield f"The problem is {origin.label}, in the {origin.format} format{resized}. The record holds its source."
    lacking = [
        name for name, has in (("floors", board.has_floors), ("hidden shapes", board.has_hidden_cases)) if not has
    ]
    if lacking:
        yield f"It has no {' and no '.join(lacking)}."
