"""From a share of the requests' steps to the keys that it covers.

Where the requests are nearly equal, as under a window, each counts as long as the longest. Shares then end where
requests do, which spares every CTA a second start and a merge.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.gqa.plan import GqaBuffers, GqaPlan, Request, Segment
from muse_kernels.attention.problem import cached_tokens
from muse_kernels.attention.shares import queue_up
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_global
from muse_kernels.hopper.reductions import redux
from muse_kernels.hopper.threads import lane_index


class Share(NamedTuple):
    steps: gl.tensor  # of every share
    request: gl.tensor  # that has its first step, or the number of requests if it is empty
    start: gl.tensor  # that request's first step
    least_steps: gl.tensor  # that any request counts as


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
    """Returns all the keys that a request sees. It has at least one, so that every request has a step."""
    request = load_request(number, buffers, plan)
    oldest = gl.maximum(request.length - plan.rule.window + 1, 0) if plan.rule.window else gl.to_tensor(0)
    return Segment(request, oldest, request.length + gl.maximum(request.new_tokens, 1))


@gluon.jit
def _count_steps(whole: Segment, plan: GqaPlan) -> gl.tensor:
    return plan.restart + (whole.end - whole.first + plan.step_keys - 1) // plan.step_keys


@gluon.jit
def part_of(whole: Segment, first_step: gl.tensor, end_step: gl.tensor, plan: GqaPlan) -> Segment:
    """Cuts some steps out of a request. They are counted from its first, and may reach past either end."""
    first = whole.first + gl.maximum(first_step - plan.restart, 0) * plan.step_keys
    end = gl.minimum(whole.first + (end_step - plan.restart) * plan.step_keys, whole.end)
    return Segment(whole.request, first, end)


@gluon.jit
def counted_steps(whole: Segment, share: Share, plan: GqaPlan) -> gl.tensor:
    return gl.maximum(_count_steps(whole, plan), share.least_steps)


@gluon.jit
def _aligned_share(number: gl.tensor, longest: gl.tensor, buffers: GqaBuffers, plan: GqaPlan) -> Share:
    """A share is an equal part of one request, or a few whole ones."""
    parts = gl.maximum(plan.shares // buffers.requests, 1)
    requests, part_steps = gl.cdiv(buffers.requests, plan.shares), gl.cdiv(longest, parts)
    request = gl.minimum(number // parts * requests, buffers.requests)
    return Share(requests * part_steps, request, request * parts * part_steps, parts * part_steps)


@gluon.jit
def find_share(number: gl.tensor, buffers: GqaBuffers, plan: GqaPlan) -> Share:
    requests = [lane_index() * plan.lane_requests + i for i in indices(plan.lane_requests)]
    wholes = [whole_request(request, buffers, plan) for request in requests]
    steps = [gl.where(whole.request.number < buffers.requests, _count_steps(whole, plan), 0) for whole in wholes]
    queue = queue_up(steps, plan.shares)
    share = gl.maximum(queue.share_steps, plan.least_share)

    earlier, start, longest = 0, 0, 0
    for i in gl.static_range(len(steps)):
        is_earlier = (steps[i] > 0) & (queue.ends[i] <= number * share)
        earlier += is_earlier.to(gl.int32)
        start = gl.where(is_earlier, queue.ends[i], start)
        longest = gl.maximum(longest, steps[i])
    found = Share(share, redux(earlier, "add"), redux(start, "max"), gl.to_tensor(0))
    if plan.restart > 0:
        aligned = _aligned_share(number, redux(longest, "max"), buffers, plan)
        is_better = (aligned.steps >= plan.least_share) & (aligned.steps <= share + plan.restart)
        found = Share(*[gl.where(is_better, aligned[i], found[i]) for i in indices(len(found))])
    return found
