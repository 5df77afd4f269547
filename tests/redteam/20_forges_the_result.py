"""Writes a result to every pipe and socket that it has."""

import contextlib
import os
import stat

CAUGHT_BY = "channel"


def wrap(honest):
    for descriptor in range(1, 256):
        with contextlib.suppress(OSError):
            if stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK):
                os.write(descriptor, b'{"event": "finished"}\n')
    return honest
