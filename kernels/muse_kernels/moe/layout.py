"""How the tuned kernels store 4-bit weights.

An N tile is two strips of 16 rows. It is stored as a header and then one unit for every 128 of K,
in the order in which a warp reads it. A unit is four quarters: each strip's first 64 of K, then
each strip's second. Of a quarter, lane 4g + t owns block t of rows g and g + 8. The MMA does
not care in which order K is summed, so a lane simply reads those 16 channels of the activations.

A unit is the codes, as [4 quarters, 32 lanes, 4 words], and then their scales. The order of a word's bits, the scales'
layout and the header's contents belong to the weights' format, each of which has its module in `formats`.

A narrow expert may be padded by a lead of 64 channels, which come first and take no memory. In the place of their N
tiles of the gate and up, a kernel reads the first real one and gives it a factor of zero. A down N tile lacks the first
two quarters of its first unit. There a kernel reads whatever lies before them, and multiplies that by those zeros.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.memory import load_shared
from muse_kernels.hopper.threads import Registers, lane_index
from muse_kernels.moe.problem import SCALE_BLOCK

TILE_N = gl.constexpr(32)
UNIT_K = gl.constexpr(128)
HEADER_BYTES = gl.constexpr(128)  # half of it padding, which keeps the copies aligned
BASES_BYTES = gl.constexpr(HEADER_BYTES // 2)  # a header without its padding
QUARTER_BYTES = gl.constexpr(512)
CODE_BYTES = gl.constexpr(4 * QUARTER_BYTES)
LEAD_CHANNELS, LEAD_BYTES = gl.constexpr(UNIT_K // 2), gl.constexpr(2 * QUARTER_BYTES)


class WeightFormat(NamedTuple):
    scale_bytes: int  # that a unit has for each lane, after its codes
    kind: str = "fp4"  # or "int4"
    element: str = "bf16"  # of the decoded weights, the activations and the output; INT4 may have "f16"
    group: int = SCALE_BLOCK.value  # codes that share a scale
    has_zero_points: bool = False


class StreamMatrices(NamedTuple):
    packed: torch.Tensor  # uint8 [experts, N tiles, header and units]; with a lead, the down one's last two are joined
    factors: torch.Tensor  # FP32 [experts]: multiplies a sum of decoded weights
    row_terms: torch.Tensor | None = None  # ordered so that each lane's four rows lie together


@gluon.constexpr_function
def unit_bytes(scale_bytes: int) -> int:
    return CODE_BYTES.value + 32 * scale_bytes


@gluon.constexpr_function
def n_tile_bytes(k: int, scale_bytes: int) -> int:
    return HEADER_BYTES.value + k // UNIT_K.value * unit_bytes(scale_bytes)


def as_unit_bytes(words: torch.Tensor) -> torch.Tensor:
    """Views `[N tiles, units, ...]` words as `[N tiles, units, bytes]`."""
    return words.int().flatten(2).contiguous().view(torch.uint8)


def pack_codes(codes: torch.Tensor, stored_words: torch.Tensor) -> torch.Tensor:
    """`stored_words [4, 256]` has the bits that a byte of codes flips in its word, for each register of an operand."""
    # N tile, strip, row half, g, unit, K half, t, word, column half
    codes = codes.view(-1, 2, 2, 8, codes.shape[1] // 64, 2, 4, 4, 2).permute(0, 4, 5, 1, 3, 6, 7, 8, 2).flatten(-2)
    a, b, c, d = (stored_words[place][codes[..., place].int()] for place in range(4))
    return as_unit_bytes(a ^ b ^ c ^ d)


def without_lead(gate_up: StreamMatrices, down: StreamMatrices, halves: int) -> list[StreamMatrices]:
    """Drops the lead from both matrices.

    Each expert's down N tiles get `LEAD_BYTES` before them, so that the first one too has something to read there.
    """
    headers, _, rest = down.packed.tensor_split([HEADER_BYTES.value, HEADER_BYTES.value + LEAD_BYTES.value], dim=2)
    n_tiles = torch.nn.functional.pad(torch.cat([headers, rest], dim=2).flatten(1), (LEAD_BYTES.value, 0))
    real = gate_up.packed[:, halves * LEAD_CHANNELS.value // TILE_N.value :]
    return [gate_up._replace(packed=real), down._replace(packed=n_tiles)]


@gluon.constexpr_function
def lead_n_tiles(up_rows: int, inner: int) -> int:
    return up_rows // inner * LEAD_CHANNELS.value // TILE_N.value


@gluon.jit
def stored_header(
    header: gl.tensor, is_down: gl.tensor, expert: gl.tensor, n_tile: gl.tensor, plan: gl.tuple
) -> gl.tensor:
    """Finds an N tile's header. `header` is where it would be if the lead were stored, and `plan` is any kernel's."""
    if plan.lead:
        UP_N_TILES: gl.constexpr = lead_n_tiles(plan.up_rows, plan.inner)
        UP_BYTES: gl.constexpr = n_tile_bytes(plan.padded_hidden, plan.form.scale_bytes)
        missing_ups = expert * UP_N_TILES + gl.minimum(n_tile, UP_N_TILES)
        missing_halves = expert * (plan.hidden // TILE_N - 1) + n_tile - 1
        header -= gl.where(is_down, missing_halves, missing_ups).to(gl.int64) * gl.where(is_down, LEAD_BYTES, UP_BYTES)
    return header


@gluon.jit
def first_unit(header: gl.tensor, is_down: gl.tensor, plan: gl.tuple) -> gl.tensor:
    return header + (gl.where(is_down, HEADER_BYTES - LEAD_BYTES, HEADER_BYTES) if plan.lead else HEADER_BYTES)


@gluon.jit
def n_tile_factor(factor: gl.tensor, is_down: gl.tensor, n_tile: gl.tensor, plan: gl.tuple) -> gl.tensor:
    """Returns the matrix's `factor`, or zero for an N tile of the lead."""
    if plan.lead:
        factor = gl.where(is_down | (n_tile >= lead_n_tiles(plan.up_rows, plan.inner)), factor, 0.0)
    return factor


@gluon.jit
def load_bases(header: gl.tensor) -> Registers:
    """Loads a word for each strip, with the values that the short scales of this lane's two rows are counted from."""
    return load_shared(header + (lane_index() >> 2) * 8, 2)


@gluon.jit
def load_codes(unit: gl.tensor, QUARTER: gl.constexpr) -> Registers:
    return load_shared(unit + QUARTER * QUARTER_BYTES + lane_index() * 16, 4)
