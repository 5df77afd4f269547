"""Whether a kernel's win survives a decode loop, from the samples of an integration audit."""

import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kernelproof.archive.layout import Entry
from kernelproof.archive.links import Link
from kernelproof.records.files import content_digest, read_json, validate
from kernelproof.records.integration import Integration, LoopSamples, LoopSummary
from kernelproof.records.timings import Samples
from kernelproof.rules.scoring import score
from kernelproof.rules.validity import disturbances, gpu_fault

# Stored summaries are recomputed by audits, so these are part of the record format.
LEAST_STEPS = 256
STRETCHES = 4  # each is held to the bound, so that drift which builds up late cannot hide in the mean
DRIFT_FACTOR, DRIFT_ALLOWANCE = 1.25, 0.002
MOST_DRIFT = 0.2  # whatever the baseline's: far from the reference, all paths look alike


class StoredIntegration(NamedTuple):
    path: Path
    digest: str
    record: Integration

    @classmethod
    def read(cls, path: Path) -> "StoredIntegration":
        document = read_json(path)
        return cls(path, content_digest(document), validate(Integration, document, path))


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


def describe(record: Integration) -> str:
    summary = record.summary
    if not (summary.speedup and summary.step_ns and summary.baseline_step_ns):
        return f"failed: {record.failure}"
    return (
        f"{'passed' if summary.passed else 'failed'}: a step takes {summary.step_ns / 1000:.1f} us against"
        f" {summary.baseline_step_ns / 1000:.1f} ({summary.speedup:.3f}x), and drifts {summary.drift:.2%} against"
        f" {summary.baseline_drift:.2%}"
    )


def reasons_not_to_store(record: Integration) -> Iterator[str]:
    """A failure of the kernel is none: it is stored, and keeps the board from being promoted."""
    if fault := gpu_fault(record):
        yield fault
    if record.failure and record.failure.kind in ("baseline", "interrupted"):
        yield str(record.failure)
    if record.samples and len(record.samples.runs_ns) < LEAST_STEPS:
        yield f"it has fewer than {LEAST_STEPS} steps"
    yield from disturbances(record.conditions)


def _figures(summary: LoopSummary) -> list[float]:
    values = summary.model_dump(exclude={"speedup_ci"}).values()
    return [float(value or 0) for value in (*values, *(summary.speedup_ci or (0, 0)))]


def _faults(entry: Entry, known: Collection[str], stored: StoredIntegration) -> Iterator[str]:
    record = stored.record
    if stored.path != entry.integration(record.finished_at, stored.digest):
        yield "its content does not match the digest in its name"
    if record.problem != entry.board or record.submission_sha256 not in known:
        yield "it is an audit of other code"
    if not all(map(math.isclose, _figures(record.summary), _figures(summarise_loop(record.samples)))):
        yield "its summary does not follow from its samples"
    if record.failure and record.samples:
        yield f"it has samples although it failed: {record.failure}"
    yield from reasons_not_to_store(record)


def integration_link(entry: Entry, known: Mapping[str, str], audits: list[StoredIntegration]) -> Link:
    """`known` has the SHA-256 of all bytes that were ever published, each with the words that say which they are."""
    faults = (f"{own.path}: {fault}" for own in audits for fault in _faults(entry, known, own))
    claims = (describe(own.record) + known.get(own.record.submission_sha256, "") for own in audits)
    return Link.from_faults(entry.board, "integration", faults, "; ".join(claims))
