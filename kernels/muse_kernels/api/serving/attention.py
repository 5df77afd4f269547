"""A server's attention over its own paged cache, when it decodes or verifies a chain of drafts."""

import torch

from muse_kernels.api.attention import HEAD_DIMS, KVCache, checked_cache, settle_rope
from muse_kernels.api.checks import BF16, require_input, require_tensor
from muse_kernels.api.gqa import checked_gqa_cache
from muse_kernels.api.serving.linear import ServedMatrix
from muse_kernels.api.streams import launching_on
from muse_kernels.attention.attention import gated_attention
from muse_kernels.attention.gqa.kernel import gqa_attention
from muse_kernels.attention.gqa.problem import GqaInputs, GqaRule, GqaWeights
from muse_kernels.attention.problem import HEAD_NORM_EPSILON, AttentionRule, PagedCache


class StepCache:
    """One layer's cache with one step's tables, which are `PagedAttention`'s. They are checked as it checks them.

    Every request has the same number of new tokens.
    """

    def __init__(
        self,
        cache: KVCache,
        *,
        page_table: torch.Tensor,
        lengths: torch.Tensor,
        slots: torch.Tensor,
        kv_heads: int,
        head_dim: int,
    ) -> None:
        self.requests, self.head_dim = len(lengths), head_dim
        paged = PagedCache(*cache, page_table, lengths, slots)
        device = cache.k.device
        if cache.k.dtype == BF16:
            require_tensor("cache.k", cache.k, BF16, ("pages", "page size", kv_heads, head_dim))
            require_input("slots", slots, torch.int64, ("new tokens",), device)
            self.paged = checked_gqa_cache(paged, self.requests, len(slots))
        else:
            self.paged = checked_cache(paged, kv_heads, head_dim, self.requests, len(slots), device)


def serves_gated_attention(head_dim: int, norm_epsilon: float) -> bool:
    """Whether `GatedAttention` has heads of that size, and norms them with that epsilon."""
    return head_dim in HEAD_DIMS and norm_epsilon == HEAD_NORM_EPSILON.value


class GatedAttention:
    """Muse Spark's attention, with the settings of `PagedAttention`. Build it before any graph is captured."""

    def __init__(
        self, *, head_dim: int, window: int, rope_theta: float, score_scale: float, device: torch.device
    ) -> None:
        settle_rope(rope_theta, head_dim, device)
        self.rule = AttentionRule(window, rope_theta, score_scale)

    def __call__(self, qkv: torch.Tensor, cache: StepCache, produced_by: ServedMatrix | None = None) -> torch.Tensor:
        """BF16 `qkv [tokens, q | k | v | gate]` -> `[tokens, query heads * head_dim]`. Appends to the E4M3 cache.

        If the latest launch was the product of `produced_by`, keys may be fetched while that still runs.
        """
        is_cache_ready = produced_by is not None and produced_by.awaits_earlier_kernels
        with launching_on(qkv.device):
            attended = gated_attention(qkv.unflatten(0, (cache.requests, -1)), cache.paged, self.rule, is_cache_ready)
        return attended.flatten(0, 1)


def ordinary_attention(
    q: torch.Tensor,
    keys_and_values: tuple[torch.Tensor, torch.Tensor] | None,
    cache: StepCache,
    *,
    scale: float,
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """BF16 `q [tokens, heads * head_dim]` -> causal attention of that shape, with the settings of `paged_gqa`.

    The new tokens' BF16 keys and values are stored first. Give None if they are in the cache already.
    """
    shape = cache.requests, len(q) // cache.requests, -1, cache.head_dim
    inputs = GqaInputs(*(tensor.reshape(shape) for tensor in (q, *(keys_and_values or ()))))
    with launching_on(q.device):
        out, _ = gqa_attention(inputs, cache.paged, GqaWeights(sinks=sinks), GqaRule(scale, window, soft_cap))
    return out.view(len(q), -1)
