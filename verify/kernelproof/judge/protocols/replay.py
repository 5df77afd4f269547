"""One CUDA-graph replay, timed on a cold L2."""

import gc
import statistics
from collections.abc import Callable
from typing import Any

import torch

from kernelproof.judge.guards.l2 import release_persisting_lines
from kernelproof.records.base import Overhead

SPIN_CYCLES = 600_000  # about 300 us, in which the host queues the rest of the repetition
FLUSH_BYTES = 256 << 20
OVERHEAD_REPETITIONS = 40


class Captured:
    def __init__(self, call: Callable[[], Any]) -> None:
        call()  # compiles, and builds whatever is built on first use
        torch.cuda.synchronize()
        self.graph = torch.cuda.CUDAGraph(keep_graph=True)  # so that its nodes can be read
        gc.disable()  # collecting an earlier graph would spoil this capture
        try:
            with torch.cuda.graph(self.graph):
                self.output = call()
        finally:
            gc.enable()
        self.replay = self.graph.replay
        self.replay()  # the first replay uploads the graph


class ColdTimer:
    """Times a graph's replay with CUDA events."""

    def __init__(self) -> None:
        self.flush = torch.ones(FLUSH_BYTES // 4, device="cuda")
        # Reading leaves nothing useful in L2, and nothing dirty.
        self.spin_and_flush = Captured(lambda: (torch.cuda._sleep(SPIN_CYCLES), self.flush.sum()))
        self.cell = torch.zeros(1, device="cuda")
        self.one_node = Captured(lambda: self.cell.add_(1))
        self.two_nodes = Captured(lambda: self.cell.add_(1).add_(1))

    def replay_ns(self, replay: Callable[[], None]) -> int:
        # The first replay after the GPU has come from another process takes 0.9 us longer on an H200.
        self._cold_ns(self.one_node.replay)
        return self._cold_ns(replay)

    def _cold_ns(self, replay: Callable[[], None]) -> int:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        release_persisting_lines()
        self.spin_and_flush.replay()
        start.record()
        replay()
        end.record()
        end.synchronize()
        return round(start.elapsed_time(end) * 1e6)

    def overhead(self) -> Overhead:
        """The fixed cost of a replay is what a graph of no nodes would take."""
        graphs = self.one_node, self.two_nodes
        pairs = [[self.replay_ns(graph.replay) for graph in graphs] for _ in range(OVERHEAD_REPETITIONS)]
        one, two = map(statistics.median, zip(*pairs, strict=True))
        return Overhead(overhead_ns=max(2 * one - two, 0), node_ns=two - one)
