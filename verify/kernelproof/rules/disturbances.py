"""Why a run's times are not those of the undisturbed machine."""

import statistics
from collections.abc import Iterator

from kernelproof.records.base import Conditions
from kernelproof.records.run import Run
from kernelproof.records.tracks import Track
from kernelproof.rules.protocols.protocol import Protocol
from kernelproof.rules.protocols.table import protocol_of

MOST_THROTTLED_SHARE = 0.02
WIDEST_INTERVAL = 1.5  # its upper end over its lower one


def gpu_disturbances(conditions: Conditions | None) -> Iterator[str]:
    if conditions and conditions.other_processes:
        yield f"other processes were on the GPU ({conditions.other_processes})"
    if conditions and conditions.throttled_samples > MOST_THROTTLED_SHARE * conditions.samples:
        yield f"the GPU was throttled to {conditions.least_sm_mhz} MHz ({', '.join(conditions.throttles)})"


def most_baseline_drift(protocol: Protocol, track: Track | None) -> float:
    """Upwards only: a slow moment before the import touches none of the samples."""
    return max(protocol.baseline_drift, track.baseline_drift if track else 0)


def inconclusive(run: Run) -> str | None:
    low, high = run.summary.speedup_ci or (1, 1)
    if high <= WIDEST_INTERVAL * low:
        return None
    return f"its speedup is inconclusive, with an interval of {low:.3f} to {high:.3f}"


def disturbances(run: Run) -> Iterator[str]:
    yield from gpu_disturbances(run.conditions)
    if noisy := next((benchmark for benchmark in run.benchmarks if benchmark.noise), None):
        yield f'in "{noisy.name}", {noisy.noise}'
    # An earlier judge published inconclusive runs, which still verify.
    if (run.format_version >= 3 or run.confinement) and (cause := inconclusive(run)):
        yield cause
    ratios = [
        b.baseline_beside_ns / b.baseline_alone_ns
        for b in run.benchmarks
        if b.baseline_alone_ns and b.baseline_beside_ns
    ]
    drift = statistics.geometric_mean(ratios or [1]) - 1
    if drift > most_baseline_drift(protocol_of(run.protocol), run.track):
        yield f"the baseline's time changed by {drift:+.1%} once the submission was there"
