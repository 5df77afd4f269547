"""Equal shares of all requests' steps, which are laid end to end. Every warp works them out for itself."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.gqa.plan import STEP_KEYS, GqaBuffers, GqaPlan, Segment
from muse_kernels.attention.problem import cached_tokens
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_global
from muse_kernels.hopper.threads import asm_volatile, lane_index, shuffle, warp_prefix_sum


class Share(NamedTuple):
    steps: gl.tensor  # of every share
    request: gl.tensor  # that has its first step, or the number of requests if it is empty
    start: gl.tensor  # that request's first step


@gluon.jit
def whole_request(request: gl.tensor, buffers: GqaBuffers, plan: GqaPlan) -> Segment:
    length = cached_tokens(load_global(buffers.cache.lengths + request, request < buffers.requests, (0,))[0])
    oldest = gl.maximum(length - plan.rule.window + 1, 0) if plan.rule.window else gl.to_tensor(0)
    return Segment(request, length, oldest, length + plan.q_len)


@gluon.jit
def count_steps(whole: Segment, plan: GqaPlan) -> gl.tensor:
    return plan.restart + (whole.end - whole.first + STEP_KEYS - 1) // STEP_KEYS


@gluon.jit
def part_of(whole: Segment, first_step: gl.tensor, end_step: gl.tensor, plan: GqaPlan) -> Segment:
    """The steps are counted from the request's first, and may reach past either end."""
    first = whole.first + gl.maximum(first_step - plan.restart, 0) * STEP_KEYS
    end = gl.minimum(whole.first + (end_step - plan.restart) * STEP_KEYS, whole.end)
    return Segment(whole.request, whole.length, first, end)


@gluon.jit
def find_share(number: gl.tensor, buffers: GqaBuffers, plan: GqaPlan) -> Share:
    requests = [lane_index() * plan.lane_requests + i for i in indices(plan.lane_requests)]
    wholes = [whole_request(request, buffers, plan) for request in requests]
    steps = [gl.where(whole.request < buffers.requests, count_steps(whole, plan), 0) for whole in wholes]
    lane_steps = 0
    for i in gl.static_range(len(steps)):
        lane_steps += steps[i]
    lane_end = warp_prefix_sum(lane_steps)
    share = gl.maximum(gl.cdiv(shuffle(lane_end, 31), plan.shares), plan.least_share)

    end, earlier, start = lane_end - lane_steps, 0, 0
    for i in gl.static_range(len(steps)):
        end += steps[i]
        is_earlier = (steps[i] > 0) & (end <= number * share)
        earlier, start = earlier + is_earlier.to(gl.int32), gl.where(is_earlier, end, start)
    request = asm_volatile("redux.sync.add.s32 $0, $1, -1;", ",r", (earlier,))
    return Share(share, request, asm_volatile("redux.sync.max.s32 $0, $1, -1;", ",r", (start,)))
