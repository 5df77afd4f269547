"""The environment variable that turns a plug-in on, and the lines in the server's log that answer it."""

import functools
import logging
import os
from typing import NamedTuple

from muse_kernels.servers.obstacles import Obstacle, SomeLayers

COPIES = "copies"  # a further word for a switch: the server's own matrices stay beside the packed ones


class Switch(NamedTuple):
    variable: str
    server: str  # as the log names it
    logger: str
    parts: tuple[str, ...]  # that "all" stands for

    def words(self) -> list[str]:
        words = os.environ.get(self.variable, "").replace(",", " ").lower().split()
        known = (*self.parts, COPIES)
        if unknown := [word for word in words if word not in (*known, "all")]:
            raise ValueError(f'{self.variable} has "{unknown[0]}"; give "all", or any of {", ".join(known)}')
        return words

    def chosen_parts(self) -> list[str]:
        words = self.words()
        return [part for part in self.parts if part in words or "all" in words]

    def report(self, part: str, obstacle: Obstacle = None) -> None:
        """Tells the log who serves the part, unless it has been told just that before."""
        _report(self, part, obstacle)


@functools.cache
def _report(switch: Switch, part: str, obstacle: Obstacle) -> None:
    log, names = logging.getLogger(switch.logger), (switch.variable, part, switch.server)
    if isinstance(obstacle, SomeLayers):
        log.warning("%s: %s is %s's in only %d of %d layers, because %s", *names, *obstacle)
    elif obstacle:
        log.warning("%s: %s is %s's, because %s", *names, obstacle)
    else:
        log.info("%s: %s is ours", switch.variable, part)
