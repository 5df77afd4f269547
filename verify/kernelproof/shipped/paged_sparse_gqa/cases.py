"""The cases and their floors."""

from random import Random
from typing import Any

from kernelproof.plugin.board import Work, log_uniform
from kernelproof.shipped.pipelines.board import Params, pipeline_board


def _shape(queries: int, entries: int, dim: int, q_heads: int, kv_heads: int, block: int, **kind: Any) -> Params:
    heads = {"dim": dim, "q_heads": q_heads, "kv_heads": kv_heads}
    return {"queries": queries, "entries": entries, **heads, "block": block, **kind}


def work(params: Params, entries: int, rows: int) -> Work:
    """Of that many entries that take part, in that many distinct rows of the cache."""
    indices = 4 * params["entries"]  # of the first query, which is always valid
    return Work(
        bytes=indices + 2 * rows * params["kv_heads"] * params["dim"],
        flops=4 * entries * params["q_heads"] * params["dim"],
    )


def _work_range(params: Params) -> tuple[Work, Work]:
    most = params["queries"] * params["entries"]
    return work(params, 0, 0), work(params, most, most)


def _draw_hidden(random: Random, small: bool) -> Params:
    kv_heads, sizes = random.randint(1, 4), (log_uniform(random, 1, 4 if small else 65), random.randint(20, 300))
    heads = random.choice([64, 128]), kv_heads * random.randint(1, 12 // kv_heads), kv_heads
    return _shape(*sizes, *heads, random.choice([16, 32, 64]), strided=random.random() < 0.5, longest=512)


BOARD = pipeline_board(
    __package__,
    title="Paged sparse attention with an FP8 cache",
    workloads=(
        _shape(1, 31, 64, 2, 1, 16),
        _shape(1, 256, 128, 8, 1, 64),
        _shape(3, 63, 64, 6, 2, 16),
        _shape(4, 128, 128, 8, 2, 32),
        _shape(7, 97, 128, 12, 4, 16),
        _shape(8, 256, 64, 8, 4, 64),
        _shape(16, 64, 128, 4, 4, 32),
        _shape(17, 129, 64, 12, 2, 32),
        _shape(32, 128, 128, 8, 2, 64),
        _shape(33, 255, 64, 9, 3, 16),
        _shape(64, 256, 128, 12, 4, 64),
        _shape(65, 193, 128, 12, 1, 32),
        _shape(4, 128, 128, 8, 2, 32, indices="one page"),
        _shape(32, 128, 128, 8, 2, 64, indices="last"),
        _shape(17, 129, 64, 12, 2, 32, indices="repeated"),
        _shape(64, 256, 128, 12, 4, 64, indices="scarce"),
    ),
    tests=(
        _shape(3, 40, 64, 6, 2, 16, indices="repeated", strided=True, longest=256),
        _shape(10, 150, 128, 3, 1, 32, indices="scarce", longest=256),
    ),
    draw_hidden=_draw_hidden,
    varied_inputs=["q"],
    work_range=_work_range,
    integers=("counts",),
)
