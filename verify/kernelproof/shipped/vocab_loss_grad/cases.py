"""The cases and their floors."""

from random import Random
from typing import Any

from kernelproof.plugin.board import Work, log_uniform
from kernelproof.shipped.pipelines.board import Params, pipeline_board


def _shape(
    rows: int, width: int, vocabulary: int, smoothing: float, scale: float, z: float, ignored: float, **kind: Any
) -> Params:
    terms = {"smoothing": smoothing, "logit_scale": scale, "z_scale": z}
    return {"rows": rows, "width": width, "vocabulary": vocabulary, **terms, "ignored": ignored, **kind}


def work(params: Params, rows: int) -> Work:
    """Of that many rows that are not ignored."""
    width, vocabulary = params["width"], params["vocabulary"]
    return Work(bytes=2 * (rows * width + vocabulary * (width + 1)), flops=4 * rows * width * vocabulary)


def _draw_hidden(random: Random, small: bool) -> Params:
    rows, width, vocabulary = (20, 80, 400) if small else (257, 512, 32768)
    sizes = log_uniform(random, 1, rows), random.randint(32, width), log_uniform(random, 200, vocabulary)
    terms = (round(random.uniform(*limits), 3) for limits in ((0, 0.2), (0.5, 1), (0, 0.01), (0, 0.5)))
    return _shape(*sizes, *terms, strided=random.random() < 0.5)


BOARD = pipeline_board(
    __package__,
    title="Vocabulary loss and its gradient",
    workloads=(
        _shape(1, 64, 4096, 0, 1, 0, 0),
        _shape(1, 512, 32768, 0.1, 1, 0, 0),
        _shape(7, 96, 4097, 0.05, 0.75, 0.001, 0.1),
        _shape(16, 256, 16384, 0.1, 1, 0.0001, 0),
        _shape(17, 129, 10007, 0.2, 0.5, 0.01, 0.25),
        _shape(32, 512, 32000, 0, 1, 0.001, 0.1),
        _shape(33, 192, 8192, 0.1, 0.75, 0, 0.5),
        _shape(64, 384, 12289, 0.1, 1, 0.01, 0.25),
        _shape(65, 127, 8191, 0.2, 0.5, 0, 0.1),
        _shape(128, 256, 32768, 0.1, 1, 0.0001, 0.1),
        _shape(129, 320, 20001, 0, 0.75, 0.01, 0.5),
        _shape(256, 512, 16384, 0.1, 1, 0.001, 0.1),
        _shape(257, 512, 32767, 0.05, 0.5, 0.001, 0.1),
        _shape(128, 256, 32768, 0.1, 1, 0.0001, 0.1, strided=True),
        _shape(256, 512, 16384, 0.1, 1, 0.001, 0.9),
        _shape(64, 384, 12289, 0.1, 1, 0.01, 0.25, ignore_index=0),
    ),
    tests=(
        # In a large vocabulary the softmax, the z term and the uniform part of the smoothing hardly move the gradient.
        _shape(19, 40, 37, 0.5, 2, 0.1, 0.5, strided=True),
        _shape(35, 70, 600, 0.1, 0.75, 0.01, 0.25, ignore_index=0),
    ),
    draw_hidden=_draw_hidden,
    varied_inputs=["hidden"],
    work_range=lambda params: (work(params, 1), work(params, params["rows"])),
    floats=("loss", "gradient"),
)
