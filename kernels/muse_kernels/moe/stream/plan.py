"""What the streaming kernel knows at compile time, and the buffers that it works on."""

from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import BARRIER_BYTES
from muse_kernels.hopper.compile_time import padded, rounded_up
from muse_kernels.hopper.memory import MOST_SHARED_BYTES
from muse_kernels.hopper.reductions import REDUCTION_BYTES
from muse_kernels.hopper.shared_layout import SharedLayout
from muse_kernels.hopper.wgmma import SWIZZLE_PERIOD
from muse_kernels.moe.layout import HEADER_BYTES, UNIT_K, StreamMatrices, WeightFormat, unit_bytes
from muse_kernels.moe.problem import BANK_EXPERTS, Activation, Routes
from muse_kernels.moe.stream.weights import StreamExperts

CONSUMER_WARPS = gl.constexpr(16)
CONSUMER_THREADS = gl.constexpr(512)
WORK_STAGES, WORK_ITEM_BYTES = gl.constexpr(4), gl.constexpr(48)
CONSUMER_BARRIER, ROUTING_BARRIER, GATHERING_BARRIER = gl.constexpr(8), gl.constexpr(9), gl.constexpr(10)
FINE_N_TILES, GATHERED_N_TILES = 2, gl.constexpr(8)  # in an item
LONGEST_STEP = CONSUMER_WARPS.value // FINE_N_TILES * UNIT_K.value  # along K
LIGHT_ROUTES = gl.constexpr(8)  # one MMA's N. A tile or an expert of no more is light.
SHORT_ROUTES = gl.constexpr(40)  # A thread has registers for two strips' sums of this many. A tile of more is tall.
ROW_PADDING = gl.constexpr(16)  # bytes after each route's activations in a stage, which spread them over the banks

# Words of the counters, each on a line of its own. After them, for each tile, how many
# gate-and-up N tiles have finished each piece of its activations.
NEXT_WORK_INDEX = gl.constexpr(0)
DEPARTED = gl.constexpr(32)
FINISHED_IN_ALL = gl.constexpr(64)
GATHERED = gl.constexpr(96)
FINISHED = gl.constexpr(128)
PIECES = gl.constexpr(16)


class StreamTiling(NamedTuple):
    tile: int  # the most routes that share one pass over an expert's weights
    # An item has 2, 4 or 8 N tiles. The warps of an N tile split K, so fewer N tiles make items shorter. That evens
    # out the SMs' work, but reads the activations more often.
    up_n_tiles: int
    down_n_tiles: int
    finish_routes: int = 2  # how many of a token's routes the last step waits for at once
    evict_first: bool = True  # the weights are marked as the first to leave L2
    stages: int = 3  # Beyond what covers the latency, more only delay the loads of work indices and counters.
    fine_experts: int = 0  # light experts whose down items come last and are short, so that all SMs end together
    # The x of all but light tiles is first copied together, for wgmma. Their items have GATHERED_N_TILES.
    gathers: bool = False
    lead_experts: int = 0  # light experts whose items come first and fill the time that gathering takes
    finish_tokens: int = 1  # A CTA finishes this many at once, so that the last CTAs to fall idle have none.
    guessed_bytes: int = 0  # A CTA fetches this much of some expert's weights before it has the routes.


class StreamPlan(NamedTuple):
    hidden: gl.constexpr
    padded_hidden: gl.constexpr  # rounded up to whole units, as the K of the gate and up projections
    inner: gl.constexpr
    lead: gl.constexpr
    up_rows: gl.constexpr
    is_ragged: gl.constexpr  # an item's last step, or a tile's last down item, may reach past the end of the matrix
    experts: gl.constexpr
    banks: gl.constexpr
    top_k: gl.constexpr
    norm_width: gl.constexpr
    form: WeightFormat
    unit_bytes: gl.constexpr
    mask_words: gl.constexpr  # for each expert, a bit for each token
    piece_channels: gl.constexpr
    fine_n_tiles: gl.constexpr
    plain_routes: gl.constexpr  # A tile of up to this many routes has its activations as plain rows.
    tile: gl.constexpr
    up_n_tiles: gl.constexpr
    down_n_tiles: gl.constexpr
    finish_routes: gl.constexpr
    evict_first: gl.constexpr
    stages: gl.constexpr
    fine_experts: gl.constexpr
    gathers: gl.constexpr
    lead_experts: gl.constexpr
    finish_tokens: gl.constexpr
    guessed_bytes: gl.constexpr
    are_routes_ready: gl.constexpr  # the routes can be read before the previous kernel has finished
    stage_bytes: gl.constexpr
    activation: Activation
    # Offsets in a stage, which starts with the N tiles' headers.
    units: gl.constexpr  # one for each consumer warp, or in a tall tile for each two
    activations: gl.constexpr
    tall_activations: gl.constexpr
    # Offsets in shared memory, which starts with the stages.
    warp_sums: gl.constexpr
    factors: gl.constexpr  # of each expert's two matrices; used only with one bank
    bank_totals: gl.constexpr  # This and the next are used only with several banks.
    expert_places: gl.constexpr
    masks: gl.constexpr
    tile_tokens: gl.constexpr
    stage_barriers: gl.constexpr
    work_barriers: gl.constexpr
    work_items: gl.constexpr
    # A work item has two barriers. One says that the warps have handed over their sums, and one that all is stored.
    item_barriers: gl.constexpr
    shared_bytes: gl.constexpr


