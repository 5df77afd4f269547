"""Whether a rerun bears a published result out."""

from dataclasses import dataclass
from typing import Literal

from kernelproof.archive.records import ChallengeResult, Run
from kernelproof.archive.rules import RERUN_TOLERANCE, gpu_fault


@dataclass(frozen=True)
class Reproduction:
    board: str
    outcome: Literal["reproduced", "not reproduced", "not comparable"]
    published_speedup: float
    rerun_speedup: float | None
    detail: str


def compare_with_record(result: ChallengeResult, rerun: Run) -> Reproduction:
    speedup = rerun.summary.speedup
    if speedup is None:
        detail = str(rerun.failure or "the rerun has no score")
        return Reproduction(result.problem, "not reproduced", result.speedup, None, detail)
    change = speedup / result.speedup - 1
    detail = f"{speedup:.3f}x against the published {result.speedup:.3f}x ({change:+.1%})"
    if fault := gpu_fault(rerun):
        detail = f"every check passed at {speedup:.3f}x, but {fault}"
        return Reproduction(result.problem, "not comparable", result.speedup, speedup, detail)
    agrees = abs(change) <= RERUN_TOLERANCE
    return Reproduction(result.problem, "reproduced" if agrees else "not reproduced", result.speedup, speedup, detail)
