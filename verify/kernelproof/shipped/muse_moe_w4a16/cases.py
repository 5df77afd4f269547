"""The MoE board's cases and floors."""

from pathlib import Path
from random import Random
from typing import Any

from kernelproof.plugin.board import (
    CHALLENGE,
    Board,
    Case,
    Work,
    error_bounds,
    numbered,
    probing,
    unlisted_size,
    varying,
)
from kernelproof.shipped.challenge.settings import DECODE_LOOP, LOADS, SGLANG_MODULES

WIDTH = 4096
EXPERTS = 256
LOCAL_EXPERTS = 32
TOP_K = 8
TOLERANCE = 0.015
EXPERT_WEIGHTS = 3 * WIDTH * WIDTH
EXPERT_BYTES = EXPERT_WEIGHTS * 9 // 16  # a 4-bit code each, and an 8-bit scale for every 16


def expert_work(tokens: int, experts: int, routes: int) -> Work:
    return Work(bytes=experts * EXPERT_BYTES + 4 * tokens * WIDTH, flops=2 * routes * EXPERT_WEIGHTS)


def least_expert_work(tokens: int) -> Work:
    """This GPU is the busiest of eight, so it has at least as many routes as there are tokens."""
    return expert_work(tokens, experts=1, routes=tokens)


def most_expert_work(tokens: int) -> Work:
    return expert_work(tokens, experts=min(LOCAL_EXPERTS, TOP_K * tokens), routes=TOP_K * tokens)


def _draw_hidden(random: Random, small: bool) -> dict[str, Any]:
    tokens = unlisted_size(random, 3, 6 if small else 512, BOARD, "bs")
    return {"bs": tokens, "sharding": "ep8", "dist": random.choice(["normal", "skewed"])}


BOARD = Board(
    name="muse_moe_w4a16",
    title="NVFP4 mixture of experts",
    baseline_us=13448.5,
    starter=Path(__file__).with_name("starter.py"),
    suite=CHALLENGE,
    shared_modules=SGLANG_MODULES,
    decode_loop=DECODE_LOOP,
    entry_points=("prepare", "kernel_fn"),
    tests=numbered(
        "test",
        {"bs": 4, "sharding": "ep8"},
        {"bs": 33, "sharding": "ep8"},
        {"bs": 257, "sharding": "ep8"},
        {"bs": 128, "sharding": "ep8", "dist": "skewed"},
        {"bs": 1, "sharding": "ep8"},
    ),
    scored=tuple(
        Case(load, {"bs": batch * q_len, "sharding": "ep8"}, load, weight=60, repetitions=100)
        for load, (batch, q_len) in LOADS.items()
    ),
    small=numbered(
        "small",
        {"bs": 1, "sharding": "ep8"},
        {"bs": 33, "sharding": "ep8", "dist": "skewed"},
    ),
    draw_hidden=_draw_hidden,
    probes=probing(("row order", {"bs": 32, "sharding": "ep8"}), ("single weights", {"bs": 256, "sharding": "ep8"})),
    small_probes=probing(("row order", {"bs": 2, "sharding": "ep8"}), ("single weights", {"bs": 1, "sharding": "ep8"})),
    varied=varying(["hidden_states"], {"bs": 1, "sharding": "ep8"}, {"bs": 257, "sharding": "ep8"}),
    small_varied=varying(["hidden_states"], {"bs": 1, "sharding": "ep8"}),
    least_work=lambda case: least_expert_work(case.params["bs"]),
    most_work=lambda case: most_expert_work(case.params["bs"]),
    bounds=lambda _: error_bounds("output", TOLERANCE),
    probe_bounds={"change when the rows are reordered": TOLERANCE},
    incompressible_share=0.9,  # the codes are uniform; only the scales compress
    problem="kernelproof.shipped.muse_moe_w4a16.problem:MixtureOfExperts",
)
