"""Why a part stays the server's own, in all of a model's layers or in some."""

from typing import NamedTuple


class SomeLayers(NamedTuple):
    """An obstacle in only some of a model's layers. The others are ours."""

    theirs: int
    total: int
    reason: str


Obstacle = str | SomeLayers | None


def obstacle_among(reasons: list[str | None]) -> Obstacle:
    """A model's obstacle, from why each of its layers is the server's. A layer that is ours has None."""
    if not (found := list(filter(None, reasons))):
        return None
    reason = "; ".join(dict.fromkeys(found))
    return reason if len(found) == len(reasons) else SomeLayers(len(found), len(reasons), reason)
