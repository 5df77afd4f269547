"""How every kernel shares keys out by the requests' real lengths. Each warp works it out for itself.

All the requests' steps are laid end to end, and cut into equal shares, one for each CTA. A request counts a few steps
more than it has, which stand for the time that a CTA takes to start on it.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.threads import Registers, shuffle, warp_prefix_sum


class Queue(NamedTuple):
    ends: Registers  # the step after the last, for each of this lane's consecutive requests
    share_steps: gl.tensor


@gluon.jit
def queue_up(steps: Registers, shares: gl.tensor) -> Queue:
    """`steps` are those of this lane's requests, or zero where there is no request."""
    lane_steps = steps[0]
    for i in gl.static_range(1, len(steps)):
        lane_steps += steps[i]
    lane_end = warp_prefix_sum(lane_steps)
    end = lane_end - lane_steps
    ends: Registers = ()
    for i in gl.static_range(len(steps)):
        end += steps[i]
        ends += (end,)
    return Queue(ends, gl.cdiv(shuffle(lane_end, 31), shares))
