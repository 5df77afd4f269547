"""Stored reruns that contradict a published result, and the answers that end them."""

from dataclasses import dataclass

from kernelproof.archive.attestations import StoredRun
from kernelproof.archive.layout import answer_to
from kernelproof.records.files import read_text
from kernelproof.records.result import Result
from kernelproof.records.run import Run
from kernelproof.rules.reruns import bears_out, compare_with_record, contradicts, shares_samples


@dataclass(frozen=True)
class Dispute:
    board: str
    rerun: StoredRun
    detail: str
    answer: str | None
    has_later_support: bool  # a rerun that was made after it bears the result out

    @property
    def is_open(self) -> bool:
        return not (self.answer and self.has_later_support)


def disputes_of(result: Result, published: Run, reruns: list[StoredRun]) -> list[Dispute]:
    """`reruns` are those of the published program."""

    def is_support_after(other: StoredRun, moment: str) -> bool:
        is_copy = any(own is not other and shares_samples(own.run, other.run) for own in reruns)
        return other.run.submitted_at >= moment and not is_copy and bears_out(result, published, other.run)

    return [
        Dispute(
            board=result.problem,
            rerun=rerun,
            detail=compare_with_record(result, published, rerun.run).detail,
            answer=read_text(answer_to(rerun.path)).strip() if answer_to(rerun.path).exists() else None,
            has_later_support=any(is_support_after(other, rerun.run.finished_at) for other in reruns),
        )
        for rerun in reruns
        if contradicts(result, published, rerun.run)
    ]
