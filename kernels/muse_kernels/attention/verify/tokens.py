"""The new tokens: QK-norm, RoPE, rounding to E4M3 and the cache store, while the first keys are on their way.

A warp takes one token and one KV head. Eight lanes share a head, so three passes cover its eight
query heads and then its key and value.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.heads import norm_and_rope
from muse_kernels.attention.problem import GROUP, HEAD_DIM
from muse_kernels.attention.rope import sine_and_cosine
from muse_kernels.attention.splits import KV_HEADS, Q_HEADS, QKV_WIDTH, ROW_BYTES, KVSplit, SplitBuffers
from muse_kernels.attention.verify.plan import DRAFTS, NEW_ROWS, QUERIES, QUERY_PITCH, VerifyPlan
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_global, shared_base, store_global, store_shared
from muse_kernels.hopper.numbers import fast_reciprocal, pack_e4m3, unpack_bf16
from muse_kernels.hopper.threads import Registers, as_float, lane_index, thread_index


class RawToken(NamedTuple):
    queries: Registers  # two passes of four words
    key_or_value: Registers
    frequencies: Registers
    cache_row: gl.tensor
    cache_scale: gl.tensor


@gluon.jit
def load_new_token(request: gl.tensor, buffers: SplitBuffers, plan: VerifyPlan) -> RawToken:
    token = request * DRAFTS + (thread_index() >> 6)
    kv_head = thread_index() >> 5 & 1
    group = lane_index() >> 3
    channels = buffers.qkv + (token * QKV_WIDTH + (lane_index() & 7) * 8)
    heads = (kv_head * GROUP + group, kv_head * GROUP + 4 + group, Q_HEADS + (group & 1) * KV_HEADS + kv_head)
    words = [load_global(channels + head * HEAD_DIM, True, (0, 0, 0, 0)) for head in heads]
    frequencies = load_global(buffers.frequencies + (lane_index() & 7) * 4, plan.has_rope, (0, 0, 0, 0))
    scale = load_global(gl.where(group == 0, buffers.cache.key_scale, buffers.cache.value_scale), True, (0,))[0]
    cache_row = load_global(buffers.cache.new_rows + token, True, (0,))[0]  # the low word
    return RawToken((words[0], words[1]), words[2], frequencies, cache_row, as_float(scale))


@gluon.jit
def prepare_new_token(raw: RawToken, split: KVSplit, buffers: SplitBuffers, plan: VerifyPlan) -> None:
    draft = thread_index() >> 6
    kv_head = thread_index() >> 5 & 1
    group = lane_index() >> 3
    sin_cos = [sine_and_cosine((split.length + draft).to(gl.float32) * as_float(word)) for word in raw.frequencies]
    query = shared_base() + QUERIES + ((thread_index() >> 5) * GROUP + group) * QUERY_PITCH + (lane_index() & 7) * 8
    for i in gl.static_range(2):
        q = norm_and_rope(unpack_bf16(raw.queries[i]), sin_cos, plan.has_rope)
        store_shared(query + 4 * i * QUERY_PITCH, pack_e4m3(q), True)

    if split.first_tile == 0:
        value = unpack_bf16(raw.key_or_value)
        key = norm_and_rope(value, sin_cos, plan.has_rope)
        inverse = fast_reciprocal(raw.cache_scale)
        words = pack_e4m3([gl.where(group == 0, key[c], value[c]) * inverse for c in indices(8)])
        within_row = kv_head * HEAD_DIM + (lane_index() & 7) * 8
        store_shared(shared_base() + NEW_ROWS + (2 * draft + group) * ROW_BYTES + within_row, words, group < 2)
        row = gl.where(group == 0, buffers.cache.k, buffers.cache.v) + raw.cache_row.to(gl.int64) * ROW_BYTES
        store_global(row + within_row, words, (group < 2) & (raw.cache_row >= 0))


@gluon.jit
def query_rows() -> gl.tensor:
    """Returns this lane's address for `ldmatrix`. Rows g and g + 8 of warp w are head g of tokens 2w and 2w + 1."""
    draft = (thread_index() >> 5 & 3) * 2 + (lane_index() >> 3 & 1)
    head = (draft * KV_HEADS + (thread_index() >> 7 & 1)) * GROUP + (lane_index() & 7)
    return shared_base() + QUERIES + head * QUERY_PITCH + (lane_index() >> 4) * 16
