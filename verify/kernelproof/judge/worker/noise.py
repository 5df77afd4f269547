"""Measures a case again while something other than the submission has disturbed its times."""

import time
from collections.abc import Callable, Sequence

import psutil

from kernelproof.judge.messages import Timed, derive_seed
from kernelproof.judge.worker.machine import usable_cores
from kernelproof.records.timings import Samples
from kernelproof.records.tracks import CPU, Track
from kernelproof.rules.disturbances import WIDEST_INTERVAL, most_baseline_drift
from kernelproof.rules.protocols.protocol import Protocol

MOST_MEASUREMENTS = 3
ONE_CASES_DRIFT = 0.06  # by which one case's baseline may stray further than the mean of all
BUSY_SHARE = 0.25  # of a CPU's cores, which share caches and memory with those that are timed
CORES_OF_A_GPU_RUN = 2  # one makes the calls, and one holds the clock
CLOCK_TICKS_S = 0.03  # the error in the kernel's counts of time


class OtherPrograms:
    """Counts the cores that are kept busy, from its making on, by any process but the judge's."""

    def __init__(self, own_pids: Sequence[int]) -> None:
        self.own, self.cores = [psutil.Process(pid) for pid in own_pids], usable_cores()
        self.started_s, self.accounted_s = time.monotonic(), self._idle_or_own_s()

    def _idle_or_own_s(self) -> float:
        by_core = psutil.cpu_times(percpu=True)
        # A container may number its cores in one way and count them in another.
        counted = [by_core[core] for core in self.cores] if max(self.cores) < len(by_core) else by_core
        idle_s = sum(times.idle + getattr(times, "iowait", 0) for times in counted)
        return idle_s + sum(sum(process.cpu_times()[:4]) for process in self.own)

    def busy_cores(self) -> float:
        elapsed_s, accounted_s = time.monotonic() - self.started_s, self._idle_or_own_s() - self.accounted_s
        return len(self.cores) - (accounted_s + CLOCK_TICKS_S) / elapsed_s


def _busy_host(others: OtherPrograms, track: Track) -> str | None:
    busy, cores = others.busy_cores(), len(others.cores)
    most = BUSY_SHARE * cores if track == CPU else max(cores - CORES_OF_A_GPU_RUN, 0) + 0.5
    return f"other programs kept {busy:.1f} of {cores} cores busy" if busy > most else None


def _slow_baseline(timed: Timed, protocol: Protocol, track: Track) -> str | None:
    alone, beside = timed.rival_alone_ns, timed.rival_beside_ns
    factor = 1 + most_baseline_drift(protocol, track) + ONE_CASES_DRIFT
    if alone and beside and beside > factor * alone + protocol.slowed_allowance_ns:
        return f"the baseline took {beside / 1000:.1f} us, where it had taken {alone / 1000:.1f} us before the run"
    return None


def _is_scattered(timed: Timed, protocol: Protocol) -> bool:
    if not timed.rival_runs_ns:
        return False
    samples = Samples("", 1, timed.rival_runs_ns, timed.runs_ns, timed.overhead.overhead_ns)
    low, high = protocol.score([samples], 0).sampled_interval
    return high > WIDEST_INTERVAL * low


class Remeasuring:
    def __init__(self, protocol: Protocol, track: Track, own_pids: Sequence[int]) -> None:
        self.protocol, self.track, self.own_pids = protocol, track, own_pids
        self.most_measurements = MOST_MEASUREMENTS

    def _measured(self, measure: Callable[[int], Timed], seed: int) -> Timed:
        others = OtherPrograms(self.own_pids)
        timed = measure(seed)
        if self.protocol.times_the_host:
            timed.noise = _busy_host(others, self.track)
        timed.noise = timed.noise or _slow_baseline(timed, self.protocol, self.track)
        return timed

    def quietly(self, measure: Callable[[int], Timed], seed: int) -> Timed:
        """Keeps the last measurement, and never the best. Scatter alone is left to the run's own interval."""
        for count in range(1, self.most_measurements + 1):
            timed = self._measured(measure, derive_seed(seed, f"measurement {count}") if count > 1 else seed)
            timed.measurements = count
            if not timed.is_scorable or not (timed.noise or timed.is_charged or _is_scattered(timed, self.protocol)):
                return timed
        if timed.noise:  # the run is disturbed whatever its other cases give
            self.most_measurements = 1
        return timed
