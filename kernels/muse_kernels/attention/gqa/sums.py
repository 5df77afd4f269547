"""From the teams' sums to the output. A thread takes a piece of one query: a few vectors of four channels."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.gqa.loads import team_memory
from muse_kernels.attention.gqa.new_tokens import draft_and_head, head_offset
from muse_kernels.attention.gqa.plan import PITCH_PADDING, Block, GqaBuffers, GqaPlan, Request
from muse_kernels.attention.parts import Sums, merged, normalised
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_shared, shared_base, store_global
from muse_kernels.hopper.numbers import (
    LOG2_E,
    fast_sigmoid,
    pack_pair,
    sum_of_squares,
)
from muse_kernels.hopper.threads import Registers, as_float, as_word, warp_reduce_sum, zero_registers


@gluon.jit
def row_and_channels(piece: gl.tensor, plan: GqaPlan) -> tuple[gl.tensor, Registers]:
    """Returns a piece's query and each vector's first channel. Neighbouring threads have neighbouring vectors."""
    SPAN: gl.constexpr = plan.head_dim // plan.vectors
    row, channel = (piece.to(gl.uint32) // (SPAN // 4)).to(gl.int32), 4 * piece & SPAN - 1
    return row, [channel + vector * SPAN for vector in indices(plan.vectors)]


@gluon.jit
def as_channels(vectors: Registers) -> Registers:
    return [as_float(vectors[i // 4][i % 4]) for i in indices(4 * len(vectors))]


@gluon.jit
def stored_row(team: gl.tensor, row: gl.tensor, plan: GqaPlan) -> gl.tensor:
    """Returns the address of a team's sums for one query. Its maximum and its weight lie in the padding after them."""
    return team_memory(team, plan) + row * (4 * plan.head_dim + PITCH_PADDING)


@gluon.jit
def _load_team_sums(row: gl.tensor, channels: Registers, plan: GqaPlan) -> Sums:
    best, weight = load_shared(row + 4 * plan.head_dim, 2)
    return Sums(as_float(best), as_float(weight), as_channels([load_shared(row + 4 * first, 4) for first in channels]))


@gluon.jit
def cta_sums(piece: gl.tensor, plan: GqaPlan) -> Sums:
    row, channels = row_and_channels(piece, plan)
    return merged([_load_team_sums(stored_row(team, row, plan), channels, plan) for team in indices(plan.teams)])


@gluon.constexpr_function
def row_lane_bits(head_dim: int, vectors: int) -> int:
    """Counts the low bits of a piece's number that tell the pieces of one query apart."""
    return (head_dim // (4 * vectors)).bit_length() - 1


@gluon.jit
def output_scale(sums: Sums, value_scale: gl.tensor, plan: GqaPlan) -> gl.tensor:
    """Returns the values' scale, times the factor of any norm of the result. A whole warp must call it."""
    if plan.rule.norms_all_heads:
        squares = warp_reduce_sum(sum_of_squares(normalised(sums).channels), row_lane_bits(plan.head_dim, plan.vectors))
        value_scale *= gl.rsqrt(squares * (value_scale * value_scale / plan.head_dim) + plan.rule.norm_epsilon)
    return value_scale


@gluon.jit
def store_output(
    sums: Sums,
    piece: gl.tensor,
    request: Request,
    value_scale: gl.tensor,
    block: Block,
    buffers: GqaBuffers,
    plan: GqaPlan,
) -> None:
    row, channels = row_and_channels(piece, plan)
    draft, head = draft_and_head(row, request, block, plan)
    if buffers.weights.sinks is not None:  # a key with no value
        sink = as_float(load_shared(shared_base() + plan.sinks + 4 * row, 1)[0])
        sums = merged((sums, Sums(sink, gl.to_tensor(1.0), zero_registers(4 * plan.vectors))))
    sums = normalised(sums)
    out = [value * value_scale for value in sums.channels]
    if buffers.inputs.gate is not None:
        gates = buffers.inputs.gate + head_offset(request, draft, head, 3, buffers)
        out = [
            out[c] * fast_sigmoid(gl.load(gates + channels[c // 4] + c % 4).to(gl.float32)) for c in indices(len(out))
        ]
    target = buffers.out + head_offset(request, draft, head, 4, buffers)
    for v in gl.static_range(plan.vectors):
        words = [pack_pair(out[4 * v + 2 * pair], out[4 * v + 2 * pair + 1], plan.element) for pair in indices(2)]
        store_global(target + channels[v], words, True)
    query = (request.first_token + draft).to(gl.int64) * (plan.kv_heads * plan.group) + head
    store_global(buffers.lse + query, (as_word(sums.best * (1 / LOG2_E)),), channels[0] == 0)
