"""The attention board's cases and floors."""

from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import Any

from kernelproof.plugin.board import (
    CHALLENGE,
    HOPPER,
    Board,
    Case,
    Work,
    error_bounds,
    log_uniform,
    numbered,
    probing,
    varying,
)
from kernelproof.shipped.challenge.settings import DECODE_LOOP, LOADS, SGLANG_MODULES

HEAD_DIM = 64
HEADS = {"tp8": (16, 2), "dp": (128, 16)}  # query heads, KV heads
WINDOW = 2048
AGENTIC_SPREAD = 0.075
LAYERS = {"sliding": 46, "full": 16}  # how many of each the model has

NEW_ENTRY_TOLERANCE, LOOSEST_TOLERANCE = 0.08, 0.15
UNCHANGED = 0.02  # of a token's output: sums may be taken in another order
REGROUPED = 0.1  # where a request's keys may also be split at other places, and its FP8 weights rounded otherwise
NEW_ENTRY_BOUNDS = error_bounds("new keys", NEW_ENTRY_TOLERANCE) | error_bounds("new values", NEW_ENTRY_TOLERANCE)
CACHE_PROBE_BOUNDS = {
    "change when the pages are moved": UNCHANGED,
    "change when unseen cache rows change": UNCHANGED,
    "change of a draft when later ones change": UNCHANGED,
    "change when the requests are reordered": REGROUPED,
}


def attention_work(lengths: Sequence[int], q_len: int, layer: str, heads: str = "tp8") -> Work:
    q_heads, kv_heads = HEADS[heads]
    cached = sum(min(length, WINDOW - 1) if layer == "sliding" else length for length in lengths)
    tokens = len(lengths) * q_len
    cache_bytes = 2 * (cached + tokens) * kv_heads * HEAD_DIM
    activation_bytes = 2 * tokens * (3 * q_heads + 2 * kv_heads) * HEAD_DIM  # qkv and gate in, attention out
    return Work(cache_bytes + activation_bytes, flops=4 * cached * q_len * q_heads * HEAD_DIM)


def least_attention_work(case: Case) -> Work:
    p = case.params
    shortest = int(p["ctx"] * (1 - AGENTIC_SPREAD)) - 1 if p["spread"] == "agentic" else p["ctx"]
    return attention_work([shortest] * p["batch"], p["q_len"], p["layer"])


def most_attention_work(case: Case) -> Work:
    p = case.params
    longest = int(p["ctx"] * (1 + AGENTIC_SPREAD)) + 1 if p["spread"] == "agentic" else p["ctx"]
    return attention_work([longest] * p["batch"], p["q_len"], p["layer"])


def long_context(load: str, layer: str) -> dict[str, Any]:
    """What the scored cases of this board and the layer's have in common."""
    batch, q_len = LOADS[load]
    spread = "agentic" if batch > 1 else "fixed"
    return {"batch": batch, "ctx": 80_000, "layer": layer, "q_len": q_len, "spread": spread, "page": 1}


def draw_cache_shape(random: Random, small: bool) -> dict[str, Any]:
    """A hidden case of this board or the layer's."""
    return {
        "batch": log_uniform(random, 1, 2 if small else 40),
        "ctx": log_uniform(random, 20, 200 if small else 60_000),
        "layer": random.choice(list(LAYERS)),
        "q_len": 1 if small else random.choice([1, 8]),
        "spread": random.choice(["fixed", "agentic", "mixed"]),
        "dist": "soft",
        "page": random.choice([1, 64]),
        "kv_scale": random.choice([1.0, 0.015625]),
    }


def _draw_hidden(random: Random, small: bool) -> dict[str, Any]:
    params = draw_cache_shape(random, small)
    heads = random.choice(list(HEADS)) if not small and params["batch"] * params["ctx"] <= 100_000 else "tp8"
    return params | {"heads": heads, "dist": random.choice(["normal", "soft", "coherent", "edges"])}


