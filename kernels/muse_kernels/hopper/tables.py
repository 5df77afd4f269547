"""Tables of measured tilings."""

from typing import TypeVar

Tiling = TypeVar("Tiling")


def tiling_for(size: int, tilings: dict[int, Tiling], otherwise: Tiling) -> Tiling:
    """`tilings` maps the largest size that each serves to it, in rising order."""
    return next((tiling for most, tiling in tilings.items() if size <= most), otherwise)
