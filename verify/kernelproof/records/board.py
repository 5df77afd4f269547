"""A board as data: all that the rules need to know of it. It is stored with its runs, so an audit imports no board."""

from typing import Any

from kernelproof.records.base import Document, NonNegative, Positive, Record, Sha256
from kernelproof.records.origin import Origin
from kernelproof.records.tracks import CPU, H200, Track

HIDDEN_CASES = 6  # of a full run


class WorkRecord(Record):
    bytes: NonNegative
    flops: NonNegative


class CheckedCase(Record):
    name: str
    case: dict[str, Any]  # as a run spells it, less the seed
    bounds: dict[str, float]  # the checks that it must have, each with the loosest bound that it can get


class ScoredCase(CheckedCase):
    repetitions: int
    least_work: WorkRecord
    most_work: WorkRecord | None


class HiddenCases(Record):
    """What holds for all of them, since each run draws its own."""

    bounds: dict[str, float]  # the loosest of each check that one may have
    checks: list[str]  # that every one has


class CaseSet(Record):
    tests: list[CheckedCase]
    probes: list[CheckedCase]
    varied: list[CheckedCase]
    scored: list[ScoredCase]
    hidden: HiddenCases

    @property
    def listed(self) -> list[CheckedCase]:
        return [*self.tests, *self.probes, *self.varied, *self.scored]


class BoardRecord(Document):
    name: str
    title: str
    suite: str
    statement: str
    protocol: str
    baseline_us: Positive | None
    incompressible_share: NonNegative
    has_decode_loop: bool
    has_bounds: bool  # false only for a board from before format 3
    has_floors: bool = True
    has_hidden_cases: bool = True
    probe_bounds: dict[str, float]
    gpu: CaseSet
    cpu: CaseSet
    sources: dict[str, Sha256]  # of each of its modules; empty for a board from before format 3
    origin: Origin | None = None  # of a board that was not installed

    @property
    def first_track(self) -> Track:
        return H200 if self.gpu.scored else CPU

    def cases_on(self, track: Track) -> CaseSet:
        return self.cpu if track == CPU else self.gpu
