"""The entry point of the board of ordinary paged attention."""

from typing import Any

import torch

from muse_kernels.attention.gqa.kernel import gqa_attention
from muse_kernels.attention.gqa.problem import GqaInputs, GqaRule, GqaWeights
from muse_kernels.attention.problem import paged_cache_of


def kernel_fn(data: dict[str, Any]) -> torch.Tensor:
    inputs = GqaInputs(data["q"], data["k"], data["v"])
    rule = GqaRule(data["config"]["sm_scale"], data["config"]["window"])
    return gqa_attention(inputs, paged_cache_of(data), GqaWeights(sinks=data["sinks"]), rule)[0]
