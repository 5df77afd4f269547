"""The arguments of ordinary attention. A part that is None is left out when the kernels compile."""

from typing import NamedTuple

import torch


class GqaInputs(NamedTuple):
    """BF16 or FP16 `[requests, new tokens, heads, head_dim]`, with any strides but the last.

    With `Ragged` they are `[1, all new tokens, heads, head_dim]`.
    """

    q: torch.Tensor
    k: torch.Tensor | None = None  # without these two, the new tokens must be in the cache already
    v: torch.Tensor | None = None
    gate: torch.Tensor | None = None


class Ragged(NamedTuple):
    """For requests whose numbers of new tokens differ."""

    starts: torch.Tensor  # int32 [requests + 1]: each request's first new token, and then the end of the last one's
    most: int  # new tokens of a request


class GqaWeights(NamedTuple):
    q_norm: torch.Tensor | None = None  # [head_dim]
    k_norm: torch.Tensor | None = None
    cos_sin: torch.Tensor | None = None  # [positions, rotated channels]: the cosines, then the sines
    sinks: torch.Tensor | None = None  # [query heads]
    frequencies: torch.Tensor | None = None  # FP32 [head_dim / 2], from which RoPE is worked out in place of `cos_sin`


class GqaRule(NamedTuple):
    scale: float
    window: int = 0
    soft_cap: float = 0.0
    norm_epsilon: float = 1e-6
    rotates_pairs: bool = False  # adjacent channels, as GPT-J does, and not the two halves, as GPT-NeoX does
    norms_all_heads: bool = False  # the queries, the keys and the results, with no weights, as Muse Spark does
