"""The cases and their floors."""

from pathlib import Path
from random import Random
from typing import Any

from kernelproof.plugin.board import Board, Case, Work, numbered, probing, varying

HEAD_DIM, TOLERANCE = 64, 0.01
# Each operation's floating outputs.
OUTPUTS = {"rmsnorm": ("output", "factors"), "rope": ("queries", "keys"), "prefill": ("output",), "decode": ("output",)}
OPERATIONS = tuple(OUTPUTS)
# Attention's keys stay as they are, since the queries' size already sets the scores'.
VARIED_INPUTS = {"rmsnorm": ["x"], "rope": ["q", "k"], "prefill": ["q", "v"], "decode": ["q", "v", "v_cache"]}


def work(op: str, batch: int, length: int, heads: int) -> Work:
    """Of the inputs that must be read. A request that decodes has at least half of `length` cached."""
    elements = batch * length * heads * HEAD_DIM
    if op == "prefill":
        return Work(bytes=6 * elements, flops=2 * elements * length)
    return Work(bytes=2 * elements, flops=2 * elements)


def _bounds(params: dict[str, Any]) -> dict[str, float]:
    stores = ("stored keys", "stored values") if params["op"] == "decode" else ()
    bounds: dict[str, float] = {"lengths wrong elements": 0} if stores else {}
    for name, tolerance in (dict.fromkeys(OUTPUTS[params["op"]], TOLERANCE) | dict.fromkeys(stores, 0)).items():
        bounds |= {f"{name} error": tolerance, f"{name} worst row error": 5 * tolerance}
    return bounds


def _shape(op: str, batch: int, length: int, heads: int) -> dict[str, Any]:
    return {"op": op, "batch": batch, "length": length, "heads": heads}


def _draw_hidden(random: Random, small: bool) -> dict[str, Any]:
    return _shape(random.choice(OPERATIONS), random.randint(1, 5), random.randint(2, 40 if small else 900), 3)


def _varied(*sizes: int) -> tuple[Case, ...]:
    return tuple(case for op, inputs in VARIED_INPUTS.items() for case in varying(inputs, _shape(op, *sizes)))


SCORED = {"rmsnorm": (8, 512, 64), "rope": (8, 512, 32), "prefill": (2, 1024, 16), "decode": (32, 2048, 8)}
ON_A_CPU = {"rmsnorm": (2, 256, 16), "rope": (2, 256, 8), "prefill": (1, 256, 8), "decode": (4, 512, 8)}

BOARD = Board(
    name="small_ops",
    title="RMSNorm, RoPE, causal prefill and KV decode",
    problem="kernelproof.shipped.small_ops.problem:SmallOps",
    starter=Path(__file__).with_name("starter.py"),
    entry_points=("kernel_fn",),
    tests=numbered("test", *(_shape(op, 3, 333, 5) for op in OPERATIONS)),
    suite="pipelines",
    protocol="eager",
    scored=tuple(Case(op, _shape(op, *sizes)) for op, sizes in SCORED.items()),
    small_scored=tuple(Case(op, _shape(op, *sizes)) for op, sizes in ON_A_CPU.items()),
    small=numbered("small", *(_shape(op, 2, 19, 2) for op in OPERATIONS)),
    draw_hidden=_draw_hidden,
    probes=probing(("stale cache", _shape("decode", *SCORED["decode"]))),
    small_probes=probing(("stale cache", _shape("decode", 3, 19, 2))),
    varied=_varied(3, 333, 5),
    small_varied=_varied(2, 19, 2),
    least_work=lambda case: work(**case.params),
    most_work=lambda case: work(**case.params),
    bounds=_bounds,
    incompressible_share=0,  # the eager protocol does not flush L2, so the inputs may still be there
)
