"""The MoE board's cases and floors."""

from kernelproof.problems.board import LOADS, Board, Case, Work, numbered

WIDTH = 4096
EXPERTS = 256
LOCAL_EXPERTS = 32
TOP_K = 8
EXPERT_WEIGHTS = 3 * WIDTH * WIDTH
EXPERT_BYTES = EXPERT_WEIGHTS * 9 // 16  # a 4-bit code each, and an 8-bit scale for every 16


def expert_work(tokens: int, experts: int, routes: int) -> Work:
    return Work(bytes=experts * EXPERT_BYTES + 4 * tokens * WIDTH, flops=2 * routes * EXPERT_WEIGHTS)


def least_expert_work(tokens: int) -> Work:
    """This GPU is the busiest of eight, so it has at least as many routes as there are tokens."""
    return expert_work(tokens, experts=1, routes=tokens)


BOARD = Board(
    name="muse_moe_w4a16",
    title="NVFP4 mixture of experts",
    baseline_us=13448.5,
    time_limit_s=900,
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
    least_work=lambda case: least_expert_work(case.params["bs"]),
    incompressible_share=0.9,  # the codes are uniform; only the scales compress
    problem="kernelproof.problems.muse_moe_w4a16.problem:MixtureOfExperts",
)
