"""Stored reruns that contradict a published result, and what ends such a dispute."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelproof.records.result import Result
from kernelproof.records.run import Run
from kernelproof.records.stored import Stored
from kernelproof.rules.reruns import bears_out, compare_with_record, shares_samples


@dataclass(frozen=True)
class Dispute:
    rerun: Stored[Run]
    disputed: Stored[Run]  # the published run, or one that was published before it
    detail: str
    answer: str | None
    has_later_support: bool  # a rerun that was made after it bears the result out

    @property
    def is_open(self) -> bool:
        return not (self.answer and self.has_later_support)


def gave_wrong_output(run: Run) -> bool:
    return run.failure is not None and run.failure.kind == "wrong"


def passed_with_the_seed_of(run: Run, rerun: Run) -> bool:
    return run.summary.passed and run.mode == "full" and (run.seed, run.track) == (rerun.seed, rerun.track)


def is_supported_after(moment: str, result: Result, published: Run, reruns: Sequence[Run]) -> bool:
    def is_copy(rerun: Run) -> bool:
        return any(other is not rerun and shares_samples(other, rerun) for other in reruns)

    return any(own.submitted_at >= moment and not is_copy(own) and bears_out(result, published, own) for own in reruns)


def describe_dispute(result: Result, disputed: Run, rerun: Run) -> str:
    claim = result.model_copy(update={"speedup": disputed.summary.speedup or result.speedup})
    return compare_with_record(claim, disputed, rerun).detail + (f" (--seed {rerun.seed})" if rerun.failure else "")
