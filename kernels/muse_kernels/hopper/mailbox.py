"""Hands partial results from one program to another within a launch.

A word is its own flag: zero means "not yet". That costs one trip through L2, where a counter
would cost three (store, count, load). The collector clears what it has read, ready for the next
launch. Collectors come last in their grid, so everything they wait for has already started.
"""

import triton
import triton.language as tl

from muse_kernels.hopper.launch import INTERPRETED

NEGATIVE_ZERO = tl.constexpr(-(2**31))
HAS_ATOMIC_STORE = tl.constexpr(hasattr(tl, "atomic_store") and not INTERPRETED)  # Triton 3.9 compiles one
AWAIT_WORD = tl.constexpr("""{
.reg .pred missing;
again: setp.eq.s32 missing, $0, 0;
@missing ld.volatile.global.b32 $0, [$1];
@missing bra again;
}""")


@triton.jit
def post(slots: tl.tensor, words: tl.tensor, mask: tl.tensor) -> None:
    """`words` hold floating-point values, so a zero can travel with its top sign bit set."""
    flagged = tl.where(words == 0, NEGATIVE_ZERO, words)
    if HAS_ATOMIC_STORE:
        tl.atomic_store(slots, flagged, mask, sem="relaxed", scope="gpu")
    else:
        # ptxas makes the same instruction of this, which a test holds it to. Inline PTX is no way out: every thread
        # with a copy of a small tile would run it, and a late copy could land after the collector has cleared the slot.
        tl.store(slots, flagged, mask, cache_modifier=".cg")


@triton.jit
def collect(slots: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The posted words, and negative zero outside `mask`."""
    words = tl.load(slots, mask, NEGATIVE_ZERO, volatile=True)
    while tl.max((words == 0).to(tl.int32)) != 0:
        words = tl.load(slots, mask, NEGATIVE_ZERO, volatile=True)
    # Several threads hold copies of a small tile, and the test above saw only one of them. Each
    # makes sure of its own, and all must have done so before one clears the slots.
    if not INTERPRETED:
        words = tl.inline_asm_elementwise(AWAIT_WORD, "=r,l,0", [slots, words], tl.int32, False, 1)
    tl.debug_barrier()
    tl.store(slots, 0, mask)
    return words