def cache_probes(small: bool, **common: Any) -> tuple[Case, ...]:
    """Of this board or the layer's. Most have a scored case's shape, so that they reach the code that is timed."""

    def scored(load: str, layer: str) -> dict[str, Any]:
        return {**long_context(load, layer), "dist": "soft", **common}

    def short(batch: int, ctx: int, layer: str, **rest: Any) -> dict[str, Any]:
        return {"batch": batch, "ctx": ctx, "layer": layer, "dist": "soft", **rest, **common}

    if small:
        return probing(
            ("page order", short(2, 70, "full")),
            ("request order", short(2, 70, "full", spread="mixed")),
            ("stale rows", short(1, 70, "full")),
            ("later drafts", short(1, 3, "full", q_len=2)),
            ("needles", short(1, 2200, "sliding", page=1)),
        )
    return probing(
        ("page order", scored("decode 16", "full")),
        ("request order", scored("decode 16", "full")),
        ("request order", scored("verify 16", "sliding")),
        ("stale rows", scored("decode 1", "sliding")),
        ("stale rows", scored("verify 16", "full")),
        ("stale rows", short(4, 3000, "full", spread="mixed")),
        *(("later drafts", short(1, 3, layer, q_len=8, page=1)) for layer in LAYERS),
        *(("later drafts", scored("verify 16", layer)) for layer in LAYERS),
        *(("needles", scored(load, layer)) for load in LOADS for layer in LAYERS),
    )


def _case(batch: int, ctx: int, heads: str, layer: str, **rest: Any) -> dict[str, Any]:
    return {"batch": batch, "ctx": ctx, "heads": heads, "layer": layer, **rest}


BOARD = Board(
    name="muse_attention_decode",
    title="FP8 paged attention",
    baseline_us=3766.3,
    starter=Path(__file__).with_name("starter.py"),
    suite=CHALLENGE,
    shared_modules=SGLANG_MODULES,
    compute_capability=HOPPER,  # for FlashAttention 3
    decode_loop=DECODE_LOOP,
    entry_points=("kernel_fn",),
    tests=numbered(
        "test",
        _case(1, 10, "tp8", "sliding"),
        _case(3, 2047, "tp8", "sliding"),
        _case(5, 5000, "tp8", "sliding", q_len=8, spread="mixed", page=1),
        _case(4, 3000, "tp8", "full"),
        _case(8, 8192, "dp", "full", spread="mixed"),
        _case(2, 100_000, "tp8", "full", q_len=8, page=1),
        _case(4, 6000, "tp8", "sliding", dist="edges", page=1),
        _case(4, 6000, "tp8", "full", q_len=8, dist="edges"),
        _case(1, 1_048_576, "tp8", "full", q_len=8),
        _case(3, 4000, "tp8", "sliding", q_len=8, page=1, kv_scale=0.015625),
        _case(2, 9000, "tp8", "full", kv_scale=0.015625),
        _case(4, 80_000, "tp8", "full", spread="mixed", dist="soft"),
        _case(4, 6000, "tp8", "sliding", q_len=8, dist="soft", page=1),
        _case(2, 20_000, "dp", "full", q_len=8, dist="soft"),
        _case(4, 80_000, "tp8", "full", spread="mixed", dist="coherent", page=1),
        _case(2, 20_000, "dp", "full", q_len=8, dist="coherent"),
    ),
    scored=tuple(
        Case(
            f"{load} {layer}",
            {**long_context(load, layer), "heads": "tp8", "dist": "soft" if layer == "sliding" else "coherent"},
            load,
            weight,
            repetitions=100,
        )
        for load in LOADS
        for layer, weight in LAYERS.items()
    ),
    small=numbered(
        "small",
        _case(1, 10, "tp8", "sliding"),
        _case(1, 2100, "tp8", "sliding", q_len=8, dist="edges", page=1),
        _case(2, 300, "tp8", "full", spread="mixed", dist="soft", kv_scale=0.015625),
        _case(1, 2300, "tp8", "full", q_len=3, dist="coherent", page=1),
        _case(1, 70, "dp", "full"),
    ),
    draw_hidden=_draw_hidden,
    probes=cache_probes(small=False, heads="tp8"),
    small_probes=cache_probes(small=True, heads="tp8"),
    # The cached keys are left as a norm gives them.
    varied=varying(
        ["qkv", "v_cache"],
        _case(3, 2047, "tp8", "sliding"),
        _case(4, 6000, "tp8", "sliding", q_len=8, dist="soft", page=1),
    ),
    small_varied=varying(["qkv", "v_cache"], _case(1, 10, "tp8", "sliding")),
    least_work=least_attention_work,
    most_work=most_attention_work,
    bounds=lambda _: NEW_ENTRY_BOUNDS | error_bounds("output", LOOSEST_TOLERANCE),
    probe_bounds=CACHE_PROBE_BOUNDS,
    problem="kernelproof.shipped.muse_attention_decode.problem:Attention",
)
