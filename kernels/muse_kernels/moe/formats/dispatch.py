"""Packing and decoding for any format. The kernels call these, and know no format themselves."""

import functools

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.chunks import chunks
from muse_kernels.hopper.threads import Registers
from muse_kernels.moe.formats.fp4 import decode_fp4, load_fp4_scales, pack_fp4, scale_bytes_for, spread_fp4
from muse_kernels.moe.formats.int4 import (
    decode_int4,
    int4_format,
    load_int4_scales,
    pack_int4,
    spread_int4,
    with_raised_scales,
)
from muse_kernels.moe.layout import (
    TILE_N,
    StreamMatrices,
    WeightFormat,
    n_tile_bytes,
)
from muse_kernels.moe.problem import PRODUCT_CORRECTION, Int4Matrices, Matrices


def format_for(gate_up: Matrices, down: Matrices, lead: int) -> WeightFormat | None:
    """Returns None for scales that the tuned kernels do not serve."""
    if isinstance(gate_up, Int4Matrices) and isinstance(down, Int4Matrices):
        return int4_format(gate_up, down, lead)
    scale_bytes = scale_bytes_for(gate_up.scales, down.scales)
    return WeightFormat(scale_bytes) if scale_bytes else None


def pack_n_tiles(matrices: Matrices, row_order: torch.Tensor, form: WeightFormat) -> StreamMatrices:
    """The matrices must be in whole N tiles and units, and have the format's group."""
    if isinstance(matrices, Int4Matrices):
        matrices = with_raised_scales(matrices)
        pack, factors = functools.partial(pack_int4, matrices, group=form.group), matrices.global_scales
    else:
        pack = functools.partial(pack_fp4, matrices, scale_bytes=form.scale_bytes)
        factors = matrices.global_scales * PRODUCT_CORRECTION
    experts, rows, half_k = matrices.codes.shape
    packed = matrices.codes.new_empty(experts, rows // TILE_N.value, n_tile_bytes(2 * half_k, form.scale_bytes))
    for chunk in chunks(rows, experts * half_k, TILE_N.value):
        headers, units = pack(row_order[chunk])
        n_tiles = torch.cat([headers, units.flatten(1)], dim=1).unflatten(0, (experts, -1))
        packed[:, chunk.start // TILE_N.value : chunk.stop // TILE_N.value] = n_tiles
    by_lane = row_order.view(-1, 4, 8).mT.flatten()
    row_terms = None if matrices.row_terms is None else matrices.row_terms[:, by_lane].contiguous()
    return StreamMatrices(packed, factors, row_terms)


@gluon.jit
def load_scales(unit: gl.tensor, bases: Registers, form: WeightFormat) -> Registers:
    """Loads a few words for each quarter of a unit. The first has the scales of this lane's two rows."""
    if form.kind == "int4":
        scales = load_int4_scales(unit, form)
    else:
        scales = [(pair,) for pair in load_fp4_scales(unit, bases, form.scale_bytes)]
    return scales


@gluon.jit
def spread_word(word: gl.tensor, scales: Registers, form: WeightFormat) -> Registers:
    """Turns eight codes into this thread's A operand for 16 of K, but leaves the scales to the caller."""
    return spread_int4(word, scales[1], form) if form.kind == "int4" else spread_fp4(word)


@gluon.jit
def decode_word(word: gl.tensor, scales: Registers, form: WeightFormat) -> Registers:
    """Turns eight codes into this thread's A operand for 16 of K. The matrix's factor has yet to multiply the sums."""
    return decode_int4(word, scales[0], scales[1], form) if form.kind == "int4" else decode_fp4(word, scales[0])
