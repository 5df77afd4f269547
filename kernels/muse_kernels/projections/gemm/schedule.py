"""Which tiles of the output a CTA multiplies, and which rounds of their K.

CTAs take whole tiles in turn. The tiles that would leave SMs idle in the last wave are split along K instead. Each has
a few leading parts of equal length, with a CTA each, and may have a short tail, of which the spare CTAs take several.
Unlike equal shares of all the rounds, this keeps many CTAs at the same place along K, so that they read x together.

The CTA with a tile's first part adds the others. It comes after them in the grid and takes that part last, while they
take theirs first. So it seldom waits, and never for a CTA that has yet to start.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.projections.gemm.plan import GEMM_CTA_N, GEMM_N_TILES, ROUND_BLOCKS, GemmProblem

BAND_TILES = gl.constexpr(8)  # along the tokens, that follow one another and so read their weights from L2


class GemmShare(NamedTuple):
    whole_tiles: gl.tensor
    parts: gl.tensor  # of split tiles


class GemmPiece(NamedTuple):
    first_token: gl.tensor
    first_n_tile: gl.tensor
    first_round: gl.tensor
    end_round: gl.tensor
    part: gl.tensor  # among those of all split tiles, where it is one: every tile's first, then every tile's second


@gluon.jit
def tile_count(m: gl.tensor, n: gl.tensor, tile_m: gl.tensor) -> gl.tensor:
    return gl.cdiv(m, tile_m) * gl.cdiv(n, GEMM_CTA_N)


@gluon.jit
def all_rounds(problem: GemmProblem) -> gl.tensor:
    return gl.cdiv(problem.k_blocks, ROUND_BLOCKS)


@gluon.jit
def _first_part() -> gl.tensor:
    return gl.num_programs(0) - 1 - gl.program_id(0)


@gluon.jit
def _spare_ctas(problem: GemmProblem) -> gl.tensor:
    """Counts the CTAs that have no leading part. It gives at least one, because callers divide by it."""
    return gl.maximum(gl.num_programs(0) - problem.split.leading_parts * problem.split.tiles, 1)


@gluon.jit
def gemm_share(problem: GemmProblem) -> GemmShare:
    split, whole_tiles = problem.split, tile_count(problem.m, problem.n, problem.tile_m) - problem.split.tiles
    tails = gl.cdiv(gl.maximum(split.tiles + split.slots - _first_part(), 0), _spare_ctas(problem))
    parts = gl.where(_first_part() < split.leading_parts * split.tiles, 1, tails)
    return GemmShare(gl.cdiv(whole_tiles - gl.program_id(0), gl.num_programs(0)), parts)


@gluon.jit
def _tile_origin(tile: gl.tensor, problem: GemmProblem) -> tuple[gl.tensor, gl.tensor]:
    """Returns a tile's first token and its first N tile."""
    band_size = BAND_TILES * gl.cdiv(problem.n, GEMM_CTA_N)
    band_start, in_band = tile // band_size * BAND_TILES, tile % band_size
    band_height = gl.minimum(gl.cdiv(problem.m, problem.tile_m) - band_start, BAND_TILES)
    return (band_start + in_band % band_height) * problem.tile_m, in_band // band_height * GEMM_N_TILES


@gluon.jit
def gemm_piece(turn: gl.tensor, share: GemmShare, problem: GemmProblem) -> GemmPiece:
    """Returns the CTA's work in that turn, which is a whole tile or a part of one."""
    split, adds_parts = problem.split, _first_part() < problem.split.tiles
    wave, part_turn = (
        gl.where(adds_parts, turn, turn - share.parts),
        gl.where(adds_parts, turn - share.whole_tiles, turn),
    )
    tile, part = gl.program_id(0) + wave * gl.num_programs(0), _first_part() + part_turn * _spare_ctas(problem)
    first_round, end_round = gl.to_tensor(0), all_rounds(problem)
    if (part_turn >= 0) & (part_turn < share.parts):
        tile = tile_count(problem.m, problem.n, problem.tile_m) - split.tiles + part % split.tiles
        first_round = part // split.tiles * split.part_rounds
        if part < split.leading_parts * split.tiles:
            end_round = gl.minimum(first_round + split.part_rounds, end_round)
    first_token, first_n_tile = _tile_origin(tile, problem)
    return GemmPiece(first_token, first_n_tile, first_round, end_round, part)