class StreamBuffers(NamedTuple):
    """The rows of `gathered`, `h` and `y` are the routes, sorted by expert."""

    x: torch.Tensor
    routes: Routes
    gate_up: StreamMatrices
    down: StreamMatrices
    gain: torch.Tensor
    gathered: torch.Tensor
    h: torch.Tensor
    y: torch.Tensor  # a mailbox of 16-bit pairs, `[routes, hidden / 2]`
    counters: torch.Tensor
    out: torch.Tensor
    tokens: int


@gluon.jit
def tile_rows(routes: gl.tensor) -> gl.tensor:
    """Rounds a gathered tile's routes up to whole groups of eight."""
    return (routes + 7) & -8


def busy_n_tiles(n_tiles: int, k: int) -> int:
    """Returns `n_tiles`, or more where K is too short to keep most warps busy."""
    return min(max(n_tiles, CONSUMER_WARPS.value // padded(k // UNIT_K.value)), GATHERED_N_TILES.value)


def _stage_layout(weight_units: int, activation_bytes: int, scale_bytes: int, alignment: int) -> SharedLayout:
    headers = GATHERED_N_TILES.value * HEADER_BYTES.value
    units = weight_units * unit_bytes(scale_bytes)
    return SharedLayout(
        headers=headers, units=units, padding=-(headers + units) % alignment, activations=activation_bytes
    )


def _most_activation_bytes(tiling: StreamTiling, plain_routes: int, fine_n_tiles: int) -> int:
    """Returns the room that a stage needs for the activations of any item but a tall one."""

    def row_bytes(n_tiles: int) -> int:
        return 2 * CONSUMER_WARPS.value // n_tiles * UNIT_K.value

    def plain_bytes(routes: int, n_tiles: int) -> int:
        return routes * (row_bytes(n_tiles) + ROW_PADDING.value)

    sizes = [plain_bytes(plain_routes, tiling.up_n_tiles), plain_bytes(plain_routes, tiling.down_n_tiles)]
    if tiling.fine_experts:
        sizes.append(plain_bytes(min(LIGHT_ROUTES.value, tiling.tile), fine_n_tiles))
    if tiling.gathers:
        sizes.append(min(tiling.tile, SHORT_ROUTES.value) * row_bytes(GATHERED_N_TILES.value))
    return max(sizes)


def _stream_layout(stages_bytes: int, banks: int, mask_words: int) -> SharedLayout:
    return SharedLayout(
        stages=stages_bytes,
        warp_sums=REDUCTION_BYTES,
        factors=8 * BANK_EXPERTS,
        bank_totals=16 * banks if banks > 1 else 0,
        expert_places=8 * BANK_EXPERTS * banks if banks > 1 else 0,
        masks=4 * BANK_EXPERTS * banks * mask_words,
        tile_tokens=256,
        stage_barriers=128,
        work_barriers=2 * BARRIER_BYTES * WORK_STAGES,
        work_items=WORK_ITEM_BYTES * WORK_STAGES,
        item_barriers=2 * BARRIER_BYTES * WORK_STAGES,
    )


def plan_stream(
    tokens: int, top_k: int, weights: StreamExperts, tiling: StreamTiling, are_routes_ready: bool
) -> StreamPlan:
    hidden = len(weights.norm.gain)
    inner = weights.inner
    scale_bytes = weights.form.scale_bytes
    experts = len(weights.down.packed)
    padded_hidden = rounded_up(hidden, UNIT_K.value)
    banks = triton.cdiv(experts, BANK_EXPERTS.value)
    tiling = tiling._replace(
        up_n_tiles=busy_n_tiles(tiling.up_n_tiles, padded_hidden),
        down_n_tiles=busy_n_tiles(tiling.down_n_tiles, inner),
    )
    fine_n_tiles = busy_n_tiles(FINE_N_TILES, inner)
    mask_words = padded(triton.cdiv(tokens, 32))
    plain_routes = LIGHT_ROUTES.value if tiling.gathers else tiling.tile
    piece_channels = 256 * triton.cdiv(inner, 256 * PIECES.value)

    alignment = SWIZZLE_PERIOD.value if tiling.gathers else 128
    activation_bytes = _most_activation_bytes(tiling, plain_routes, fine_n_tiles)
    stage = _stage_layout(CONSUMER_WARPS.value, activation_bytes, scale_bytes, alignment)
    tall_stage = _stage_layout(GATHERED_N_TILES.value, tiling.tile * 2 * UNIT_K.value, scale_bytes, alignment)
    stage_bytes = rounded_up(max(stage.size, tall_stage.size if tiling.gathers else 0), alignment)
    room_for_stages = MOST_SHARED_BYTES - 256 - _stream_layout(0, banks, mask_words).size
    stages = min(tiling.stages, room_for_stages // stage_bytes)
    smem = _stream_layout(stages * stage_bytes, banks, mask_words)
    return StreamPlan(
        hidden=hidden,
        padded_hidden=padded_hidden,
        inner=inner,
        lead=weights.lead,
        up_rows=weights.up_rows,
        is_ragged=bool(hidden % LONGEST_STEP or inner % LONGEST_STEP or inner % piece_channels),
        experts=experts,
        banks=banks,
        top_k=top_k,
        norm_width=weights.norm.width,
        form=weights.form,
        unit_bytes=unit_bytes(scale_bytes),
        mask_words=mask_words,
        piece_channels=piece_channels,
        fine_n_tiles=fine_n_tiles,
        plain_routes=plain_routes,
        **tiling._replace(stages=stages)._asdict(),
        are_routes_ready=are_routes_ready,
        stage_bytes=stage_bytes,
        activation=weights.activation,
        units=stage["units"],
        activations=stage["activations"],
        tall_activations=tall_stage["activations"],
        **{part: offset for part, offset in smem.offsets.items() if part != "stages"},
        shared_bytes=smem.size,
    )
