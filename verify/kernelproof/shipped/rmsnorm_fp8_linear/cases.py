"""The cases and their floors."""

from kernelproof.plugin.board import Work
from kernelproof.shipped.pipelines.board import Params, pipeline_board
from kernelproof.shipped.pipelines.linear_shapes import TESTS, WORKLOADS, draw_hidden


def work(params: Params) -> Work:
    """Floors take BF16's rate, so FP8's FLOPs count half."""
    m, k, n = params["m"], params["k"], params["n"]
    return Work(bytes=2 * (m * k + k + k * n + n), flops=m * k * n)


def _without_group(params: Params) -> Params:
    return {name: value for name, value in params.items() if name != "group"}


BOARD = pipeline_board(
    __package__,
    title="RMSNorm and FP8 linear layer",
    workloads=list(map(_without_group, WORKLOADS)),
    tests=list(map(_without_group, TESTS)),
    draw_hidden=lambda random, small: _without_group(draw_hidden(random, small)),
    varied_inputs=["x"],
    # The first test has so few outputs that one tie, rounded to the other E4M3 value, can exceed the tolerance.
    varied_tests=[_without_group(TESTS[2]), _without_group(TESTS[1])],
    work_range=lambda params: (work(params), work(params)),
)
