"""Several runs side by side, each supervised by a thread."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

from kernelproof.judge.host.process import STOPPING

Item = TypeVar("Item")
Answer = TypeVar("Answer")


def side_by_side(run: Callable[[Item], Answer], items: Iterable[Item], count: int) -> Iterator[Answer]:
    """In the order in which they finish.

    Ctrl-C reaches only this thread. It then stops the others, and gives what they have before passing it on.
    """
    with ThreadPoolExecutor(count) as pool:
        pending = {pool.submit(run, item): None for item in items}
        try:
            for future in as_completed(list(pending)):
                del pending[future]
                yield future.result()
        except KeyboardInterrupt:
            running = [future for future in pending if not future.cancel()]
            STOPPING.set()
            yield from (future.result() for future in running)
            raise
        finally:
            STOPPING.set()
            pool.shutdown(cancel_futures=True)
            STOPPING.clear()
