"""The cases and their floors."""

from kernelproof.plugin.board import Work
from kernelproof.shipped.pipelines.board import Params, pipeline_board
from kernelproof.shipped.pipelines.linear_shapes import TESTS, WORKLOADS, draw_hidden


def work(params: Params) -> Work:
    m, k, n = params["m"], params["k"], params["n"]
    return Work(bytes=2 * m * k + n * (-(-k // 2) + 4 * -(-k // params["group"]) + 2), flops=2 * m * k * n)


BOARD = pipeline_board(
    __package__,
    title="INT4 linear layer with SiLU",
    workloads=WORKLOADS,
    tests=TESTS,
    draw_hidden=draw_hidden,
    varied_inputs=["x"],
    work_range=lambda params: (work(params), work(params)),
)
