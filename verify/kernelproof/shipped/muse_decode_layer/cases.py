"""The layer board's cases and floors."""

from pathlib import Path
from typing import Any

from kernelproof.plugin.board import CHALLENGE, HOPPER, Board, Case, Work, error_bounds, numbered, varying
from kernelproof.shipped.challenge.settings import DECODE_LOOP, LOADS, SGLANG_MODULES
from kernelproof.shipped.muse_attention_decode.cases import (
    CACHE_PROBE_BOUNDS,
    LAYERS,
    LOOSEST_TOLERANCE,
    NEW_ENTRY_BOUNDS,
    cache_probes,
    draw_cache_shape,
    least_attention_work,
    long_context,
    most_attention_work,
)
from kernelproof.shipped.muse_bf16_proj import cases as projections
from kernelproof.shipped.muse_moe_w4a16.cases import LOCAL_EXPERTS, TOP_K, WIDTH, least_expert_work, most_expert_work

HIDDEN = 8192

# The expert work that a run's router is chosen to give: distinct local experts on a sliding and a
# full layer, which are the challenge's, and local routes, which are an entrant's estimate of its.
ROUTING_TARGETS = {
    "decode 1": ({"sliding": 2.5, "full": 2.5}, 2.57),
    "decode 16": ({"sliding": 7.62, "full": 7.44}, 30.2),
    "decode 32": ({"sliding": 8.94, "full": 9.06}, 59.4),
    "verify 1": ({"sliding": 7.5, "full": 7.5}, 14.09),
    "verify 16": ({"sliding": 18.38, "full": 18.5}, 204.2),
    "verify 32": ({"sliding": 21.31, "full": 21.38}, 407.1),
}


def layer_work(tokens: int, attention: Work, experts: Work) -> Work:
    """What passes between the layer's steps can stay in L2, so only its own inputs and outputs count."""
    weights = 0
    flops = attention.flops + experts.flops
    for layer, (rows, k) in projections.SHAPES.items():
        weights += projections.output_width(layer, tokens, rows) * k * (4 if layer == "router" else 2)
        flops += projections.work(layer, tokens).flops
    between_steps = 2 * tokens * (projections.SHAPES["qkv_gate"][0] + projections.SHAPES["o"][1] + 2 * WIDTH)
    stream_and_input = 2 * tokens * HIDDEN * (4 + 2)
    return Work(weights + attention.bytes + experts.bytes - between_steps + stream_and_input, flops)


def _least_work(case: Case) -> Work:
    tokens = case.params["batch"] * case.params["q_len"]
    return layer_work(tokens, least_attention_work(case), least_expert_work(tokens))


def _most_work(case: Case) -> Work:
    tokens = case.params["batch"] * case.params["q_len"]
    return layer_work(tokens, most_attention_work(case), most_expert_work(tokens))


def routing_bounds(tokens: int, local_routes: int, local_experts: int) -> dict[str, float]:
    """Given what the reference's routing has."""
    return {
        "a chosen expert's score below the 8th best": 0.05,
        "a missed local expert's lead over the 9th best": 0.04 if tokens > 256 else 0.03,
        "local routes missing": 0.08 * local_routes + 4,
        "local experts missing": 0.15 * local_experts + 2,
    }


def _bounds(params: dict[str, Any]) -> dict[str, float]:
    tokens = params["batch"] * params.get("q_len", 1)
    outputs = error_bounds("residual update", LOOSEST_TOLERANCE) | error_bounds(
        "next attention input", LOOSEST_TOLERANCE
    )
    return routing_bounds(tokens, TOP_K * tokens, LOCAL_EXPERTS) | outputs | NEW_ENTRY_BOUNDS


def _case(batch: int, ctx: int, layer: str, **rest: Any) -> dict[str, Any]:
    return {"batch": batch, "ctx": ctx, "layer": layer, **rest}


BOARD = Board(
    name="muse_decode_layer",
    title="Whole decoder layer",
    baseline_us=22620.3,
    starter=Path(__file__).with_name("starter.py"),
    suite=CHALLENGE,
    shared_modules=SGLANG_MODULES,
    compute_capability=HOPPER,  # for FlashAttention 3
    decode_loop=DECODE_LOOP,
    entry_points=("prepare", "kernel_fn"),
    tests=numbered(
        "test",
        _case(1, 10, "sliding"),
        _case(1, 3000, "full"),
        _case(8, 2047, "sliding"),
        _case(9, 5000, "sliding", spread="mixed", page=1),
        _case(3, 6000, "full", q_len=8, dist="outliers"),
        _case(5, 5000, "sliding", q_len=8, spread="mixed", page=1),
        _case(33, 20_000, "full", spread="mixed", page=1),
        _case(2, 300_000, "sliding", q_len=8),
        _case(1, 1_048_576, "full", q_len=8),
        _case(4, 7000, "sliding", q_len=8, page=1, kv_scale=0.015625),
        _case(1, 80_000, "full", dist="soft", page=1),
        _case(4, 6000, "sliding", q_len=8, dist="soft"),
        _case(16, 20_000, "full", spread="mixed", dist="soft", page=1),
    ),
    scored=tuple(
        Case(
            f"{load} {layer}",
            {**long_context(load, layer), "dist": "soft"},
            load,
            weight,
            repetitions=60 if load == "decode 1" else 20,
        )
        for load in LOADS
        for layer, weight in LAYERS.items()
    ),
    small=numbered(
        "small",
        _case(1, 10, "sliding"),
        _case(2, 100, "full", q_len=8, spread="mixed", dist="soft", page=1, kv_scale=0.015625),
    ),
    draw_hidden=draw_cache_shape,
    probes=cache_probes(small=False),
    small_probes=cache_probes(small=True),
    varied=varying(["attn_input", "stream"], _case(8, 2047, "sliding", dist="soft")),
    small_varied=varying(["attn_input", "stream"], _case(1, 10, "sliding", dist="soft")),
    least_work=_least_work,
    most_work=_most_work,
    bounds=_bounds,
    probe_bounds=CACHE_PROBE_BOUNDS,
    incompressible_share=0.7,  # at batch 1 most of the bytes are the projections'
    problem="kernelproof.shipped.muse_decode_layer.problem:DecoderLayer",
)
