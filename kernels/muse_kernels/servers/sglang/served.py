"""Tells the server's log who serves each part."""

import functools
import logging
from typing import NamedTuple

from muse_kernels.servers.sglang import SWITCH

LOG = logging.getLogger("muse_kernels")


class SomeLayers(NamedTuple):
    """An obstacle in only some of a model's layers. The others are ours."""

    theirs: int
    total: int
    reason: str


Obstacle = str | SomeLayers | None


def obstacle_among(reasons: list[str | None]) -> Obstacle:
    """A model's obstacle, from why each of its layers is SGLang's. A layer that is ours has None."""
    if not (found := list(filter(None, reasons))):
        return None
    reason = "; ".join(dict.fromkeys(found))
    return reason if len(found) == len(reasons) else SomeLayers(len(found), len(reasons), reason)


@functools.cache  # so each line comes once
def report(part: str, obstacle: Obstacle = None) -> None:
    if isinstance(obstacle, SomeLayers):
        LOG.warning("%s: %s is SGLang's in only %d of %d layers, because %s", SWITCH, part, *obstacle)
    elif obstacle:
        LOG.warning("%s: %s is SGLang's, because %s", SWITCH, part, obstacle)
    else:
        LOG.info("%s: %s is ours", SWITCH, part)
