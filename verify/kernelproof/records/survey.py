"""The record of a survey: the library's public operators at real models' sizes, beside their floors and peers."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from kernelproof.records.base import (
    LONGEST_SAMPLE_NS,
    Check,
    Conditions,
    Document,
    Machine,
    NonNegative,
    Positive,
    Record,
    Sha256,
    Timestamp,
)
from kernelproof.records.timings import MOST_SAMPLES_OF_A_CASE

SURVEY = "survey"  # the folder in `results/` and the link, and so no board's name
OURS = "muse_kernels"  # the side that is no peer

Mode = Literal["graph", "eager"]
Coverage = Literal["full", "selected", "partial"]
Cause = Literal["missing", "left out", "refused", "wrong", "error", "crash", "timeout"]
Sample = Annotated[int, Field(gt=0, le=LONGEST_SAMPLE_NS)]
Samples = Annotated[list[Sample], Field(min_length=1, max_length=MOST_SAMPLES_OF_A_CASE, fail_fast=True)]


class Measurement(Record):
    """One side of a case, in one mode."""

    median_ns: Positive  # less `overhead_ns`
    runs_ns: Samples
    overhead_ns: NonNegative  # a replay's fixed cost, which is still in the samples
    host_ns: Positive | None = None  # the median time until an eager call returned
    host_runs_ns: Samples | None = None
    check: Check  # the one that came closest to its bound


class PeerMeasurement(Measurement):
    name: str


class SurveyCase(Measurement):
    operator: str
    name: str
    mode: Mode
    tokens: Annotated[int, Field(gt=0)]
    is_drawn: bool  # from the seed
    bytes: NonNegative
    flops: NonNegative
    floor_ns: Positive | None  # None where the peak rates are not known
    peer: PeerMeasurement | None  # the fastest
    slower_peers: list[PeerMeasurement]

    @property
    def label(self) -> str:
        return f"{self.operator} {self.name}"

    @property
    def peers(self) -> list[PeerMeasurement]:
        return [self.peer, *self.slower_peers] if self.peer else self.slower_peers


class Untimed(Record):
    """Why one side of a case has no time. Where that side is ours, the case is not in `cases`."""

    operator: str
    name: str
    side: str
    kind: Cause
    message: str

    @property
    def label(self) -> str:
        return f"{self.operator} {self.name}"


class Survey(Document):
    finished_at: Timestamp
    seed: int
    library_digest: Sha256
    machine: Machine
    libraries: dict[str, str]  # the peers' distributions that were installed, and their versions
    conditions: Conditions | None
    coverage: Coverage
    planned: int  # cases, each of which has two modes
    without: list[str]  # the peers that were left out on request
    cases: Annotated[list[SurveyCase], Field(fail_fast=True)]
    untimed: Annotated[list[Untimed], Field(fail_fast=True)]

    @model_validator(mode="after")
    def _has_each_case_once(self) -> Self:
        if len({(case.label, case.mode) for case in self.cases}) < len(self.cases):
            raise ValueError("a case appears twice in one mode")
        return self

    @property
    def failures(self) -> list[Untimed]:
        """The cases in which the library itself has no time."""
        return [own for own in self.untimed if own.side == OURS]
