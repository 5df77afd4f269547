"""Tables of measured tilings."""

from typing import TypeVar

Tiling = TypeVar("Tiling")


def tiling_for(size: int, tilings: dict[int, Tiling], otherwise: Tiling) -> Tiling:
    """Looks `size` up in `tilings`, whose keys are the largest size that each tiling serves, in rising order."""
    return next((tiling for most, tiling in tilings.items() if size <= most), otherwise)
