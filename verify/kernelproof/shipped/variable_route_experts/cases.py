"""The cases and their floors."""

from random import Random
from typing import Any

from kernelproof.plugin.board import Work, log_uniform
from kernelproof.shipped.pipelines.board import Params, pipeline_board

TABLES = ("counts", "offsets", "sorted_tokens", "order", "inverse", "token_offsets")
SIZES = (
    (7, 19, 64, 96, 4),
    (33, 97, 96, 129, 8),
    (64, 256, 256, 512, 16),
    (127, 301, 129, 255, 8),
    (256, 1024, 512, 512, 16),
    (513, 1543, 384, 769, 4),
    (1024, 4096, 256, 1024, 8),
    (2047, 8191, 512, 1024, 16),
)


def _shape(tokens: int, edges: int, width: int, outputs: int, experts: int, **kind: Any) -> Params:
    return {"tokens": tokens, "edges": edges, "width": width, "outputs": outputs, "experts": experts, **kind}


def work(params: Params, tokens: int, experts: int, pairs: int) -> Work:
    """Of the tokens and the experts that have an edge, and the distinct pairs of them."""
    width, outputs = params["width"], params["outputs"]
    inputs = 12 * params["edges"] + 2 * tokens * width + experts * outputs * (2 * width + 4)
    return Work(bytes=inputs, flops=2 * pairs * width * outputs)


def _work_range(params: Params) -> tuple[Work, Work]:
    return work(params, 1, 1, 1), work(params, params["tokens"], params["experts"], params["edges"])


def _draw_hidden(random: Random, small: bool) -> Params:
    most_tokens, widest, experts = (12, 70, 4) if small else (2047, 512, 16)
    tokens, widths = log_uniform(random, 4, most_tokens), (random.randint(32, widest) for _ in range(2))
    sizes = tokens, random.randint(tokens, 4 * tokens), *widths, random.randint(3, experts)
    return _shape(*sizes, strided=random.random() < 0.5, skewed=random.random() < 0.5)


BOARD = pipeline_board(
    __package__,
    title="Experts with a variable number of routes",
    workloads=[_shape(*sizes, **kind) for sizes in SIZES for kind in ({}, {"strided": True, "skewed": True})],
    tests=(_shape(19, 70, 45, 70, 4, strided=True, skewed=True), _shape(5, 23, 70, 33, 3)),
    draw_hidden=_draw_hidden,
    varied_inputs=["tokens"],
    work_range=_work_range,
    integers=TABLES,
)
