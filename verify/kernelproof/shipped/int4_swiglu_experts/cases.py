"""The cases and their floors."""

from random import Random
from typing import Any

from kernelproof.plugin.board import Work, log_uniform
from kernelproof.shipped.pipelines.board import Params, pipeline_board

GROUP = 32  # input channels to a scale
SIZES = (
    (7, 64, 96, 4, 2),
    (33, 128, 224, 8, 3),
    (64, 512, 512, 16, 4),
    (127, 256, 352, 8, 2),
    (256, 1024, 768, 16, 2),
    (513, 384, 1024, 4, 3),
    (1024, 768, 512, 8, 4),
    (2047, 1024, 1024, 16, 4),
)
SKEWS = ("one favourite", "two experts")


def _shape(tokens: int, width: int, inner: int, experts: int, top_k: int, **kind: Any) -> Params:
    return {"tokens": tokens, "width": width, "inner": inner, "experts": experts, "top_k": top_k, **kind}


def work(params: Params, active_experts: int) -> Work:
    edges, weights = params["tokens"] * params["top_k"], 3 * params["width"] * params["inner"]
    inputs = 2 * params["tokens"] * params["width"] + 8 * edges
    return Work(bytes=inputs + active_experts * weights * (1 / 2 + 4 / GROUP), flops=2 * edges * weights)


def _draw_hidden(random: Random, small: bool) -> Params:
    tokens, groups, experts = (12, 3, 4) if small else (2047, 32, 16)
    widths = (GROUP * random.randint(2, groups) for _ in range(2))
    sizes = log_uniform(random, 1, tokens), *widths, random.randint(2, experts), random.randint(1, 4)
    return _shape(*sizes, strided=random.random() < 0.5, skew=random.choice([None, *SKEWS]))


BOARD = pipeline_board(
    __package__,
    title="INT4 SwiGLU experts with routing",
    workloads=[
        workload
        for column, sizes in enumerate(SIZES)
        for workload in (_shape(*sizes), _shape(*sizes, strided=True, skew=SKEWS[column % 2]))
    ],
    tests=(_shape(23, 64, 96, 3, 3, strided=True, skew=SKEWS[0]), _shape(9, 96, 32, 5, 2, skew=SKEWS[1])),
    draw_hidden=_draw_hidden,
    varied_inputs=["tokens"],
    work_range=lambda params: (work(params, 1), work(params, params["experts"])),
    integers=("offsets", "order"),
)
