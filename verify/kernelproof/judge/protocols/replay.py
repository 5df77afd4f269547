"""One CUDA-graph replay, timed on a cold L2."""

import statistics
from collections.abc import Callable
from typing import Any

import torch

from kernelproof.judge.guards.l2 import release_persisting_lines
from kernelproof.judge.guards.memory import cloned
from kernelproof.records.base import Overhead

SPIN_CYCLES = 600_000  # about 300 us, in which the host queues the rest of the repetition
FLUSH_BYTES = 256 << 20
OVERHEAD_REPETITIONS = 40


class Captured:
    def __init__(self, call: Callable[[], Any]) -> None:
        call()  # compiles, and builds whatever is built on first use
        torch.cuda.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.output = call()
        self.graph.replay()  # the first replay uploads the graph
        self.answer: Any = None  # the output as it was when the last timed replay ended


class ColdTimer:
    def __init__(self) -> None:
        self.flush = torch.ones(FLUSH_BYTES // 4, device="cuda")
        self.cell = torch.zeros(1, device="cuda")
        self.one_node = Captured(lambda: self.cell.add_(1))
        self.two_nodes = Captured(lambda: self.cell.add_(1).add_(1))

    def replay_ns(self, captured: Captured) -> int:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        release_persisting_lines()
        torch.cuda._sleep(SPIN_CYCLES)
        self.flush.sum()  # reading leaves nothing useful in L2, and nothing dirty
        start.record()
        captured.graph.replay()
        end.record()
        captured.answer = cloned(captured.output)
        end.synchronize()
        return round(start.elapsed_time(end) * 1e6)

    def overhead(self) -> Overhead:
        """The fixed cost of a replay is what a graph of no nodes would take."""
        pairs = [(self.replay_ns(self.one_node), self.replay_ns(self.two_nodes)) for _ in range(OVERHEAD_REPETITIONS)]
        one, two = map(statistics.median, zip(*pairs, strict=True))
        return Overhead(overhead_ns=max(2 * one - two, 0), node_ns=two - one)
