"""The step between two blocks: norm the branch, mix it into the residual stream, and norm that for the next block."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from muse_kernels.hopper.compile_time import padded
from muse_kernels.hopper.launch import grid_dependency_sync, launch_kernel

BRANCH_EPSILON = tl.constexpr(1e-8)
STREAM_EPSILON = tl.constexpr(1e-5)
GATE_TEMPERATURE = 0.3


class Boundary(NamedTuple):
    """The step's weights, each `[hidden]`.

    A norm's gain is one more than its weight, which stays BF16 because every token reads it.
    """

    post_norm: torch.Tensor  # applied before the branch's norm
    alpha: torch.Tensor  # FP32: the stream's share
    beta: torch.Tensor  # FP32: the branch's share
    pre_norm: torch.Tensor


def prepare_boundary(post_norm: torch.Tensor | None, gate: torch.Tensor, pre_norm: torch.Tensor) -> Boundary:
    logit = gate.float() / GATE_TEMPERATURE
    beta = logit.sigmoid()
    alpha = ((-logit).sigmoid() * (1 + beta)).clamp_min(1e-3).sqrt()
    return Boundary(torch.zeros_like(pre_norm) if post_norm is None else post_norm, alpha, beta, pre_norm)


@triton.jit
def _boundary_kernel(
    stream: tl.tensor,
    branch: tl.tensor,
    weights: Boundary,
    next_input: tl.tensor,
    next_stream: tl.tensor,
    HIDDEN: tl.constexpr,
    BRANCH_WIDTH: tl.constexpr,
) -> None:
    channel = tl.arange(0, padded(HIDDEN))
    inside = channel < HIDDEN
    branch_gain = 1 + tl.load(weights.post_norm + channel, inside, 0.0).to(tl.float32)
    alpha = tl.load(weights.alpha + channel, inside, 0.0)
    beta = tl.load(weights.beta + channel, inside, 0.0)
    next_gain = 1 + tl.load(weights.pre_norm + channel, inside, 0.0).to(tl.float32)
    grid_dependency_sync()
    token = tl.program_id(0).to(tl.int64)
    carried = alpha * tl.load(stream + token * HIDDEN + channel, inside, 0.0)
    update = branch_gain * tl.load(branch + token * BRANCH_WIDTH + channel, channel < BRANCH_WIDTH, 0.0).to(tl.float32)
    mixed = carried + beta * update * tl.rsqrt(tl.sum(update * update) / HIDDEN + BRANCH_EPSILON)
    tl.store(next_stream + token * HIDDEN + channel, mixed, inside)
    normalised = mixed * tl.rsqrt(tl.sum(mixed * mixed) / HIDDEN + STREAM_EPSILON)
    tl.store(next_input + token * HIDDEN + channel, normalised * next_gain, inside)


def residual_norm(stream: torch.Tensor, branch: torch.Tensor, weights: Boundary) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the next block's BF16 input and the new FP32 stream. A narrow `branch` counts as padded with zeros."""
    next_input = branch.new_empty(stream.shape)
    next_stream = torch.empty_like(stream)
    launch_kernel(
        _boundary_kernel,
        (len(stream),),
        stream,
        branch,
        weights,
        next_input,
        next_stream,
        stream.shape[1],
        branch.shape[1],
        num_warps=16,
    )
    return next_input, next_stream
