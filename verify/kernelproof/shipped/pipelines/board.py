"""A pipeline's board: 16 fixed workloads under the eager protocol, with no weights to prepare."""

from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random
from typing import Any

from kernelproof.plugin.board import Board, Case, Work, numbered, varying

Params = dict[str, Any]
TOLERANCE = 0.01
ROW_TOLERANCE = 5 * TOLERANCE  # as `compare` has it


def _bounds(floats: Sequence[str], integers: Sequence[str], params: Params) -> dict[str, float]:
    """A workload, which is the case that has a load, is checked as a whole only."""
    rows = {} if "load" in params else {f"{name} worst row error": ROW_TOLERANCE for name in floats}
    return {f"{name} error": TOLERANCE for name in floats} | rows | {f"{name} wrong elements": 0 for name in integers}


def pipeline_board(
    package: str,
    *,
    title: str,
    workloads: Sequence[Params],
    tests: Sequence[Params],
    draw_hidden: Callable[[Random, bool], Params],
    work_range: Callable[[Params], tuple[Work, Work]],
    varied_inputs: Sequence[str],
    varied_tests: Sequence[Params] = (),
    floats: Sequence[str] = ("output",),
    integers: Sequence[str] = (),
) -> Board:
    """`tests` are small enough for Triton's interpreter. `floats` and `integers` name the outputs.

    Inputs are varied in `varied_tests`, or else in `tests`, and on a CPU only in the first of them.
    """
    name, varied_tests = package.rpartition(".")[2], varied_tests or tests
    return Board(
        name=name,
        title=title,
        suite="pipelines",
        problem=f"{package}.problem:PROBLEM",
        starter=Path(__file__).parents[1] / name / "starter.py",
        entry_points=("kernel_fn",),
        protocol="eager",
        tests=numbered("test", *tests),
        small=numbered("small", *tests),
        scored=tuple(Case(f"workload {number}", params) for number, params in enumerate(workloads, 1)),
        draw_hidden=draw_hidden,
        varied=varying(varied_inputs, *varied_tests),
        small_varied=varying(varied_inputs, varied_tests[0]),
        least_work=lambda case: work_range(case.params)[0],
        most_work=lambda case: work_range(case.params)[1],
        bounds=lambda params: _bounds(floats, integers, params),
        incompressible_share=0,  # the eager protocol does not flush L2, so the inputs may still be there
    )
