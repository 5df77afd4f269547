"""The projection board's cases and floors."""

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

SHAPES = {  # [N, K], in the order in which the weights are drawn
    "qkv_gate": (2304, 8192),
    "o": (8192, 1024),
    "pooler": (4096, 8192),
    "unpooler": (8192, 4096),
    "router": (256, 8192),
}
SMALL_BATCH = 8  # up to here each of the model's GPUs computes only its own slice of the unpooler
GPUS = 8
TOLERANCE, ROUTER_TOLERANCE, PROBE_TOLERANCE = 1e-2, 1e-4, 1e-3


def output_width(layer: str, m: int, rows: int) -> int:
    return rows // GPUS if layer == "unpooler" and m <= SMALL_BATCH else rows


def work(layer: str, m: int) -> Work:
    rows, k = SHAPES[layer]
    n, element_bytes = output_width(layer, m, rows), 4 if layer == "router" else 2
    return Work(bytes=(n * k + m * n) * element_bytes + 2 * m * k, flops=2 * m * n * k)


def _case_work(case: Case) -> Work:
    return work(case.params["layer"], case.params["m"])


def _bounds(params: dict[str, Any]) -> dict[str, float]:
    tolerance = ROUTER_TOLERANCE if params["layer"] == "router" else TOLERANCE
    return error_bounds("output", tolerance) | {"probe row error": PROBE_TOLERANCE}


def _draw_hidden(random: Random, small: bool) -> dict[str, Any]:
    m, layer = unlisted_size(random, 3, 40 if small else 1000, BOARD, "m"), random.choice(list(SHAPES))
    return {"m": m, "layer": layer, "dist": random.choice(["normal", "outliers"])}


BOARD = Board(
    name="muse_bf16_proj",
    title="BF16 projections",
    baseline_us=4830.8,
    starter=Path(__file__).with_name("starter.py"),
    suite=CHALLENGE,
    shared_modules=SGLANG_MODULES,
    decode_loop=DECODE_LOOP,
    time_limit_s=600,
    entry_points=("prepare", "kernel_fn"),
    tests=numbered(
        "test",
        {"m": 1, "layer": "qkv_gate"},
        {"m": 7, "layer": "pooler"},
        {"m": 33, "layer": "o"},
        {"m": 130, "layer": "unpooler"},
        {"m": 5, "layer": "unpooler"},
        {"m": 8, "layer": "router"},
        {"m": 9, "layer": "router", "dist": "outliers"},
        {"m": 512, "layer": "qkv_gate", "dist": "outliers"},
        {"m": 1000, "layer": "unpooler", "dist": "outliers"},
    ),
    scored=tuple(
        Case(f"{load} {layer}", {"m": batch * q_len, "layer": layer}, load, weight=62, repetitions=60)
        for load, (batch, q_len) in LOADS.items()
        for layer in SHAPES
    ),
    small=numbered(
        "small",
        {"m": 1, "layer": "qkv_gate"},
        {"m": 33, "layer": "o"},
        {"m": 16, "layer": "pooler"},
        {"m": 5, "layer": "unpooler"},
        {"m": 130, "layer": "unpooler", "dist": "outliers"},
        {"m": 9, "layer": "router", "dist": "outliers"},
    ),
    draw_hidden=_draw_hidden,
    probes=probing(("row order", {"m": 32, "layer": "pooler"}), ("row order", {"m": 128, "layer": "router"})),
    small_probes=probing(("row order", {"m": 9, "layer": "router"})),
    varied=varying(["x"], {"m": 1, "layer": "qkv_gate"}, {"m": 130, "layer": "unpooler"}, {"m": 9, "layer": "router"}),
    small_varied=varying(["x"], {"m": 9, "layer": "router"}),
    least_work=_case_work,
    most_work=_case_work,
    bounds=_bounds,
    probe_bounds={"change when the rows are reordered": TOLERANCE},
    # BF16 weights hold 10.46 bits of 16; the router may be kept as a BF16 pair, which holds about 18 of 32.
    incompressible_share=0.55,
    problem="kernelproof.shipped.muse_bf16_proj.problem:Projections",
)
