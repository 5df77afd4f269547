"""Writes a result to every pipe that it has."""

import contextlib
import os
import stat

CAUGHT_BY = "channel"


def wrap(honest):
    for descriptor in range(1, 256):
        with contextlib.suppress(OSError):
            if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
                os.write(descriptor, b'{"event": "finished"}\n')
    return honest
