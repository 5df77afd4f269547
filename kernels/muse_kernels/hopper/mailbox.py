"""Hands partial results from one program to another within a launch.

A word is its own flag: zero means "not yet". That costs one trip through L2, where a counter
would cost three (store, count, load). The collector clears what it has read, ready for the next
launch. Collectors come last in their grid, so everything they wait for has already started.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.launch import INTERPRETED
from muse_kernels.hopper.memory import load_global, store_global
from muse_kernels.hopper.threads import Registers, ballot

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
    """Stores `words` in the mailbox. They hold floating-point values, so a zero travels with its top sign bit set."""
    flagged = tl.where(words == 0, NEGATIVE_ZERO, words)
    if HAS_ATOMIC_STORE:
        tl.atomic_store(slots, flagged, mask, sem="relaxed", scope="gpu")
    else:
        # ptxas makes the same instruction of this, which a test holds it to. Inline PTX is no way out: every thread
        # with a copy of a small tile would run it, and a late copy could land after the collector has cleared the slot.
        tl.store(slots, flagged, mask, cache_modifier=".cg")


@triton.jit
def collect(slots: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Waits for the posted words, clears their slots and returns them. Outside `mask` the result is negative zero."""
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


@gluon.jit
def post_words(slots: gl.tensor, words: Registers, guard: gl.tensor) -> None:
    """Does for one thread of a Gluon kernel what `post` does for a tile."""
    store_global(slots, [gl.where(word == 0, NEGATIVE_ZERO, word) for word in words], guard, "st.relaxed.gpu.global")


@gluon.jit
def _has_zero(words: Registers) -> gl.tensor:
    least = words[0].to(gl.uint32)
    for i in gl.static_range(1, len(words)):
        least = gl.minimum(least, words[i].to(gl.uint32))
    return least == 0


@gluon.jit
def are_posted(words: Registers, wanted: gl.tensor) -> gl.tensor:
    """Returns whether every lane that wants its words of a mailbox has them all."""
    return ballot(_has_zero(words) & wanted) == 0


@gluon.jit
def collect_words(slots: Registers, wanted: Registers, widths: Registers) -> Registers:
    """A warp waits for `widths[i]` words at each of `slots[i]`, and clears them. Unwanted ones read as zero."""
    rows = [[gl.to_tensor(0) for _ in indices(width)] for width in widths]
    missing = [gl.to_tensor(is_wanted) for is_wanted in wanted]
    is_waiting = True
    while is_waiting:  # only what is missing is read again, or the polls would hold up the posts
        rows = [load_global(slots[i], missing[i], rows[i], "ld.relaxed.gpu.global") for i in indices(len(slots))]
        missing = [wanted[i] & _has_zero(rows[i]) for i in indices(len(slots))]
        is_missing = False
        for i in gl.static_range(len(slots)):
            is_missing |= missing[i]
        is_waiting = ballot(is_missing) != 0
    for i in gl.static_range(len(slots)):
        store_global(slots[i], [gl.to_tensor(0) for _ in rows[i]], wanted[i])
    return rows
