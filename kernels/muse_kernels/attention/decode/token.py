"""The new token: QK-norm, RoPE and the cache store. Eight threads share each of its query, key and value heads."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.decode.plan import NEW_KEY, QUERY_BYTES, STAGE_VALUES, DecodePlan
from muse_kernels.attention.heads import norm_and_rope
from muse_kernels.attention.rope import sine_and_cosine
from muse_kernels.attention.splits import KV_HEADS, Q_HEADS, QKV_WIDTH, ROW_BYTES, KVSplit, SplitBuffers
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_global, load_shared, shared_base, store_global, store_shared
from muse_kernels.hopper.numbers import fast_reciprocal, pack_e4m3, pack_fp16, unpack_bf16
from muse_kernels.hopper.threads import Registers, as_float, lane_index, sync_warp, thread_index

KEY_WARP = gl.constexpr(Q_HEADS // 4)  # This warp has the keys and the values, and those before it the queries.


class RawHead(NamedTuple):
    channels: Registers
    frequencies: Registers
    cache_row: gl.tensor
    cache_scale: gl.tensor


@gluon.jit
def _is_value() -> gl.tensor:
    return lane_index() >= 8 * KV_HEADS


@gluon.jit
def load_head(request: gl.tensor, buffers: SplitBuffers, plan: DecodePlan) -> RawHead:
    gl.static_assert(gl.num_warps() > KEY_WARP)
    exists = thread_index() < 32 * (KEY_WARP + 1)
    is_cached = thread_index() >> 5 == KEY_WARP
    channels = load_global(buffers.qkv + (request * QKV_WIDTH + 8 * thread_index()), exists, (0, 0, 0, 0))
    frequencies = load_global(buffers.frequencies + (lane_index() & 7) * 4, exists & plan.has_rope, (0, 0, 0, 0))
    cache_row = load_global(buffers.cache.new_rows + request, is_cached, (0,))[0]  # the low word
    scale = load_global(gl.where(_is_value(), buffers.cache.value_scale, buffers.cache.key_scale), is_cached, (0,))[0]
    return RawHead(channels, frequencies, cache_row, as_float(scale))


@gluon.jit
def _store_query_operands(q: Registers) -> None:
    """For every 16 channels, lane 4g + t will want channels 4t to 4t + 3 of the KV head's query g."""
    head, vector = thread_index() >> 3, lane_index() & 7
    offset = (head >> 3) * QUERY_BYTES + (vector >> 2) * 512 + (head & 7) * 64 + (vector & 1) * 32 + (vector & 2) * 4
    for i in gl.static_range(2):
        words = [pack_fp16(q[4 * i + 2 * j], q[4 * i + 2 * j + 1]) for j in indices(2)]
        store_shared(shared_base() + offset + 16 * i, words, True)


@gluon.jit
def load_query_operands(KV_HEAD: gl.constexpr) -> Registers:
    address = shared_base() + KV_HEAD * QUERY_BYTES + 16 * lane_index()
    return load_shared(address, 4) + load_shared(address + 512, 4)


@gluon.jit
def prepare_head(raw: RawHead, split: KVSplit, warp: gl.tensor, buffers: SplitBuffers, plan: DecodePlan) -> None:
    if warp < KEY_WARP + (split.first_tile == 0):
        sin_cos = [sine_and_cosine(split.length.to(gl.float32) * as_float(word)) for word in raw.frequencies]
        x = unpack_bf16(raw.channels)
        turned = norm_and_rope(x, sin_cos, plan.has_rope)
        if warp < KEY_WARP:
            _store_query_operands(turned)
        else:
            inverse = fast_reciprocal(raw.cache_scale)
            words = pack_e4m3([gl.where(_is_value(), x[c], turned[c]) * inverse for c in indices(8)])
            store_shared(shared_base() + NEW_KEY + 8 * lane_index(), words, True)
            row = gl.where(_is_value(), buffers.cache.v, buffers.cache.k) + raw.cache_row.to(gl.int64) * ROW_BYTES
            store_global(row + 8 * (lane_index() & 15), words, raw.cache_row >= 0)


@gluon.jit
def put_new_token(stage: gl.tensor) -> None:
    """Copies the new key and value into the stage's first row, which is not swizzled."""
    words = load_shared(shared_base() + NEW_KEY + (lane_index() & 15) * 16, 4)
    store_shared(stage + (lane_index() >> 3) * STAGE_VALUES + (lane_index() & 7) * 16, words, lane_index() < 16)
    sync_warp()
