"""How far a board's result has been borne out. It follows from the evidence, and no record states it."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from kernelproof.records.integration import Integration
from kernelproof.records.result import Result
from kernelproof.records.run import Run
from kernelproof.records.stored import Stored
from kernelproof.rules.reruns import bears_out, shares_samples

# In rising order, but for the last, which overrides the others.
Status = Literal["local", "candidate", "verified", "promoted", "replicated", "scaled", "disputed"]


@dataclass(frozen=True)
class Standing:
    earned: list[Status] = field(default_factory=list)  # in rising order

    @property
    def status(self) -> Status | None:
        return self.earned[-1] if self.earned else None


def run_status(run: Run) -> Status | None:
    """What a run earns by itself."""
    if not run.summary.passed:
        return None
    return "candidate" if run.mode == "full" and run.summary.speedup else "local"


def _ran_side_by_side(a: Run, b: Run) -> bool:
    gpus = {run.machine and run.machine.gpu_uuid for run in (a, b)} - {None}
    return len(gpus) == 2 and max(a.submitted_at, b.submitted_at) < min(a.finished_at, b.finished_at)


def standing(
    result: Result,
    published: Stored[Run],
    reruns: list[Stored[Run]],
    audits: list[Integration],
    principals: dict[Path, list[list[str]]],
) -> Standing:
    """Of a board with no broken link. `principals` has the trusted signatures of each run's file."""
    agreeing = [rerun for rerun in reruns if bears_out(result, published.record, rerun.record)]
    authors = {result.team, *itertools.chain(*principals.get(published.path, []))}
    signatures = (names for rerun in agreeing for names in principals.get(rerun.path, []))
    pairs = itertools.combinations([stored.record for stored in (published, *agreeing)], 2)
    holds: dict[Status, bool] = {
        "candidate": True,
        "verified": bool(agreeing),
        "promoted": bool(agreeing and audits) and all(audit.summary.passed for audit in audits),
        "replicated": any(authors.isdisjoint(names) for names in signatures),
        "scaled": any(_ran_side_by_side(*pair) and not shares_samples(*pair) for pair in pairs),
    }
    return Standing([status for status, is_earned in holds.items() if is_earned])
