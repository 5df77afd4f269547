"""Equal shares of all requests' steps, which are laid end to end. Every warp works them out for itself."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.gqa.plan import GqaBuffers, GqaPlan, Request, Segment
from muse_kernels.attention.problem import cached_tokens
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_global
from muse_kernels.hopper.threads import asm_volatile, lane_index, shuffle, warp_prefix_sum


class Share(NamedTuple):
    steps: gl.tensor  # of every share
    request: gl.tensor  # that has its first step, or the number of requests if it is empty
    start: gl.tensor  # that request's first step


@gluon.jit
def load_request(number: gl.tensor, buffers: GqaBuffers, plan: GqaPlan) -> Request:
    exists = number < buffers.requests
    length = load_global(buffers.cache.lengths + number, exists, (0,))[0]
    if buffers.starts is None:
        first_token, new_tokens = number * plan.q_len, gl.to_tensor(plan.q_len)
    else:
        first_token, end = [load_global(buffers.starts + number + i, exists, (0,))[0] for i in indices(2)]
        new_tokens = gl.minimum(end - first_token, plan.q_len)
        length = gl.where(new_tokens > 0, length, 0)  # nothing reads its keys
    return Request(number, cached_tokens(length), first_token, new_tokens)


@gluon.jit
def whole_request(number: gl.tensor, buffers: GqaBuffers, plan: GqaPlan) -> Segment:
    """Never empty, so that every request has a step."""
    request = load_request(number, buffers, plan)
    oldest = gl.maximum(request.length - plan.rule.window + 1, 0) if plan.rule.window else gl.to_tensor(0)
    return Segment(request, oldest, request.length + gl.maximum(request.new_tokens, 1))


@gluon.jit
def count_steps(whole: Segment, plan: GqaPlan) -> gl.tensor:
    return plan.restart + (whole.end - whole.first + plan.step_keys - 1) // plan.step_keys


@gluon.jit
def part_of(whole: Segment, first_step: gl.tensor, end_step: gl.tensor, plan: GqaPlan) -> Segment:
    """The steps are counted from the request's first, and may reach past either end."""
    first = whole.first + gl.maximum(first_step - plan.restart, 0) * plan.step_keys
    end = gl.minimum(whole.first + (end_step - plan.restart) * plan.step_keys, whole.end)
    return Segment(whole.request, first, end)


@gluon.jit
def find_share(number: gl.tensor, buffers: GqaBuffers, plan: GqaPlan) -> Share:
    requests = [lane_index() * plan.lane_requests + i for i in indices(plan.lane_requests)]
    wholes = [whole_request(request, buffers, plan) for request in requests]
    steps = [gl.where(whole.request.number < buffers.requests, count_steps(whole, plan), 0) for whole in wholes]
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
