"""Whether a rerun bears a published result out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from kernelproof.records.base import Failure
from kernelproof.records.result import ChallengeResult
from kernelproof.records.run import Run
from kernelproof.records.tracks import CPU, H200, Track
from kernelproof.rules.disturbances import disturbances
from kernelproof.rules.protocols.table import protocol_of
from kernelproof.rules.validity import identity_of, track_fault

DISPUTING_SHORTFALL = 0.05  # beyond a rerun's interval, on every track
SAME_PACE = 1.1  # the most by which two hosts' totals for the baseline may differ
CRASHES = ("crash", "error")  # a timeout or a lack of memory may be the machine's doing
NOISE_RULE = "baseline alone"  # by which an earlier judge called a run invalid when only the host had slowed down


@dataclass(frozen=True)
class Reproduction:
    board: str
    outcome: Literal["reproduced", "not reproduced", "not comparable"]
    published_speedup: float
    rerun_speedup: float | None
    detail: str
    entry: str | None = None  # as in a link


def _versions(run: Run) -> dict[str, str]:
    """Of the libraries that decide either side's speed. A build's suffix, such as +cu130, does not count."""
    versions = {run.baseline.name: run.baseline.version, **run.baseline.libraries} if run.baseline else {}
    if run.machine:
        versions |= {"torch": run.machine.torch, "triton": run.machine.triton or "", "CUDA": run.machine.cuda or ""}
    return {name: version.partition("+")[0] for name, version in versions.items()}


def _other_processor(published: Run, rerun: Run) -> str | None:
    if not (published.machine and rerun.machine):
        return None
    if published.machine.cpu != rerun.machine.cpu:
        return f"it used the processor {rerun.machine.cpu}, not {published.machine.cpu}"
    before, now = published.machine.processor, rerun.machine.processor
    if before is None or now is None:  # runs from before it was recorded have only the name
        return None if before is now else "only one of the two runs says what processor it had"
    if differing := [field for field, value in before if getattr(now, field) != value]:
        return f"its processor differs in its {', '.join(differing)}"
    return None


def _other_host(published: Run | None, rerun: Run) -> str | None:
    """Where the host's time counts, its pace moves the speedup too, since it slows the two sides unequally."""
    if published is None or not protocol_of(published.protocol).times_the_host:
        return None
    before, now = published.summary.measured_baseline_us, rerun.summary.measured_baseline_us
    if before and now and max(now / before, before / now) > SAME_PACE:
        return f"its baseline took {now / before:.2f} times as long, so its host had another pace"
    return _other_processor(published, rerun)


def _track(published: Run | None) -> Track:
    """The challenge's results, which come with no run, are the H200's."""
    return (published and published.track) or H200


def _other_contest(published: Run | None, rerun: Run) -> Iterator[str]:
    if fault := track_fault(rerun.machine, _track(published)):
        yield fault
    if published and published.protocol != rerun.protocol:
        yield f"it followed version {rerun.protocol.version} of the {rerun.protocol.name} protocol"


def _other_setting(published: Run | None, rerun: Run) -> Iterator[str]:
    yield from _other_contest(published, rerun)
    if published and published.track == CPU and (difference := _other_processor(published, rerun)):
        yield difference
    if published and published.baseline and rerun.baseline and published.baseline.name != rerun.baseline.name:
        yield f"its baseline was {rerun.baseline.name}, not {published.baseline.name}"
    before, now = _versions(published) if published else {}, _versions(rerun)
    yield from (f"it used {name} {now[name]}, not {old}" for name, old in before.items() if now.get(name, old) != old)


def _scored_cases(run: Run) -> dict[str, dict[str, Any]]:
    return {benchmark.name: identity_of(benchmark) for benchmark in run.benchmarks}


def _is_inexcusable(failure: Failure) -> bool:
    return failure.kind == "wrong" or (failure.verdict == "INVALID" and failure.rule != NOISE_RULE)


def _why_not_comparable(published: Run | None, rerun: Run) -> str | None:
    """A wrong output or a broken rule counts anywhere. Another GPU or library may well stop a run, though."""
    reasons = list(_other_setting(published, rerun))
    if failure := rerun.failure:
        reasons += ["its host's pace changed"] if failure.rule == NOISE_RULE else []
        is_excused = rerun.machine and reasons and not _is_inexcusable(failure)
        return f"{'; '.join(reasons)}, and did not finish: {failure}" if is_excused else None
    reasons += [] if rerun.baseline else [(rerun.notice or "it had no baseline").rstrip(".")]
    reasons += ["it had no hidden cases or probes"] if published and published.hidden and not rerun.hidden else []
    if published and rerun.benchmarks and _scored_cases(rerun) != _scored_cases(published):
        reasons.append("its board had other scored cases")
    reasons += disturbances(rerun)
    at = f" at {rerun.summary.speedup:.3f}x" if rerun.summary.speedup else ""
    return f"every check passed{at}, but {'; '.join(reasons)}" if reasons else None


def _is_slower(published: Run, rerun: Run) -> bool:
    claimed, interval = published.summary.speedup or 0, rerun.summary.speedup_ci
    return interval is not None and claimed > interval[1] * (1 + DISPUTING_SHORTFALL)


def compare_with_record(result: ChallengeResult, published: Run | None, rerun: Run) -> Reproduction:
    """`published` is the run behind the result, where the archive has it."""
    speedup = rerun.summary.speedup
    if detail := _why_not_comparable(published, rerun):
        return Reproduction(result.problem, "not comparable", result.speedup, speedup, detail)
    if speedup is None:
        detail = str(rerun.failure or "the rerun has no score")
        return Reproduction(result.problem, "not reproduced", result.speedup, None, detail)
    change = speedup / result.speedup - 1
    detail = f"{speedup:.3f}x against the published {result.speedup:.3f}x ({change:+.1%})"
    agrees = abs(change) <= _track(published).rerun_tolerance and not (published and _is_slower(published, rerun))
    if not agrees and (difference := _other_host(published, rerun)):
        return Reproduction(result.problem, "not comparable", result.speedup, speedup, f"{detail}, but {difference}")
    return Reproduction(result.problem, "reproduced" if agrees else "not reproduced", result.speedup, speedup, detail)


def shares_samples(a: Run, b: Run) -> bool:
    """No two real runs give a case the same times to the nanosecond, in whatever order."""
    times = {tuple(sorted(benchmark.runs_ns)) for benchmark in a.benchmarks}
    return any(tuple(sorted(benchmark.runs_ns)) in times for benchmark in b.benchmarks)


def bears_out(result: ChallengeResult, published: Run, rerun: Run) -> bool:
    is_independent = rerun.seed != published.seed and not shares_samples(published, rerun)
    return is_independent and compare_with_record(result, published, rerun).outcome == "reproduced"


def contradicts(published: Run, rerun: Run) -> bool:
    """On the same track, it was wrong or broke a rule. Or, on a like machine, it crashed or was clearly slower."""
    if track_fault(rerun.machine, _track(published)):
        return False
    if failure := rerun.failure:
        return _is_inexcusable(failure) or (failure.kind in CRASHES and not _why_not_comparable(published, rerun))
    return _is_slower(published, rerun) and not (_why_not_comparable(published, rerun) or _other_host(published, rerun))
