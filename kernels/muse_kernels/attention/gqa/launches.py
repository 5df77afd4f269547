"""Three overlapping launches: the new tokens, the splits of the keys, and their merge."""

import torch
import triton

from muse_kernels.attention.gqa.new_tokens import new_tokens_kernel
from muse_kernels.attention.gqa.problem import GqaInputs, GqaRule, GqaShape, GqaWeights
from muse_kernels.attention.gqa.split_kv import merge_kernel, split_kernel
from muse_kernels.attention.problem import PagedCache
from muse_kernels.hopper.compile_time import compile_time, padded
from muse_kernels.hopper.launch import LAUNCH_OPTIONS, sm_count

PROGRAMS_PER_SM = 2
FEWEST_SPLIT_KEYS, MOST_SPLITS = 128, 64
FEWEST_QUERY_ROWS, MOST_QUERY_ROWS = 16, 64


def _plan_gqa(q: torch.Tensor, cache: PagedCache, weights: GqaWeights, rule: GqaRule) -> GqaShape:
    """The lengths are on the GPU, so the splits go by what the page table could hold."""
    (requests, q_len, q_heads, head_dim), (_, page, kv_heads, _) = q.shape, cache.k.shape
    group, capacity = q_heads // kv_heads, cache.page_table.shape[1] * page
    rows = min(max(padded(q_len * group), FEWEST_QUERY_ROWS), MOST_QUERY_ROWS)
    programs = requests * kv_heads * triton.cdiv(q_len * group, rows)
    most_keys = min(capacity, rule.window + q_len - 1) if rule.window else capacity
    splits = min(PROGRAMS_PER_SM * sm_count(q.device) // programs, most_keys // FEWEST_SPLIT_KEYS, MOST_SPLITS)
    rotated = 0 if weights.cos_sin is None else weights.cos_sin.shape[1]
    return GqaShape(
        q_len=q_len,
        kv_heads=kv_heads,
        group=group,
        head_dim=head_dim,
        page=page,
        rotated=rotated,
        splits=padded(splits),
        rows=rows,
    )


def gqa_attention(
    inputs: GqaInputs, cache: PagedCache, weights: GqaWeights, rule: GqaRule
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, in the shape of the queries, and each head's log-sum-exp."""
    q, plan = inputs.q, _plan_gqa(inputs.q, cache, weights, rule)
    (requests, q_len, q_heads, head_dim), shape, constants = q.shape, compile_time(plan), compile_time(rule)
    strides = tuple((own if own is not None else q).stride()[:3] for own in inputs)
    # E4M3 widens to FP16 in one instruction, and to BF16 in several.
    queries = q.new_empty(q.shape, dtype=torch.bfloat16 if cache.k.dtype == torch.bfloat16 else torch.float16)
    parts = q.new_empty(requests * q_len, q_heads, plan.splits, head_dim, dtype=torch.float32)
    part_lse, out, lse = parts.new_empty(parts.shape[:3]), q.new_empty(q.shape), parts.new_empty(q.shape[:3])

    new_tokens_kernel[requests * q_len, plan.kv_heads](
        inputs, strides, cache, weights, queries, constants, shape, **LAUNCH_OPTIONS
    )
    split_kernel[requests * plan.splits, plan.kv_heads, triton.cdiv(q_len * plan.group, plan.rows)](
        queries, cache, parts, part_lse, cache.page_table.shape[1], constants, shape, **LAUNCH_OPTIONS
    )
    merge_kernel[requests * q_len, q_heads](
        parts, part_lse, cache.value_scale, weights.sinks, inputs.gate, strides[3], out, lse, shape, **LAUNCH_OPTIONS
    )
    return out, lse
