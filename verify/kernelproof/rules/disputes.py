"""Stored reruns that contradict a published result, and the answers that end them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from kernelproof.records.result import Result
from kernelproof.records.run import Run
from kernelproof.records.stored import Stored
from kernelproof.rules.reruns import bears_out, compare_with_record, contradicts, shares_samples


@dataclass(frozen=True)
class Dispute:
    rerun: Stored[Run]
    disputed: Stored[Run]  # the published run, or an earlier one of the same program
    detail: str
    answer: str | None
    has_later_support: bool  # a rerun that was made after it bears the result out

    @property
    def is_open(self) -> bool:
        return not (self.answer and self.has_later_support)


def disputes_of(
    result: Result,
    published: Stored[Run],
    reruns: list[Stored[Run]],
    answers: Mapping[Path, str],
    disputed_before: Mapping[Path, Stored[Run]],
) -> Iterator[Dispute]:
    """`reruns` are those of the published program. The mappings are by a rerun's file."""

    def is_support_after(other: Stored[Run], moment: str) -> bool:
        is_copy = any(own is not other and shares_samples(own.record, other.record) for own in reruns)
        return other.record.submitted_at >= moment and not is_copy and bears_out(result, published.record, other.record)

    for rerun in reruns:
        claims = published, disputed_before.get(rerun.path, published)
        if disputed := next((own for own in claims if contradicts(own.record, rerun.record)), None):
            claim = result.model_copy(update={"speedup": disputed.record.summary.speedup or result.speedup})
            detail = compare_with_record(claim, disputed.record, rerun.record).detail
            has_support = any(is_support_after(other, rerun.record.finished_at) for other in reruns)
            yield Dispute(rerun, disputed, detail, answers.get(rerun.path), has_support)
