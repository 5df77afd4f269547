"""Hands partial results from one program to another within a launch.

A word is its own flag: zero means "not yet". That costs one trip through L2, where a counter
would cost three (store, count, load). The collector clears what it has read, ready for the next
launch. Collectors come last in their grid, so everything they wait for has already started.
"""

import triton
import triton.language as tl

NEGATIVE_ZERO = tl.constexpr(-(2**31))


@triton.jit
def post(slots: tl.tensor, words: tl.tensor, mask: tl.tensor) -> None:
    """`words` hold floating-point values, so a zero can travel with its top sign bit set."""
    tl.store(slots, tl.where(words == 0, NEGATIVE_ZERO, words), mask, cache_modifier=".cg")


@triton.jit
def collect(slots: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The posted words, and negative zero outside `mask`."""
    words = tl.load(slots, mask, NEGATIVE_ZERO, volatile=True)
    while tl.max((words == 0).to(tl.int32)) != 0:
        words = tl.load(slots, mask, NEGATIVE_ZERO, volatile=True)
    tl.debug_barrier()  # a small tile is read by several threads, and all must have it before one clears it
    tl.store(slots, 0, mask)
    return words
