"""Reductions over a warp in one instruction, and over sixteen warps."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices, padded
from muse_kernels.hopper.memory import load_shared, store_shared
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    asm_volatile,
    bar_sync,
    lane_index,
    shuffle,
    shuffle_xor,
    thread_index,
    warp_reduce_sum,
)

REDUCTION_BARRIER = gl.constexpr(15)
REDUCED_WARPS = gl.constexpr(16)
REDUCTION_BYTES = 4 * 4 * REDUCED_WARPS.value


@gluon.jit
def redux(word: gl.tensor, OPERATION: gl.constexpr) -> gl.tensor:
    return asm_volatile("redux.sync." + OPERATION + ".s32 $0, $1, -1;", ",r", (word,))


@gluon.jit
def in_integer_order(word: gl.tensor) -> gl.tensor:
    """Turns a float's bits into an integer that compares as the float does. It is its own inverse."""
    return word ^ (word >> 31 & 0x7FFFFFFF)


@gluon.jit
def warp_reduce_max(value: gl.tensor) -> gl.tensor:
    return as_float(in_integer_order(redux(in_integer_order(as_word(value)), "max")))


@gluon.jit
def reduce_scatter(values: Registers) -> gl.tensor:
    """Sums n values over each n neighbouring lanes, where n is 1, 2 or 4. Lane i gets the sum of value i % n."""
    gl.static_assert(len(values) == padded(len(values)) and len(values) <= 4)
    for bit in gl.static_range(len(values) // 2):
        is_odd = lane_index() >> bit & 1 == 1
        pairs = [(values[2 * i], values[2 * i + 1]) for i in indices(len(values) // 2)]
        sent = [shuffle_xor(gl.where(is_odd, pair[0], pair[1]), 1 << bit) for pair in pairs]
        values = [gl.where(is_odd, pairs[i][1], pairs[i][0]) + sent[i] for i in indices(len(pairs))]
    return values[0]


@gluon.jit
def _sync_team(TEAMS: gl.constexpr) -> None:
    THREADS: gl.constexpr = 32 * REDUCED_WARPS // TEAMS
    if TEAMS == 1:
        bar_sync(REDUCTION_BARRIER, THREADS)
    else:
        asm_volatile("bar.sync $1, $2;", ",r,n", (REDUCTION_BARRIER - thread_index() // THREADS, THREADS))


@gluon.jit
def _warp_sums(values: Registers) -> gl.tensor:
    """Sums n values over the warp, where n is 1, 2 or 4. Lane i gets the sum of value i % n.

    An SM shuffles for one warp at a time, so the values take a lane each and share their shuffles.
    """
    lane_sum = reduce_scatter(values)
    for bit in gl.static_range(len(values) // 2, 5):
        lane_sum += shuffle_xor(lane_sum, 1 << bit)
    return lane_sum


@gluon.jit
def _team_sums(table: gl.tensor, VALUES: gl.constexpr, TEAMS: gl.constexpr) -> gl.tensor:
    """Adds up the warps' sums, which `table` holds as FP32 `[VALUES, 16 warps]`.

    Lane 4i + w reads warpgroup w's four sums of value i. It ends with the sum over the team that has that warpgroup.
    """
    LOG2_TEAM_WARPGROUPS: gl.constexpr = 2 - TEAMS // 2
    vector = lane_index() & 4 * VALUES - 1
    sums = [as_float(word) for word in load_shared(table + vector * 16, 4)]
    warpgroup_sum = (sums[0] + sums[1]) + (sums[2] + sums[3])
    return warp_reduce_sum(warpgroup_sum, LOG2_TEAM_WARPGROUPS)


@gluon.jit
def cta_reduce_sum(values: Registers, scratch: gl.tensor, TEAMS: gl.constexpr = 1) -> Registers:
    """Sums each of up to four values over the first sixteen warps, in a fixed order. Every thread gets all the sums.

    With two or four `TEAMS`, each half or quarter of those warps sums for itself. `scratch` is the address of
    REDUCTION_BYTES of shared memory.
    """
    VALUES: gl.constexpr = padded(len(values))  # with three, the last is summed twice
    warp_sum = _warp_sums([values[min(i, len(values) - 1)] for i in indices(VALUES)])

    _sync_team(TEAMS)  # the previous call's sums have been read
    entry = lane_index() * REDUCED_WARPS + (thread_index() >> 5)
    store_shared(scratch + 4 * entry, (as_word(warp_sum),), lane_index() < VALUES)
    _sync_team(TEAMS)

    team_sum = _team_sums(scratch, VALUES, TEAMS)
    if VALUES * TEAMS == 1:  # every lane has the one sum already
        return (team_sum,)
    else:
        warpgroup = 0 if TEAMS == 1 else thread_index() >> 7
        return [as_float(shuffle(as_word(team_sum), 4 * i + warpgroup)) for i in indices(len(values))]
