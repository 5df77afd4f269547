"""Times one side of a case eagerly and in a graph, on a cold L2, and checks what each mode gave."""

import math
import time
from collections.abc import Sequence
from typing import Any

import torch

from kernelproof.judge.audits.survey.operators.comparison import Call, Comparison
from kernelproof.judge.guards.memory import tensors_in
from kernelproof.judge.protocols.replay import Captured, ColdTimer
from kernelproof.judge.worker.machine import synchronize
from kernelproof.records.base import Check
from kernelproof.records.survey import Measurement, Mode
from kernelproof.rules.survey import median_ns

FEWEST_SAMPLES, MOST_SAMPLES = 5, 15
SAMPLING_NS = 30e6  # in which a side takes as many samples as fit, within those limits


class WrongAnswer(Exception):
    pass


class FailedCapture(Exception):
    """It leaves torch's streams and its allocator in the middle of the capture."""


def _closest(checks: Sequence[Check], mode: Mode) -> Check:
    if wrong := next((check for check in checks if not check.holds), None):
        raise WrongAnswer(f"{wrong} ({mode})")
    return max(checks, key=lambda check: (check.error or 0) / (check.bound or math.inf))


class Stopwatch:
    """On a CPU there is only the eager mode."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.timer = device, ColdTimer() if device.type == "cuda" else None
        self.overhead_ns = self.timer.overhead().overhead_ns if self.timer else 0

    def _eager_sample(self, call: Call) -> tuple[int, int, Any]:
        """The time until the call returned, the time until the GPU had finished too, and the output."""
        if self.timer:
            self.timer.spin_and_flush.replay()
        synchronize(self.device)
        start = time.perf_counter_ns()
        output = call()
        returned = time.perf_counter_ns()
        synchronize(self.device)
        return returned - start, time.perf_counter_ns() - start, output

    def _eagerly(self, call: Call, comparison: Comparison) -> Measurement:
        comparison.reset()
        check = _closest(comparison.check(call()), "eager")
        count = min(MOST_SAMPLES, max(FEWEST_SAMPLES, int(SAMPLING_NS / self._eager_sample(call)[1])))
        host, whole = map(list, zip(*(self._eager_sample(call)[:2] for _ in range(count)), strict=True))
        return Measurement(
            median_ns=median_ns(whole),
            runs_ns=whole,
            overhead_ns=0,
            host_ns=median_ns(host),
            host_runs_ns=host,
            check=check,
        )

    def _in_a_graph(self, timer: ColdTimer, call: Call, comparison: Comparison, count: int) -> Measurement:
        try:
            captured = Captured(call)
        except Exception as error:
            raise FailedCapture(str(error)) from error
        comparison.reset()
        for output in tensors_in(captured.output):
            output.fill_(torch.nan if output.is_floating_point() else -1)
        samples = [timer.replay_ns(captured.replay) for _ in range(count)]
        check = _closest(comparison.check(captured.output), "graph")
        median = median_ns(samples, self.overhead_ns)
        return Measurement(median_ns=median, runs_ns=samples, overhead_ns=self.overhead_ns, check=check)

    def measure(self, call: Call, comparison: Comparison) -> dict[Mode, Measurement]:
        eager = self._eagerly(call, comparison)
        if not self.timer:
            return {"eager": eager}
        return {"graph": self._in_a_graph(self.timer, call, comparison, len(eager.runs_ns)), "eager": eager}
