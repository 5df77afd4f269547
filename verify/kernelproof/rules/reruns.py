"""Whether a rerun bears a published result out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from kernelproof.records.base import Failure
from kernelproof.records.result import ChallengeResult
from kernelproof.records.run import Run
from kernelproof.records.tracks import CPU, H200, Track
from kernelproof.rules.disturbances import disturbances
from kernelproof.rules.validity import track_fault

DISPUTING_SHORTFALL = 0.05  # beyond a rerun's interval, on every track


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
    if run.machine and run.track == CPU:
        versions["the processor"] = run.machine.cpu or ""
    return {name: version.partition("+")[0] for name, version in versions.items()}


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
    if published and published.baseline and rerun.baseline and published.baseline.name != rerun.baseline.name:
        yield f"its baseline was {rerun.baseline.name}, not {published.baseline.name}"
    before, now = _versions(published) if published else {}, _versions(rerun)
    yield from (f"it used {name} {now[name]}, not {old}" for name, old in before.items() if now.get(name, old) != old)


def _is_inexcusable(failure: Failure) -> bool:
    return failure.kind == "wrong" or failure.verdict == "INVALID"


def _why_not_comparable(published: Run | None, rerun: Run) -> str | None:
    """A wrong output or a broken rule counts anywhere. Another GPU or library may well stop a run, though."""
    reasons = list(_other_setting(published, rerun))
    if failure := rerun.failure:
        is_excused = rerun.machine and reasons and not _is_inexcusable(failure)
        return f"{'; '.join(reasons)}, and did not finish: {failure}" if is_excused else None
    reasons += [] if rerun.baseline else [(rerun.notice or "it had no baseline").rstrip(".")]
    reasons += ["it had no hidden cases or probes"] if published and published.hidden and not rerun.hidden else []
    reasons += disturbances(rerun)
    at = f" at {rerun.summary.speedup:.3f}x" if rerun.summary.speedup else ""
    return f"every check passed{at}, but {'; '.join(reasons)}" if reasons else None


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
    agrees = abs(change) <= _track(published).rerun_tolerance and not (published and contradicts(published, rerun))
    return Reproduction(result.problem, "reproduced" if agrees else "not reproduced", result.speedup, speedup, detail)


def shares_samples(a: Run, b: Run) -> bool:
    """No two real runs give a case the same times to the nanosecond, in whatever order."""
    times = {tuple(sorted(benchmark.runs_ns)) for benchmark in a.benchmarks}
    return any(tuple(sorted(benchmark.runs_ns)) in times for benchmark in b.benchmarks)


def bears_out(result: ChallengeResult, published: Run, rerun: Run) -> bool:
    is_independent = rerun.seed != published.seed and not shares_samples(published, rerun)
    return is_independent and compare_with_record(result, published, rerun).outcome == "reproduced"


def contradicts(published: Run, rerun: Run) -> bool:
    """On the same track and against the same baseline, it was wrong or broke a rule, or was clearly slower."""
    baselines = {(run.baseline.name, run.baseline.version) for run in (published, rerun) if run.baseline}
    if any(_other_contest(published, rerun)) or len(baselines) > 1:
        return False
    if failure := rerun.failure:
        return _is_inexcusable(failure)
    claimed, interval = published.summary.speedup or 0, rerun.summary.speedup_ci
    is_slower = interval is not None and claimed > interval[1] * (1 + DISPUTING_SHORTFALL)
    return is_slower and not _why_not_comparable(published, rerun)
