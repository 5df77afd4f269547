"""`run.json`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from kernelproof.records.base import (
    Baseline,
    Check,
    Conditions,
    Confinement,
    Document,
    Failure,
    Machine,
    NonNegative,
    Outcome,
    Overhead,
    Positive,
    ProtocolId,
    Record,
    Sha256,
    Timestamp,
    require_times,
)
from kernelproof.records.timings import CaseId, Samples, Timing, require_scorable
from kernelproof.records.tracks import Track

Form = Literal["file", "folder"]  # of a solution
Mode = Literal["full", "quick", "partial", "cpu"]


class Test(Record):
    """A correctness case."""

    name: str
    case: dict[str, Any]
    checks: list[Check]
    baseline_checks: list[Check]
    redraws: int = 0  # of inputs on which the baseline itself missed a bound


class Peer(Record):
    """A further implementation, timed on the same inputs. It does not enter the score."""

    name: str
    runs_ns: list[int]
    replay_overhead: Overhead
    checks: list[Check]


class Benchmark(Record):
    """A scored case. Each of `checks` is the closest that any repetition came to that bound."""

    name: str
    case: CaseId
    baseline_runs_ns: list[int]
    runs_ns: list[int]
    replay_overhead: Overhead
    checks: list[Check]
    baseline_checks: list[Check]
    bytes: NonNegative
    flops: NonNegative
    speed_of_light_ns: Positive | None
    speedup: Positive | None
    baseline_ns: Positive | None
    median_ns: Positive
    peer: Peer | None = None
    # The most that one call held in torch's allocator, as each side's own process reports it.
    peak_bytes: Annotated[int, Field(ge=0)] | None = None
    baseline_peak_bytes: Annotated[int, Field(ge=0)] | None = None
    # The baseline on one fixed input, before the submission was imported and after this case.
    baseline_alone_ns: Positive | None = None
    baseline_beside_ns: Positive | None = None
    redraws: int = 0  # as in a test
    measurements: int = 1  # a noisy case is measured again, and these samples are the last
    off_clock_ns: float | None = None  # by how much a call took longer than was measured, by the worker's own clock
    is_charged: bool = False  # that was beyond the margin, and has been added to each sample
    noise: str | None = None  # what still disturbed the last

    def samples(self) -> Samples:
        return Timing.model_validate(self, from_attributes=True).samples()

    @model_validator(mode="after")
    def _samples_can_be_scored(self) -> Self:
        if self.baseline_runs_ns:  # empty where the baseline was not installed
            self.samples()
        elif self.runs_ns:
            require_times(f'case "{self.name}"', self.runs_ns, self.replay_overhead)
        return self


class Attempt(Record):
    """One full run, as the search ledger keeps it."""

    problem: str
    submission_sha256: Sha256
    ast_digest: Sha256
    seed: int
    finished_at: Timestamp
    gpu: str | None
    verdict: Outcome
    speedup: Positive | None
    is_disturbed: bool = False


class Summary(Record):
    passed: bool
    speedup: Positive | None = None
    speedup_ci: tuple[float, float] | None = None
    score_us: Positive | None = None
    measured_baseline_us: Positive | None = None
    time_saved: NonNegative | None = None  # as a share of the baseline's, where the protocol reports it


class Run(Document):
    problem: str
    protocol: ProtocolId
    mode: Mode
    submission_sha256: Sha256
    judge_digest: Sha256 | None = None
    board_digest: Sha256 | None = None  # None before format 3
    submitted_at: Timestamp
    finished_at: Timestamp
    seed: int
    bootstrap_seed: Annotated[int, Field(ge=0, lt=2**32)]
    setup: dict[str, Any]
    machine: Machine | None
    baseline: Baseline | None
    summary: Summary
    failure: Failure | None
    tests: list[Test]
    hidden: list[Test] = []
    probes: list[Test] = []
    benchmarks: list[Benchmark]
    baseline_modules_used: list[str] = []  # by the submission
    distributions: dict[str, str] = {}  # the installed ones that it used, and their versions
    outside_modules: list[str] = []  # that it imported, and that neither it nor one of those holds
    confinement: Confinement | None = None  # None from a judge that ran it beside the baseline, with the user's rights
    conditions: Conditions | None = None
    earlier_attempts: list[Attempt] | None = None  # of the same code, from the ledger
    notice: str | None = None  # why there is no speedup
    doubts: list[str] = []  # the wrong answers that the board's check would pass
    judged_form: Form = "file"
    judged: str | None = None  # the packed solution in base64, which publishing moves to a file of its own
    board: dict[str, Any] | None = None  # the board's record, which publishing moves likewise

    @model_validator(mode="after")
    def _names_its_board(self) -> Self:
        if (self.board_digest is None) == (self.format_version >= 3):
            raise ValueError("a run has a board_digest from format 3 on, and none before")
        return self

    @model_validator(mode="after")
    def _is_within_the_limits(self) -> Self:
        require_scorable([len(benchmark.runs_ns) for benchmark in self.benchmarks])
        return self

    @property
    def checked(self) -> list[Test | Benchmark]:
        return [*self.tests, *self.hidden, *self.probes, *self.benchmarks]

    @property
    def track(self) -> Track | None:
        """None if the run ended before it had looked at its machine."""
        return self.machine.track if self.machine else None

    @property
    def verdict(self) -> Outcome:
        return self.failure.verdict if self.failure else "PASSED"
