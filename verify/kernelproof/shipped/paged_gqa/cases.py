"""The layers, cases and floors of the board of ordinary paged attention."""

from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from kernelproof.plugin.board import HOPPER, Board, Case, Work, error_bounds, log_uniform, numbered, varying
from kernelproof.shipped.challenge.settings import SGLANG_MODULES
from kernelproof.shipped.muse_attention_decode.cases import LOOSEST_TOLERANCE, NEW_ENTRY_TOLERANCE

REQUESTS = (1, 16, 32, 128, 256)
CONTEXT = 8192
BF16_TOLERANCE = 0.01
STORED_TOLERANCES = {False: 0.0, True: NEW_ENTRY_TOLERANCE}  # by `is_fp8`


class Layer(NamedTuple):
    """Of one GPU in eight, which has eight query heads and a KV head of either model."""

    head_dim: int
    window: int = 0
    has_sinks: bool = False
    is_fp8: bool = False

    def work(self, lengths: Sequence[int], q_len: int = 1, q_heads: int = 8, kv_heads: int = 1) -> Work:
        cached = sum(min(length, self.window - 1) if self.window else length for length in lengths)
        tokens = len(lengths) * q_len
        cache_bytes = (2 if self.is_fp8 else 4) * (cached + tokens) * kv_heads * self.head_dim
        activation_bytes = 4 * tokens * (q_heads + kv_heads) * self.head_dim
        return Work(cache_bytes + activation_bytes, flops=4 * cached * q_len * q_heads * self.head_dim)


LAYERS = {
    "gpt_oss_120b sliding": Layer(head_dim=64, window=128, has_sinks=True),
    "gpt_oss_120b full": Layer(head_dim=64, has_sinks=True),
    "qwen3_235b bf16": Layer(head_dim=128),
    "qwen3_235b fp8": Layer(head_dim=128, is_fp8=True),
}
SLIDING, FULL, BF16_CACHE, FP8_CACHE = LAYERS


def length_range(requests: int, context: int) -> tuple[int, int]:
    """The fewest and the most cached tokens of a request."""
    return (context, context) if requests == 1 else (context // 2, 3 * context // 2)


def _work(case: Case, end: int) -> Work:
    requests = case.params["requests"]
    return LAYERS[case.params["layer"]].work([length_range(requests, case.params["context"])[end]] * requests)


def _bounds(params: dict[str, Any]) -> dict[str, float]:
    is_fp8 = LAYERS[params["layer"]].is_fp8
    stored = error_bounds("new keys", STORED_TOLERANCES[is_fp8]) | error_bounds("new values", STORED_TOLERANCES[is_fp8])
    return stored | error_bounds("output", LOOSEST_TOLERANCE if is_fp8 else BF16_TOLERANCE)


def _case(layer: str, requests: int, context: int, **rest: Any) -> dict[str, Any]:
    return {"layer": layer, "requests": requests, "context": context, **rest}


def _draw_hidden(random: Random, small: bool) -> dict[str, Any]:
    kv_heads = random.choice([1, 2] if small else [1, 2, 4])
    return _case(
        random.choice(list(LAYERS)),
        log_uniform(random, 1, 2 if small else 64),
        log_uniform(random, 20, 200 if small else 20_000),
        q_len=random.choice([1, 2, 4, 8]),
        q_heads=kv_heads * random.choice([1, 4, 6, 8, 16]),
        kv_heads=kv_heads,
        page=random.choice([1, 16, 64]),
        needles=random.choice([False, True]),
    )


BOARD = Board(
    name="paged_gqa",
    title="Paged attention of open models",
    problem="kernelproof.shipped.paged_gqa.problem:PagedGqa",
    starter=Path(__file__).with_name("starter.py"),
    suite="open models",
    shared_modules=SGLANG_MODULES,
    compute_capability=HOPPER,  # for FlashAttention 3
    entry_points=("kernel_fn",),
    tests=numbered(
        "test",
        *(_case(layer, 3, 2, q_len=8, page=16) for layer in LAYERS),
        *(_case(layer, 5, 3000, q_len=4, q_heads=64, kv_heads=4, page=64, needles=True) for layer in LAYERS),
        *(_case(layer, requests, CONTEXT, needles=True) for layer in LAYERS for requests in REQUESTS),
        _case(FULL, 1, 131_000),
    ),
    scored=tuple(
        Case(f"{layer} {requests}", _case(layer, requests, CONTEXT), repetitions=100)
        for layer in LAYERS
        for requests in REQUESTS
    ),
    small=numbered(
        "small",
        _case(SLIDING, 1, 150, q_len=2, needles=True),
        _case(FULL, 2, 2, q_len=3, page=16),
        _case(BF16_CACHE, 1, 300, q_heads=4, kv_heads=2, needles=True),
        _case(FP8_CACHE, 2, 60, page=16),
    ),
    draw_hidden=_draw_hidden,
    # An FP8 cache's scales are fixed, and fit only values of unit size.
    varied=varying(["q", "v", "v_cache"], _case(FULL, 16, CONTEXT), _case(BF16_CACHE, 16, CONTEXT))
    + varying(["q"], _case(FP8_CACHE, 16, CONTEXT), only=["shifted", "scaled down", "positive", "negative"]),
    small_varied=varying(["q", "v", "v_cache"], _case(FULL, 2, 2, q_len=3, page=16)),
    least_work=lambda case: _work(case, 0),
    most_work=lambda case: _work(case, 1),
    bounds=_bounds,
    incompressible_share=0.6,  # random BF16 values have about 10.5 bits of entropy
)
