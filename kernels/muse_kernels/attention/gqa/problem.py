"""The arguments of ordinary attention. A part that is None is left out when the kernels compile."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class GqaInputs(NamedTuple):
    """BF16 `[requests, new tokens, heads, head_dim]`, with any strides but the last."""

    q: torch.Tensor
    k: torch.Tensor | None = None  # without these two, the new tokens must be in the cache already
    v: torch.Tensor | None = None
    gate: torch.Tensor | None = None


class GqaWeights(NamedTuple):
    q_norm: torch.Tensor | None = None  # [head_dim]
    k_norm: torch.Tensor | None = None
    cos_sin: torch.Tensor | None = None  # [positions, rotated channels]: the cosines, then the sines
    sinks: torch.Tensor | None = None  # [query heads]


class GqaRule(NamedTuple):
    scale: float
    window: int = 0
    soft_cap: float = 0.0
    norm_epsilon: float = 1e-6
    rotates_pairs: bool = False  # adjacent channels, as GPT-J does, and not the two halves, as GPT-NeoX does


class GqaShape(NamedTuple):
    """The compile-time part of a step."""

    q_len: tl.constexpr
    kv_heads: tl.constexpr
    group: tl.constexpr  # query heads that share a KV head
    head_dim: tl.constexpr
    page: tl.constexpr
    rotated: tl.constexpr  # channels of a head
    has_new_keys: tl.constexpr  # otherwise they are in the cache already
    rows: tl.constexpr  # of a block: queries of one KV head, which are a token's heads and then the next token's
    keys: tl.constexpr  # of a step


@triton.constexpr_function
def row_blocks(q_len: int, group: int, rows: int) -> int:
    """Of that many rows each, which cover a request's queries of one KV head."""
    return (q_len * group + rows - 1) // rows


class GqaSharing(NamedTuple):
    """How programs share the steps of all requests, for each KV head and block of rows."""

    programs: tl.constexpr
    requests: tl.constexpr  # a power of two that covers them
    merged_rows: tl.constexpr  # by one program
    merged_parts: tl.constexpr  # of each of those, at once


class Queries(NamedTuple):
    """Some rows of one request and KV head. Those past the last query stand for it, and are never stored."""

    request: tl.tensor
    kv_head: tl.tensor
    row: tl.tensor


class Softmax(NamedTuple):
    """The running state of each row. Scores are powers of two."""

    attended: tl.tensor
    best: tl.tensor
    total: tl.tensor
