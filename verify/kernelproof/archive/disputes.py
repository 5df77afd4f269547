"""Finds the disputes of an entry. They follow its program, so they may lie with any entry of the board."""

import functools
from collections.abc import Iterator

from kernelproof.archive.evidence import Evidence, read_run
from kernelproof.archive.layout import answer_to, disputed_by
from kernelproof.records.files import read_text
from kernelproof.records.run import Run
from kernelproof.records.stored import Stored
from kernelproof.rules.disputes import (
    Dispute,
    describe_dispute,
    gave_wrong_output,
    is_supported_after,
    passed_with_the_seed_of,
)
from kernelproof.rules.reruns import contradicts
from kernelproof.solution.core import core_digest


def replaced_digests(rerun: Stored[Run]) -> list[str]:
    """Of the runs that it disputed, and that have been replaced since."""
    path = disputed_by(rerun.path)
    return read_text(path).split() if path.exists() else []


def _replaced_claims(e: Evidence, rerun: Stored[Run]) -> list[Stored[Run]]:
    """Those of them that were this entry's."""
    paths = filter(None, map(e.entry.earlier_run, replaced_digests(rerun)))
    return [run for run in map(read_run, paths) if run.digest in replaced_digests(rerun)]


def _core(e: Evidence, run: Run) -> str | None:
    solution = e.solution_of(run.submission_sha256)
    return core_digest(solution) if solution else None


def _is_mended(e: Evidence, rerun: Run) -> bool:
    """The program that is published now has passed on the inputs that gave an earlier one's wrong output."""
    runs = ((other, stored.record) for other in e.neighbours for stored in other.runs)
    return any(passed_with_the_seed_of(run, rerun) and _core(other, run) == _core(e, e.run) for other, run in runs)


def _dispute(e: Evidence, holder: Evidence, stored: Stored[Run]) -> Dispute | None:
    """`holder` is the entry that the rerun is stored with."""
    rerun, replaced = stored.record, _replaced_claims(e, stored)
    disputed = next((claim for claim in (e.published, *replaced) if contradicts(claim.record, rerun)), None)
    if disputed is None or (judged := holder.solution_of(rerun.submission_sha256)) is None:
        return None
    answer = read_text(answer_to(stored.path)).strip() if answer_to(stored.path).exists() else None
    detail = describe_dispute(e.result, disputed.record, rerun)
    detail += "" if rerun.failure or disputed is e.published else ", in a run that has been replaced since"

    was_a_dispute = replaced_digests(stored) or (holder is not e and contradicts(holder.run, rerun))
    if core_digest(judged) != (core := core_digest(e.judged)):
        is_inherited = holder is e or replaced or core_digest(holder.judged) == core
        if not (gave_wrong_output(rerun) and is_inherited) or answer or _is_mended(e, rerun):
            return None
        disputed = replaced[0] if replaced else disputed
        detail += "; that was an earlier program, and this one has not passed with that seed"
    elif not (rerun.failure or e.publishes(judged) or was_a_dispute):
        return None  # a file beside the core may have made the program quicker

    has_support = any(
        is_supported_after(rerun.finished_at, own.result, own.run, [later.record for later in own.reruns])
        for own in {e, holder}
    )
    return Dispute(stored, disputed, detail, answer, has_support)


def all_disputes(e: Evidence) -> Iterator[Dispute]:
    """A rerun is stored with every entry that publishes its program, and so may be here more than once."""
    for holder in sorted(e.neighbours, key=lambda other: other is not e):
        yield from filter(None, (_dispute(e, holder, rerun) for rerun in holder.all_reruns))


@functools.lru_cache(maxsize=64)
def disputes_of(e: Evidence) -> list[Dispute]:
    """Each rerun once, with its answer if any copy has one."""
    found: dict[str, Dispute] = {}
    for dispute in sorted(all_disputes(e), key=lambda dispute: dispute.is_open):
        found.setdefault(dispute.rerun.digest, dispute)
    return sorted(found.values(), key=lambda dispute: dispute.rerun.record.finished_at)


def is_disputed(e: Evidence) -> bool:
    return any(dispute.is_open for dispute in disputes_of(e))
