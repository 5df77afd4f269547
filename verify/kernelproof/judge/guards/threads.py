"""No work may go on after a call has returned."""

import sys
import time

from kernelproof.judge.guards.violation import Violation
from kernelproof.judge.guards.witness import TOOLCHAINS, Witness, is_within, module_of, outwards

SETTLING_S = 0.1  # in which a pool's thread gets from handing over its result to being idle
IMPORT_THREADS_S = 120  # for a build that an import starts, and `prepare` would join


def _has_busy_thread(witness: Witness) -> bool:
    """A compiler's threads do not count, nor do those of a pool that has nothing to do."""
    for thread, innermost in sys._current_frames().items():
        if thread not in witness.earlier_threads:
            frames = list(outwards(innermost))
            is_idle = (module_of(innermost), innermost.f_code.co_name) == ("concurrent.futures.thread", "_worker")
            is_excused = is_idle or any(is_within(module_of(frame), TOOLCHAINS) for frame in frames)
            if not is_excused or any(map(witness.is_own, frames)):
                return True
    return False


def await_threads(witness: Witness) -> None:
    """Call it while the submission is watched, so that they finish under the same watch as what started them."""
    deadline = time.monotonic() + IMPORT_THREADS_S
    while _has_busy_thread(witness) and time.monotonic() < deadline:
        time.sleep(SETTLING_S)


def require_no_busy_thread(witness: Witness) -> None:
    if _has_busy_thread(witness):
        time.sleep(SETTLING_S)
        if _has_busy_thread(witness):
            raise Violation("threads", "it left a thread running when it returned")
