"""A sign of life from long work, where no bar is drawn."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from kernelproof.cli.output import print_note

EVERY_S = 10


@contextlib.contextmanager
def working(what: str | Callable[[], str]) -> Iterator[None]:
    """Work that ends sooner prints nothing."""
    started, ended = time.monotonic(), threading.Event()

    def report() -> None:
        while not ended.wait(EVERY_S):
            print_note(f"{what() if callable(what) else what}: {time.monotonic() - started:.0f} s so far")

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
