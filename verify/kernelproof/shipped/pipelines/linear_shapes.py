"""The workloads that the two linear boards share."""

from random import Random

from kernelproof.plugin.board import log_uniform
from kernelproof.shipped.pipelines.board import Params


def shape(m: int, k: int, n: int, group: int, **kind: bool) -> Params:
    """The kinds are `strided`, `varied` and `delicate`."""
    return {"m": m, "k": k, "n": n, "group": group, **kind}


WORKLOADS = (
    shape(1, 1024, 257, 64),
    shape(1, 4096, 2048, 128),
    shape(3, 7169, 513, 128, strided=True),
    shape(8, 4096, 1024, 64),
    shape(16, 2048, 2049, 128),
    shape(17, 1025, 511, 64, strided=True),
    shape(32, 7168, 2048, 128),
    shape(64, 3071, 1023, 64, varied=True),
    shape(127, 4097, 769, 128, strided=True),
    shape(128, 4096, 2048, 128),
    shape(128, 4096, 2048, 128, delicate=True),
    shape(255, 1536, 1537, 64),
    shape(512, 2048, 1024, 128, varied=True),
    shape(1023, 5119, 257, 64, strided=True),
    shape(1024, 4096, 2048, 128),
    shape(2047, 7169, 2049, 128),
)
TESTS = (
    shape(3, 161, 45, 64, strided=True, varied=True),
    shape(20, 256, 33, 64, delicate=True),
    shape(131, 165, 40, 128, strided=True),
)


def draw_hidden(random: Random, small: bool) -> Params:
    most_m, most_k, most_n = (40, 300, 70) if small else (2047, 7169, 2049)
    sizes = log_uniform(random, 1, most_m), random.randint(65, most_k), random.randint(32, most_n)
    return shape(*sizes, random.choice([32, 64, 128]), strided=random.random() < 0.5, varied=random.random() < 0.5)
