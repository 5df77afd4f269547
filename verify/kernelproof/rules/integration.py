"""Whether a kernel's win survives a decode loop, from the samples of an integration audit."""

import math
from collections.abc import Iterator

import numpy as np

from kernelproof.records.integration import Integration, LoopSamples, LoopSummary
from kernelproof.records.timings import Samples
from kernelproof.records.tracks import Track
from kernelproof.rules.disturbances import gpu_disturbances
from kernelproof.rules.protocols.graph import GRAPH, score
from kernelproof.rules.validity import track_fault

# Stored summaries are recomputed by audits, so these are part of the record format.
LEAST_STEPS = 256
STRETCHES = 4  # each is held to the bound, so that drift which builds up late cannot hide in the mean
DRIFT_FACTOR, DRIFT_ALLOWANCE = 1.25, 0.002
MOST_DRIFT = 0.2  # whatever the baseline's: far from the reference, all paths look alike


def summarise_loop(samples: LoopSamples | None) -> LoopSummary:
    """It passes if its steps are certainly quicker than the baseline's, and it drifts no further from the reference."""
    if samples is None:
        return LoopSummary(passed=False)
    scored = score([Samples("", 1, samples.baseline_runs_ns, samples.runs_ns, samples.replay_overhead.overhead_ns)], 0)
    own, theirs = (
        np.array([stretch.mean() for stretch in np.array_split(np.array(drift), STRETCHES)])
        for drift in (samples.drift, samples.baseline_drift)
    )
    return LoopSummary(
        passed=bool(
            scored.interval[0] > 1 and (own <= np.minimum(DRIFT_FACTOR * theirs + DRIFT_ALLOWANCE, MOST_DRIFT)).all()
        ),
        speedup=scored.speedup,
        speedup_ci=scored.interval,
        step_ns=scored.cases[0].median_ns,
        baseline_step_ns=scored.cases[0].baseline_ns,
        drift=float(own.mean()),
        baseline_drift=float(theirs.mean()),
    )


def describe_loop(record: Integration) -> str:
    summary = record.summary
    if not (summary.speedup and summary.step_ns and summary.baseline_step_ns):
        return f"failed: {record.failure}"
    return (
        f"{'passed' if summary.passed else 'failed'}: a step takes {summary.step_ns / 1000:.1f} us against"
        f" {summary.baseline_step_ns / 1000:.1f} ({summary.speedup:.3f}x), and drifts {summary.drift:.2%} against"
        f" {summary.baseline_drift:.2%}"
    )


def reasons_not_to_store(record: Integration, track: Track) -> Iterator[str]:
    """A failure of the kernel is none: it is stored, and keeps the board from being promoted."""
    if fault := track_fault(record.machine, track):
        yield fault
    if record.failure and record.failure.kind in ("baseline", "interrupted"):
        yield str(record.failure)
    if record.samples and len(record.samples.runs_ns) < LEAST_STEPS:
        yield f"it has fewer than {LEAST_STEPS} steps"
    yield from gpu_disturbances(record.conditions)


def _figures(summary: LoopSummary) -> list[float]:
    values = summary.model_dump(exclude={"speedup_ci"}).values()
    return [float(value or 0) for value in (*values, *(summary.speedup_ci or (0, 0)))]


def integration_faults(record: Integration, track: Track) -> Iterator[str]:
    if record.protocol != GRAPH.id:
        yield "its steps were not timed as graph replays"
    if not all(map(math.isclose, _figures(record.summary), _figures(summarise_loop(record.samples)))):
        yield "its summary does not follow from its samples"
    if record.failure and record.samples:
        yield f"it has samples although it failed: {record.failure}"
    yield from reasons_not_to_store(record, track)
