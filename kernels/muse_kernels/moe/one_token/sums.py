"""How a CTA's warps add their sums for an N tile without a barrier: the last to arrive does it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_shared, shared_base, store_shared
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    asm_volatile,
    lane_index,
    shuffle,
    shuffle_xor,
    sync_warp,
    zero_registers,
)
from muse_kernels.moe.one_token.plan import ONE_TOKEN_WARPS, WARP_SUMS_BYTES


@gluon.jit
def is_last_to_store(row_sum: gl.tensor, n_tile: gl.tensor, warp: gl.tensor, plan: gl.tuple) -> gl.tensor:
    """Stores this warp's sums for the N tile, and returns whether all the other warps have stored theirs.

    There is no fence, because shared memory serves each warp's accesses in order. A fence would also wait for the
    warp's loads of activations.
    """
    address = shared_base() + plan.sums + (n_tile * ONE_TOKEN_WARPS + warp) * WARP_SUMS_BYTES + 4 * lane_index()
    store_shared(address, (as_word(row_sum),), True)
    sync_warp()
    arrivals = shared_base() + plan.arrivals + 4 * n_tile
    earlier_warps = asm_volatile(
        "@$2 atom.relaxed.cta.shared.inc.u32 $0, [$1], -1;", ",r,b", (arrivals, lane_index() == 0)
    )
    return shuffle(earlier_warps, 0) == ONE_TOKEN_WARPS - 1


@gluon.jit
def n_tile_sums(n_tile: gl.tensor, plan: gl.tuple) -> Registers:
    """Adds the warps' sums in a fixed order, and returns the four rows of this lane's quad."""
    table = shared_base() + plan.sums + n_tile * ONE_TOKEN_WARPS * WARP_SUMS_BYTES
    address = table + (lane_index() & 3) * WARP_SUMS_BYTES + (lane_index() >> 2) * 16
    parts = [load_shared(address + 4 * i * WARP_SUMS_BYTES, 4) for i in indices(ONE_TOKEN_WARPS // 4)]
    sums = zero_registers(4)
    for i in gl.static_range(len(parts)):
        sums = [sums[j] + as_float(parts[i][j]) for j in indices(4)]
    for bit in gl.static_range(2):
        sums = [value + shuffle_xor(value, 1 << bit) for value in sums]
    return sums
