"""From a step's shape to its launch. The lengths are on the GPU, so that goes by what the page table could hold."""

from typing import Any

import torch

from muse_kernels.attention.gqa.kernel import shared_requests_kernel, whole_requests_kernel
from muse_kernels.attention.gqa.parts import Mailbox
from muse_kernels.attention.gqa.problem import GqaInputs, GqaRule, GqaShape, GqaSharing, GqaWeights, row_blocks
from muse_kernels.attention.problem import PagedCache
from muse_kernels.hopper.compile_time import compile_time, padded
from muse_kernels.hopper.launch import LAUNCH_OPTIONS, sm_count
from muse_kernels.hopper.scratch import zeroed_scratch

WARPS_PER_SM = 8  # which always have registers, so that all shares are taken at once
EVEN_WAVES = 4  # of whole requests, which then even out by themselves
MOST_UNSHARED_KEYS = 256
FEWEST_QUERY_ROWS, MOST_QUERY_ROWS = 16, 64
STEP_CHANNELS, MOST_STEP_KEYS = 8192, 128  # of the keys, and as many of the values
MOST_SUMS = 8192  # that a program keeps in registers
STAGES = 5  # half of them go to the page table, which leaves two steps of keys on their way


def _shape_of(inputs: GqaInputs, cache: PagedCache, weights: GqaWeights) -> GqaShape:
    (_, q_len, q_heads, head_dim), (_, page, kv_heads, _) = inputs.q.shape, cache.k.shape
    group = q_heads // kv_heads
    rows = min(max(padded(q_len * group), FEWEST_QUERY_ROWS), MOST_QUERY_ROWS, MOST_SUMS // head_dim)
    return GqaShape(
        q_len=q_len,
        kv_heads=kv_heads,
        group=group,
        head_dim=head_dim,
        page=page,
        rotated=0 if weights.cos_sin is None else weights.cos_sin.shape[1],
        has_new_keys=inputs.k is not None,
        rows=rows,
        keys=min(STEP_CHANNELS // head_dim, MOST_STEP_KEYS),
    )


def _warps(shape: GqaShape) -> int:
    return 4 if shape.rows * shape.head_dim < MOST_SUMS else 8


def _programs_for(rows: int, shape: GqaShape) -> int:
    """That take one request or share, if each has that many rows."""
    return shape.kv_heads * row_blocks(shape.q_len, shape.group, rows)


def _sharing_for(cache: PagedCache, rule: GqaRule, shape: GqaShape) -> GqaSharing | None:
    requests, capacity = len(cache.lengths), cache.page_table.shape[1] * shape.page
    programs = WARPS_PER_SM // _warps(shape) * sm_count(cache.k.device) // _programs_for(shape.rows, shape)
    if min(capacity, rule.window or capacity) <= MOST_UNSHARED_KEYS or requests >= EVEN_WAVES * programs:
        return None
    at_once = MOST_SUMS // shape.head_dim
    parts = min(padded(programs // padded(requests) + 2), at_once)  # a longer request than that takes several rounds
    rows = min(at_once // parts, padded(shape.q_len * shape.group))
    return GqaSharing(programs, padded(requests), merged_rows=rows, merged_parts=parts)


def gqa_attention(
    inputs: GqaInputs, cache: PagedCache, weights: GqaWeights, rule: GqaRule
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, in the shape of the queries, and each head's log-sum-exp."""
    q, shape = inputs.q, _shape_of(inputs, cache, weights)
    strides = tuple((own if own is not None else q).stride()[:3] for own in inputs)
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)
    arguments = inputs, strides, cache, cache.page_table.shape[1], weights, out, lse, *map(compile_time, (rule, shape))
    options: dict[str, Any] = {"num_warps": _warps(shape), "num_stages": STAGES, "maxnreg": 255, **LAUNCH_OPTIONS}
    if (sharing := _sharing_for(cache, rule, shape)) is None:
        whole_requests_kernel[(len(q) * _programs_for(shape.rows, shape),)](*arguments, **options)
        return out, lse

    entries = (sharing.programs + sharing.requests) * shape.kv_heads * shape.q_len * shape.group
    words = zeroed_scratch(entries * (shape.head_dim + 1), q.device)
    programs = sharing.programs * _programs_for(shape.rows, shape) + len(q) * _programs_for(sharing.merged_rows, shape)
    mailbox = Mailbox(attended=words, lse=words[entries * shape.head_dim :])
    shared_requests_kernel[(programs,)](*arguments, len(q), mailbox, compile_time(sharing), **options)
    return out, lse
