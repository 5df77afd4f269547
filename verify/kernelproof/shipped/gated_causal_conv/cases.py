"""The cases and their floors."""

from random import Random
from typing import Any

from kernelproof.plugin.board import Work, log_uniform
from kernelproof.shipped.pipelines.board import Params, pipeline_board


def _shape(batch: int, steps: int, width: int, outputs: int, taps: int, **kind: Any) -> Params:
    return {"batch": batch, "steps": steps, "width": width, "outputs": outputs, "taps": taps, **kind}


def work(params: Params, tokens: int) -> Work:
    """Of that many tokens within their requests' lengths."""
    width, outputs = params["width"], params["outputs"]
    elements = tokens * (2 * width + outputs) + width * (outputs + params["taps"] + 1)
    return Work(bytes=2 * elements, flops=2 * tokens * width * outputs)


def _work_range(params: Params) -> tuple[Work, Work]:
    return work(params, params["steps"] + params["batch"] - 1), work(params, params["steps"] * params["batch"])


def _draw_hidden(random: Random, small: bool) -> Params:
    steps, widest = (40, 80) if small else (1023, 512)
    sizes = random.randint(1, 7), log_uniform(random, 2, steps), random.randint(32, widest), random.randint(32, widest)
    return _shape(*sizes, random.randint(2, 5), strided=random.random() < 0.5)


BOARD = pipeline_board(
    __package__,
    title="Gated causal convolution",
    workloads=(
        _shape(1, 7, 32, 64, 3),
        _shape(1, 128, 256, 256, 4),
        _shape(1, 1023, 512, 512, 4),
        _shape(2, 33, 96, 80, 3),
        _shape(2, 512, 256, 512, 4),
        _shape(3, 127, 129, 191, 3),
        _shape(4, 64, 64, 64, 4),
        _shape(4, 256, 512, 256, 4),
        _shape(5, 511, 384, 320, 3),
        _shape(6, 17, 257, 129, 4),
        _shape(7, 255, 128, 128, 3),
        _shape(7, 1023, 512, 512, 4),
        _shape(2, 512, 256, 512, 4, strided=True),
        _shape(5, 511, 384, 320, 3, spare_steps=5),
        _shape(4, 256, 512, 256, 4, closed_gates=0.25),
        _shape(3, 127, 129, 191, 3, bias_factor=30),
    ),
    tests=(_shape(5, 21, 70, 45, 4, strided=True), _shape(3, 70, 33, 40, 3, spare_steps=5, bias_factor=30)),
    draw_hidden=_draw_hidden,
    varied_inputs=["x", "gate", "residual"],
    work_range=_work_range,
)
