"""From the warps' sums to the output. A thread takes a quad: four adjacent channels of one query."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.gqa.new_tokens import draft_and_head, head_offset
from muse_kernels.attention.gqa.plan import PITCH_PADDING, Block, GqaBuffers, GqaPlan
from muse_kernels.attention.gqa.step import own_channel, own_query
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_shared, shared_base, store_global, store_shared
from muse_kernels.hopper.numbers import LOG2_E, fast_exp2, fast_log2, fast_reciprocal, fast_sigmoid, pack_bf16
from muse_kernels.hopper.threads import Registers, as_float, as_word, lane_index, zero_registers

LEAST_WEIGHT = gl.constexpr(1e-30)  # of a part with no keys


class Sums(NamedTuple):
    """Over some keys, with weights of 2^(score - best)."""

    best: gl.tensor
    weight: gl.tensor
    channels: Registers


@gluon.jit
def merged(parts: Registers) -> Sums:
    best = parts[0].best
    for i in gl.static_range(1, len(parts)):
        best = gl.maximum(best, parts[i].best)
    weight, channels = 0.0, zero_registers(4)
    for i in gl.static_range(len(parts)):
        decay = fast_exp2(parts[i].best - best)
        weight += decay * parts[i].weight
        channels = [channels[c] + decay * parts[i].channels[c] for c in indices(4)]
    return Sums(best, weight, channels)


@gluon.jit
def normalised(sums: Sums) -> Sums:
    """With a weight of one, so that `best` is the log-sum-exp."""
    weight = gl.maximum(sums.weight, LEAST_WEIGHT)
    inverse = fast_reciprocal(weight)
    return Sums(sums.best + fast_log2(weight), gl.to_tensor(1.0), [own * inverse for own in sums.channels])


@gluon.jit
def row_and_channel(quad: gl.tensor, plan: GqaPlan) -> tuple[gl.tensor, gl.tensor]:
    return (quad.to(gl.uint32) // (plan.head_dim // 4)).to(gl.int32), 4 * quad & plan.head_dim - 1


@gluon.jit
def _stored_row(warp: gl.tensor, row: gl.tensor, plan: GqaPlan) -> gl.tensor:
    """Its channels, and in the padding after them its maximum and its weight."""
    return shared_base() + plan.rings + warp * plan.ring_bytes + row * (4 * plan.head_dim + PITCH_PADDING)


@gluon.jit
def store_warp_sums(states: Registers, warp: gl.tensor, plan: GqaPlan) -> None:
    for eight in gl.static_range(len(states)):
        for odd in gl.static_range(2):
            row, acc = _stored_row(warp, own_query(eight, odd), plan), states[eight].acc
            for i in gl.static_range(plan.head_dim // 8):
                value = acc[i // 2][i % 2 * 2 + odd]
                store_shared(row + 4 * own_channel(i // 2, i % 2, plan), (as_word(value),), True)
            ends = as_word(states[eight].row_max[odd]), as_word(acc[plan.head_dim // 16][odd])
            store_shared(row + 4 * plan.head_dim, ends, lane_index() < 4)


@gluon.jit
def _warp_sums(row: gl.tensor, channel: gl.tensor, plan: GqaPlan) -> Sums:
    best, weight = load_shared(row + 4 * plan.head_dim, 2)
    return Sums(as_float(best), as_float(weight), [as_float(word) for word in load_shared(row + 4 * channel, 4)])


@gluon.jit
def cta_sums(quad: gl.tensor, plan: GqaPlan) -> Sums:
    row, channel = row_and_channel(quad, plan)
    return merged([_warp_sums(_stored_row(warp, row, plan), channel, plan) for warp in indices(plan.warps)])


@gluon.jit
def store_output(
    sums: Sums,
    quad: gl.tensor,
    request: gl.tensor,
    value_scale: gl.tensor,
    block: Block,
    buffers: GqaBuffers,
    plan: GqaPlan,
) -> None:
    row, channel = row_and_channel(quad, plan)
    draft, head = draft_and_head(row, block, plan)
    if buffers.weights.sinks is not None:  # a key with no value
        sink = as_float(load_shared(shared_base() + plan.sinks + 4 * row, 1)[0])
        sums = merged((sums, Sums(sink, gl.to_tensor(1.0), zero_registers(4))))
    sums = normalised(sums)
    out = [own * value_scale for own in sums.channels]
    if buffers.inputs.gate is not None:
        gates = buffers.inputs.gate + head_offset(request, draft, head, buffers.strides[3]) + channel
        out = [out[c] * fast_sigmoid(gl.load(gates + c).to(gl.float32)) for c in indices(4)]
    query = (request.to(gl.int64) * plan.q_len + draft) * (plan.kv_heads * plan.group) + head
    words = [pack_bf16(out[2 * pair], out[2 * pair + 1]) for pair in indices(2)]
    store_global(buffers.out + (query * plan.head_dim + channel), words, True)
    store_global(buffers.lse + query, (as_word(sums.best * (1 / LOG2_E)),), channel == 0)
