"""One attention step's arguments."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from muse_kernels.hopper.numbers import LOG2_E

# The tuned kernels' geometry.
HEAD_DIM = tl.constexpr(64)
GROUP = tl.constexpr(8)  # query heads that share a KV head
HEAD_NORM_EPSILON = tl.constexpr(1e-5)
NO_SCORE = tl.constexpr(-1e30)  # a finite start for a running maximum, so that a split with no keys makes no NaN
PART_WORDS = tl.constexpr(32)  # one head's partial result, in FP16 pairs


class PagedCache(NamedTuple):
    """Only ordinary attention takes a 16-bit cache, any strides, and no scales or one for each KV head."""

    k: torch.Tensor  # E4M3 [pages, page size, KV heads, head_dim]
    v: torch.Tensor
    key_scale: torch.Tensor | None  # FP32 []; stored value * scale = real value
    value_scale: torch.Tensor | None
    page_table: torch.Tensor  # int32 [requests, most pages]
    lengths: torch.Tensor  # int32 [requests]: tokens already cached; a negative number counts as 0
    new_rows: torch.Tensor  # int64 [tokens]: where each new token is stored; nowhere if negative


class AttentionRule(NamedTuple):
    window: int  # 0 attends to the whole context
    rope_theta: float  # 0 applies no RoPE
    score_scale: float  # multiplies the product of a normalised query and a key

    @property
    def scale_in_bits(self) -> float:
        """Returns the scale for a softmax that takes powers of two in place of powers of e."""
        return self.score_scale * LOG2_E.value


def group_size(qkv: torch.Tensor, cache: PagedCache) -> int:
    """Counts the query heads that share a KV head."""
    return qkv.shape[2] // (2 * cache.k.shape[2] * cache.k.shape[3]) - 1


def paged_cache_of(data: dict[str, Any]) -> PagedCache:
    """Takes the cache from a board's `data`."""
    names = "k_cache", "v_cache", "k_scale", "v_scale", "page_table", "seq_lens", "cache_loc"
    return PagedCache(*(data[name] for name in names))


def attention_arguments(data: dict[str, Any]) -> tuple[PagedCache, AttentionRule]:
    """Takes the cache and the rule from the `data` of Muse Spark's attention and layer boards."""
    config = data["config"]
    rule = AttentionRule(config["window"], config["rope_theta"], config["sm_scale"] * config["qk_scale_factor"])
    return paged_cache_of(data), rule


@functools.cache
def rope_frequencies(theta: float, head_dim: int, device: torch.device) -> torch.Tensor:
    """Computes RoPE's frequencies as the model does. At position 2^20 their last bit is a sixteenth of a radian."""
    return 1 / (theta or 1.0) ** (torch.arange(0, head_dim, 2, device=device).float() / head_dim)


@triton.jit
def cached_tokens(length: tl.tensor) -> tl.tensor:
    """Reads an entry of `lengths` as a count. Some servers give a padded request 0 less its new tokens."""
    return tl.maximum(length, 0)
