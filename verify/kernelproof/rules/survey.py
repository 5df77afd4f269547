"""What follows from a survey's samples, and what a stored survey must be."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernelproof.records.base import Conditions
from kernelproof.records.survey import OURS, Measurement, Survey, SurveyCase
from kernelproof.records.tracks import Track
from kernelproof.rules.disturbances import gpu_disturbances

# The data sheet's bytes and dense BF16 FLOPs in a nanosecond. In the track itself they would give floors to old runs.
FURTHER_PEAKS = {"h100-80gb-hbm3": (3350, 989_000)}
LEAST_SHARE_OF_FLOOR = 0.5  # packed weights, and outputs that stay in L2, may beat the floor, but not by this much
ALLOWED_LOSS = 1.1  # our time over the peer's


def floor_ns(track: Track, byte_count: float, flops: float) -> float | None:
    return replace(track, peaks=track.peaks or FURTHER_PEAKS.get(track.name)).floor_ns(byte_count, flops)


def median_ns(samples: Sequence[int], overhead_ns: float = 0) -> float:
    return statistics.median(samples) - overhead_ns


def speedup(case: SurveyCase, peer: str | None = None) -> float | None:
    """Over the peer of that name, or else over the fastest."""
    return next((own.median_ns / case.median_ns for own in case.peers if peer in (None, own.name)), None)


def loses(case: SurveyCase) -> bool:
    return case.peer is not None and case.median_ns > ALLOWED_LOSS * case.peer.median_ns


def _agree(stated: float | None, derived: float | None) -> bool:
    return stated == derived if stated is None or derived is None else math.isclose(stated, derived)


def _measurement_faults(own: Measurement, floor: float | None) -> Iterator[str]:
    if not _agree(own.median_ns, median_ns(own.runs_ns, own.overhead_ns)):
        yield "median_ns does not follow from the samples"
    if not _agree(own.host_ns, median_ns(own.host_runs_ns) if own.host_runs_ns else None):
        yield "host_ns does not follow from the samples"
    if not own.check.holds:
        yield f"it has a time, but {own.check}"
    if floor and own.median_ns < LEAST_SHARE_OF_FLOOR * floor:
        yield "its time is too far below the floor to be true"


def _case_faults(case: SurveyCase, track: Track) -> Iterator[str]:
    if not _agree(case.floor_ns, floor_ns(track, case.bytes, case.flops)):
        yield "floor_ns does not follow from its bytes and FLOPs"
    if any(case.peer is None or own.median_ns < case.peer.median_ns for own in case.slower_peers):
        yield "its peer is not the fastest"
    for side, own in [(OURS, case), *((peer.name, peer) for peer in case.peers)]:
        yield from (f"{side}: {fault}" for fault in _measurement_faults(own, case.floor_ns))


def _disturbances(conditions: Conditions | None) -> Iterator[str]:
    """The largest products reach the power cap by themselves, on either side, as they would in a server."""
    if conditions and conditions.throttles == ["power cap"]:
        conditions = conditions.model_copy(update={"throttled_samples": 0})
    return gpu_disturbances(conditions)


def survey_faults(survey: Survey) -> Iterator[str]:
    """Why no archive may hold it."""
    if survey.coverage != "full":
        yield "it was interrupted" if survey.coverage == "partial" else "it has only selected cases"
    if survey.machine.gpu is None:
        yield "it was not made on a GPU"
    yield from _disturbances(survey.conditions)
    track = survey.machine.track
    for case in survey.cases:
        yield from (f'in "{case.label}" ({case.mode}), {fault}' for fault in _case_faults(case, track))
    in_graph, eager = ({case.label for case in survey.cases if case.mode == mode} for mode in ("graph", "eager"))
    if in_graph != eager:
        yield f'"{min(in_graph ^ eager)}" was timed in one mode only'
    if (count := len(in_graph | {own.label for own in survey.failures})) != survey.planned:
        yield f"it accounts for {count} of its {survey.planned} cases"


def describe_survey(survey: Survey) -> str:
    in_graph = [case for case in survey.cases if case.mode == "graph"]
    counts = {
        f"over {ALLOWED_LOSS - 1:.0%} slower than a peer in a graph": sum(map(loses, in_graph)),
        "with no peer": sum(case.peer is None for case in in_graph),
        "refused or failed": len(survey.failures),
    }
    timed = len({case.label for case in survey.cases})
    findings = (f"{count} {what}" for what, count in counts.items() if count)
    return ", ".join([f"{timed} of {survey.planned} cases timed on {survey.machine.track.title}", *findings])
