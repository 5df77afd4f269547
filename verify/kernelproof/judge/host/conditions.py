"""Notes what else happens on the GPU during a run. The parent asks NVML, so the submission has no say in it."""

import contextlib
import statistics
import threading
from collections.abc import Iterator
from typing import NamedTuple

import pynvml as nvml

from kernelproof.records.base import Conditions

SAMPLE_EVERY_S = 0.25
# NVML's reasons for a lower clock, but for idling and the user's own settings.
THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
THROTTLED_BELOW = 0.9  # of the highest clock; the power cap often shows for a moment with next to no effect


class Sample(NamedTuple):
    processes: int
    sm_mhz: int
    memory_mhz: int
    reasons: int


def conditions_of(samples: list[Sample], max_sm_mhz: int, own_processes: int = 1) -> Conditions:
    throttled = [s for s in samples if s.reasons & sum(THROTTLES) and s.sm_mhz < THROTTLED_BELOW * max_sm_mhz]
    return Conditions(
        samples=len(samples),
        other_processes=max(0, max(sample.processes for sample in samples) - own_processes),
        throttled_samples=len(throttled),
        throttles=sorted({name for bit, name in THROTTLES.items() for s in throttled if s.reasons & bit}),
        sm_mhz=statistics.median_low(sample.sm_mhz for sample in samples),
        least_sm_mhz=min(sample.sm_mhz for sample in samples),
        max_sm_mhz=max_sm_mhz,
        memory_mhz=statistics.median_low(sample.memory_mhz for sample in samples),
    )


class Monitor:
    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self.max_sm_mhz, self.own_processes, self.stop = 0, 1, threading.Event()
        self.thread: threading.Thread | None = None

    def _sample(self, uuid: str) -> None:
        with contextlib.suppress(nvml.NVMLError):
            nvml.nvmlInit()
            gpu = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
            self.max_sm_mhz = nvml.nvmlDeviceGetMaxClockInfo(gpu, nvml.NVML_CLOCK_SM)
            while not self.samples or not self.stop.wait(SAMPLE_EVERY_S):
                # Processes are counted, not named: in a container their ids are the host's.
                processes = nvml.nvmlDeviceGetComputeRunningProcesses(gpu)
                clocks = (nvml.nvmlDeviceGetClockInfo(gpu, kind) for kind in (nvml.NVML_CLOCK_SM, nvml.NVML_CLOCK_MEM))
                reasons = nvml.nvmlDeviceGetCurrentClocksEventReasons(gpu)
                self.samples.append(Sample(len(processes), next(clocks), next(clocks), reasons))

    def start(self, gpu_uuid: str | None, own_processes: int = 1) -> None:
        """Only the first call counts."""
        if gpu_uuid and not self.thread:
            self.own_processes = own_processes
            self.thread = threading.Thread(target=self._sample, args=[gpu_uuid], daemon=True)
            self.thread.start()

    @property
    def conditions(self) -> Conditions | None:
        """None where NVML did not answer."""
        return conditions_of(list(self.samples), self.max_sm_mhz, self.own_processes) if self.samples else None


@contextlib.contextmanager
def monitoring() -> Iterator[Monitor]:
    monitor = Monitor()
    try:
        yield monitor
    finally:
        monitor.stop.set()
        if monitor.thread:
            monitor.thread.join()
