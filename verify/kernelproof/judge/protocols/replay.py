"""One CUDA-graph replay, timed on a cold L2."""

import ctypes
import gc
import statistics
import weakref
from collections.abc import Callable
from typing import Any

import torch

from kernelproof.judge import driver
from kernelproof.judge.guards.l2 import release_persisting_lines
from kernelproof.judge.guards.memory import cloned
from kernelproof.judge.link.marks import CLEAR, ENDED, PAGE_BYTES, STARTED, Marks
from kernelproof.records.base import Overhead

SPIN_CYCLES = 600_000  # about 300 us, in which the host queues the rest of the repetition
FLUSH_BYTES = 256 << 20
OVERHEAD_REPETITIONS = 40


class Captured:
    def __init__(self, call: Callable[[], Any]) -> None:
        call()  # compiles, and builds whatever is built on first use
        torch.cuda.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        gc.disable()  # collecting an earlier graph would spoil this capture
        try:
            with torch.cuda.graph(self.graph):
                self.output = call()
        finally:
            gc.enable()
        self.graph.replay()  # the first replay uploads the graph
        self.answer: Any = None  # the output as it was when the last timed replay ended


def _unregister(page: int, _kept_until_now: Marks) -> None:
    driver.bindings().cuMemHostUnregister(page)


class ColdTimer:
    """CUDA events time a replay. Just outside them the GPU writes two marks, which another process can watch."""

    def __init__(self, marks: Marks | None = None) -> None:
        self.marks = marks or Marks()
        page = ctypes.addressof(ctypes.c_char.from_buffer(self.marks.page))
        self.flush = torch.ones(FLUSH_BYTES // 4, device="cuda")
        driver.call("cuMemHostRegister", page, PAGE_BYTES, driver.bindings().CU_MEMHOSTREGISTER_DEVICEMAP)
        self.word = driver.call("cuMemHostGetDevicePointer", page, 0)
        weakref.finalize(self, _unregister, page, self.marks).atexit = False
        # Reading leaves nothing useful in L2, and nothing dirty. A graph cannot be changed by replacing an operator.
        self.spin_and_flush = Captured(lambda: (torch.cuda._sleep(SPIN_CYCLES), self.flush.sum()))
        self.cell = torch.zeros(1, device="cuda")
        self.one_node = Captured(lambda: self.cell.add_(1))
        self.two_nodes = Captured(lambda: self.cell.add_(1).add_(1))

    def launch(self, captured: Captured) -> Callable[[], int]:
        """Gives a function that waits for the replay, and gives its time."""
        # The first replay after the GPU has come from another process takes 0.9 us longer on an H200.
        self._launch(self.one_node, CLEAR, CLEAR)()
        return self._launch(captured, STARTED, ENDED)

    def _launch(self, captured: Captured, first_mark: int, second_mark: int) -> Callable[[], int]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        stream = torch.cuda.current_stream().cuda_stream
        release_persisting_lines()
        self.spin_and_flush.graph.replay()
        driver.call("cuStreamWriteValue32", stream, self.word, first_mark, 0)
        start.record()
        captured.graph.replay()
        end.record()
        driver.call("cuStreamWriteValue32", stream, self.word, second_mark, 0)
        # The GPU may turn to another process just after `end`, and write the mark only milliseconds later.
        (marked := torch.cuda.Event()).record()

        def elapsed_ns() -> int:
            marked.synchronize()
            return round(start.elapsed_time(end) * 1e6)

        return elapsed_ns

    def replay_ns(self, captured: Captured) -> int:
        elapsed_ns = self.launch(captured)
        captured.answer = cloned(captured.output)
        return elapsed_ns()

    def overhead(self) -> Overhead:
        """The fixed cost of a replay is what a graph of no nodes would take."""
        pairs = [(self.replay_ns(self.one_node), self.replay_ns(self.two_nodes)) for _ in range(OVERHEAD_REPETITIONS)]
        one, two = map(statistics.median, zip(*pairs, strict=True))
        return Overhead(overhead_ns=max(2 * one - two, 0), node_ns=two - one)
