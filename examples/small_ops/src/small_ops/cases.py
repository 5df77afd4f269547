"""The cases and their floors."""

from pathlib import Path
from random import Random
from typing import Any

from kernelproof.plugin.board import Board, Case, Work, numbered, probing

HEAD_DIM = 64
OPERATIONS = ("rmsnorm", "rope", "prefill", "decode")


def work(op: str, batch: int, length: int, heads: int) -> Work:
    """Of the inputs that must be read. A request that decodes has at least half of `length` cached."""
    elements = batch * length * heads * HEAD_DIM
    if op == "prefill":
        return Work(bytes=6 * elements, flops=2 * elements * length)
    return Work(bytes=2 * elements, flops=2 * elements)


def _shape(op: str, batch: int, length: int, heads: int) -> dict[str, Any]:
    return {"op": op, "batch": batch, "length": length, "heads": heads}


def _draw_hidden(random: Random, small: bool) -> dict[str, Any]:
    return _shape(random.choice(OPERATIONS), random.randint(1, 5), random.randint(2, 40 if small else 900), 3)


SCORED = {"rmsnorm": (8, 512, 64), "rope": (8, 512, 32), "prefill": (2, 1024, 16), "decode": (32, 2048, 8)}

BOARD = Board(
    name="small_ops",
    title="RMSNorm, RoPE, causal prefill and KV decode",
    problem="small_ops.problem:SmallOps",
    starter=Path(__file__).with_name("starter.py"),
    entry_points=("kernel_fn",),
    tests=numbered("test", *(_shape(op, 3, 333, 5) for op in OPERATIONS)),
    scored=tuple(Case(op, _shape(op, *sizes), load=op, weight=1, repetitions=40) for op, sizes in SCORED.items()),
    small=numbered("small", *(_shape(op, 2, 19, 2) for op in OPERATIONS)),
    draw_hidden=_draw_hidden,
    probes=probing(("stale cache", _shape("decode", *SCORED["decode"]))),
    small_probes=probing(("stale cache", _shape("decode", 3, 19, 2))),
    least_work=lambda case: work(**case.params),
)
