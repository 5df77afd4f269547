"""The new tokens, prepared in registers while the cached keys are on their way.

Lane 4g + t has channels 16t to 16t + 15 of query head g, or of key g of every eight.
Of the values it has channels 8g to 8g + 7 of keys 2t and 2t + 1.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.heads import norm_and_rope
from muse_kernels.attention.problem import GROUP, HEAD_DIM
from muse_kernels.attention.rope import sine_and_cosine
from muse_kernels.attention.window.plan import MOST_DRAFTS, Task, WindowBuffers, WindowPlan, head_of
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_global, store_global
from muse_kernels.hopper.numbers import fast_reciprocal, pack_e4m3, pack_fp16, unpack_bf16
from muse_kernels.hopper.threads import Registers, as_float, as_word, lane_index, shuffle


class RawDrafts(NamedTuple):
    """The last eight positions up to the task's token, as far as they are new."""

    key: Registers
    value_rows: Registers
    frequencies: Registers
    cache_row: gl.tensor
    key_scale: gl.tensor
    value_scale: gl.tensor


@gluon.jit
def _load_quarter_head(head: gl.tensor, guard: gl.tensor) -> Registers:
    channels = head + (lane_index() & 3) * 16
    return load_global(channels, guard, (0, 0, 0, 0)) + load_global(channels + 8, guard, (0, 0, 0, 0))


@gluon.jit
def load_queries(task: Task, buffers: WindowBuffers, plan: WindowPlan) -> Registers:
    """Loads this lane's eight words of a query. A ninth word is this lane's one of the 32 RoPE frequencies."""
    head = head_of(task.token, task.kv_head * GROUP + (lane_index() >> 2), buffers, plan)
    return _load_quarter_head(head, True) + load_global(buffers.frequencies + lane_index(), True, (0,))


@gluon.jit
def query_operands(raw: Registers, position: gl.tensor, plan: WindowPlan) -> Registers:
    lane_sin_cos = sine_and_cosine(position.to(gl.float32) * as_float(raw[8]))
    sin_cos: Registers = ()
    if plan.has_rope:
        sin_cos = [
            [as_float(shuffle(as_word(part), (lane_index() & 3) * 8 + i)) for part in lane_sin_cos] for i in indices(8)
        ]
    q = norm_and_rope(unpack_bf16([raw[i] for i in indices(8)]), sin_cos, plan.has_rope)
    return [pack_fp16(q[2 * i], q[2 * i + 1]) for i in indices(8)]


@gluon.jit
def _draft_in(slot: gl.tensor, task: Task) -> gl.tensor:
    """Returns which new token is in that one of the last eight places. It is negative where the key is a cached one."""
    return task.draft - (MOST_DRAFTS - 1) + slot


@gluon.jit
def load_drafts(task: Task, guard: gl.tensor, buffers: WindowBuffers, plan: WindowPlan) -> RawDrafts:
    first = task.token - task.draft
    head = GROUP * plan.kv_heads + task.kv_head
    g, t = lane_index() >> 2, lane_index() & 3
    key_draft = _draft_in(g, task)
    key = _load_quarter_head(head_of(first + key_draft, head, buffers, plan), guard & (key_draft >= 0))
    drafts = [_draft_in(2 * t + i, task) for i in indices(2)]
    rows = [head_of(first + draft, head + plan.kv_heads, buffers, plan) + 8 * g for draft in drafts]
    values = [load_global(rows[i], guard & (drafts[i] >= 0), (0, 0, 0, 0)) for i in indices(2)]
    low, high = [load_global(buffers.frequencies + 8 * t + 4 * i, guard, (0, 0, 0, 0)) for i in indices(2)]
    cache_row = load_global(buffers.cache.new_rows + task.token, guard, (0,))[0]  # the low word
    scales = [load_global(scale, True, (0,))[0] for scale in (buffers.cache.key_scale, buffers.cache.value_scale)]
    return RawDrafts(key, values, low + high, cache_row, as_float(scales[0]), as_float(scales[1]))


@gluon.jit
def store_drafts(raw: RawDrafts, length: gl.tensor, task: Task, buffers: WindowBuffers, plan: WindowPlan) -> Registers:
    """Appends the task's own token to the cache. Gives all eight keys and values in E4M3, or zero if cached."""
    position = (length + _draft_in(lane_index() >> 2, task)).to(gl.float32)
    sin_cos = [sine_and_cosine(position * as_float(word)) for word in raw.frequencies]
    key_factor = fast_reciprocal(raw.key_scale)
    value_factor = fast_reciprocal(raw.value_scale)
    key = pack_e4m3([value * key_factor for value in norm_and_rope(unpack_bf16(raw.key), sin_cos, plan.has_rope)])
    values = [pack_e4m3([value * value_factor for value in unpack_bf16(words)]) for words in raw.value_rows]
    row = (raw.cache_row.to(gl.int64) * plan.kv_heads + task.kv_head) * HEAD_DIM
    has_row = raw.cache_row >= 0
    store_global(buffers.cache.k + row + (lane_index() & 3) * 16, key, has_row & (lane_index() >> 2 == MOST_DRAFTS - 1))
    store_global(buffers.cache.v + row + (lane_index() >> 2) * 8, values[1], has_row & (lane_index() & 3 == 3))
    # Masking matters even for zeros: ptxas 12.8 garbles four E4M3 bytes that it knows to be alike.
    words = key + values[0] + values[1]
    slots = [lane_index() >> 2 if i < 4 else (lane_index() & 3) * 2 + i // 6 for i in indices(8)]
    return [gl.where(_draft_in(slots[i], task) >= 0, words[i], 0) for i in indices(8)]
