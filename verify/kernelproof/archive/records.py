"""The record formats: `run.json`, `RESULT.json` and integration audits. docs/records.md describes every field.

Records that were once written must always open: a new field needs a default, and any other
change needs a new FORMAT_VERSION with a migration.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from kernelproof.scoring.score import Samples

FORMAT_VERSION = 1
LONGEST_SAMPLE_NS = 86_400 * 10**9

SHA256_PATTERN, TIMESTAMP_PATTERN = r"^[0-9a-f]{64}$", r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ$"
PATTERN_NAMES = {
    SHA256_PATTERN: "must be a SHA-256 in 64 lower-case hexadecimal digits",
    TIMESTAMP_PATTERN: "must be a time in UTC, written like 2026-01-31T23:59:59Z",
}
Sha256 = Annotated[str, Field(pattern=SHA256_PATTERN)]
Timestamp = Annotated[str, Field(pattern=TIMESTAMP_PATTERN)]
Positive = Annotated[float, Field(gt=0)]
Mode = Literal["full", "quick", "partial", "cpu"]
FailureKind = Literal[
    "wrong", "error", "crash", "timeout", "out of memory", "below floor", "baseline", "interrupted", "invalid", "flood"
]
Outcome = Literal["PASSED", "FAILED", "INVALID"]


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class CaseId(Record):
    """A scored case. The board's own parameters are further fields."""

    model_config = ConfigDict(extra="allow")

    load: str
    weight: Annotated[int | float, Field(gt=0, le=1e12)]


class Overhead(Record):
    overhead_ns: Annotated[float, Field(ge=0)]
    node_ns: float | None = None  # what one more tiny graph node costs, which differs between machines


def _require_times(label: str, samples: Sequence[float], overhead: Overhead) -> None:
    if min(samples) <= overhead.overhead_ns:
        raise ValueError(f"{label} has a sample that is no longer than the replay's fixed cost")
    if max(samples) > LONGEST_SAMPLE_NS:
        raise ValueError(f"{label} has a sample of more than a day")


class Timing(Record):
    """All that scoring needs of one case, in the challenge's names."""

    name: str = ""
    case: CaseId
    baseline_runs_ns: list[int | float]
    runs_ns: list[int | float]
    replay_overhead: Overhead

    @model_validator(mode="after")
    def _samples_can_be_scored(self) -> Self:
        label = f'case "{self.name or self.case.load}"'
        if len(self.runs_ns) != len(self.baseline_runs_ns):
            raise ValueError(f"{label} has {len(self.runs_ns)} samples, the baseline {len(self.baseline_runs_ns)}")
        if len(self.runs_ns) < 2:
            raise ValueError(f"{label} needs at least one pair of samples")
        _require_times(label, self.runs_ns + self.baseline_runs_ns, self.replay_overhead)
        return self

    def is_same_case(self, other: "Timing") -> bool:
        """Records of the challenge have no names, and may leave a case's parameters out."""
        if self.name or self.case.model_extra:
            return self.name == other.name and (bool(self.name) or self.case == other.case)
        return self == other

    def samples(self) -> Samples:
        overhead = self.replay_overhead.overhead_ns
        return Samples(self.case.load, self.case.weight, self.baseline_runs_ns, self.runs_ns, overhead)


class Timings(Record):
    """Any run, ours or the challenge's, as far as scoring reads it."""

    benchmarks: Annotated[list[Timing], Field(min_length=1)]
    bootstrap_seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    @model_validator(mode="after")
    def _no_case_counts_twice(self) -> Self:
        for index, timing in enumerate(self.benchmarks):
            if any(timing.is_same_case(other) for other in self.benchmarks[:index]):
                raise ValueError(f'case "{timing.name or timing.case.load}" appears twice')
        return self


class Check(Record):
    """One measured error against its bound. `error` is null where there was nothing finite to measure."""

    name: str
    error: float | None
    bound: float

    @property
    def holds(self) -> bool:
        return self.error is not None and self.error <= self.bound

    def __str__(self) -> str:
        return self.name if self.error is None else f"{self.name} is {self.error:.3g}, above {self.bound:.3g}"


class Test(Record):
    """A correctness case."""

    name: str
    case: dict[str, Any]
    checks: list[Check]
    baseline_checks: list[Check]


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
    bytes: Positive
    flops: Positive
    speed_of_light_ns: Positive
    speedup: Positive | None
    baseline_ns: Positive | None
    median_ns: Positive
    peer: Peer | None = None
    # The baseline on one fixed input, before the submission was imported and after this case.
    baseline_alone_ns: Positive | None = None
    baseline_beside_ns: Positive | None = None

    def samples(self) -> Samples:
        return Timing.model_validate(self, from_attributes=True).samples()

    @model_validator(mode="after")
    def _samples_can_be_scored(self) -> Self:
        if self.baseline_runs_ns:  # empty where SGLang was not installed
            self.samples()
        elif self.runs_ns:
            _require_times(f'case "{self.name}"', self.runs_ns, self.replay_overhead)
        return self


class Machine(Record):
    gpu: str | None
    gpu_uuid: str | None = None
    driver: str | None
    cuda: str | None
    torch: str
    triton: str | None
    python: str
    platform: str


class Baseline(Record):
    name: str
    version: str
    libraries: dict[str, str] = {}


class Failure(Record):
    kind: FailureKind
    stage: str
    message: str
    rule: str | None = None  # the check that made the run invalid

    @property
    def verdict(self) -> Outcome:
        return "INVALID" if self.kind in ("invalid", "below floor") else "FAILED"

    def __str__(self) -> str:
        return f"{self.rule or self.kind} in {self.stage}: {self.message}"


class Conditions(Record):
    """The GPU while cases were timed, sampled a few times a second."""

    samples: int
    other_processes: int  # the most at any moment
    throttled_samples: int
    throttles: list[str]
    sm_mhz: int  # the median
    least_sm_mhz: int
    max_sm_mhz: int  # that the GPU can reach
    memory_mhz: int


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


class Search(Record):
    """The full runs that the published code had had, and the speedups of those that got one."""

    runs: int
    scored: int
    least: float
    median: float
    most: float


class Summary(Record):
    passed: bool
    speedup: Positive | None = None
    speedup_ci: tuple[float, float] | None = None
    score_us: Positive | None = None
    measured_baseline_us: Positive | None = None


class Run(Record):
    format_version: int
    problem: str
    mode: Mode
    submission_sha256: Sha256
    judge_digest: Sha256 | None = None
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
    conditions: Conditions | None = None
    earlier_attempts: list[Attempt] | None = None  # of the same code, from the ledger
    notice: str | None = None  # why there is no baseline
    # The judged file, gzipped, in base64. Publishing moves it out to `judged.py.gz`.
    judged: str | None = None

    @property
    def verdict(self) -> Outcome:
        return self.failure.verdict if self.failure else "PASSED"


class LoopSamples(Record):
    """For each step of a decode loop, each side's time and its distance from the reference."""

    replay_overhead: Overhead
    runs_ns: list[int]
    baseline_runs_ns: list[int]
    drift: list[Annotated[float, Field(ge=0)]]
    baseline_drift: list[Annotated[float, Field(ge=0)]]

    @model_validator(mode="after")
    def _steps_can_be_scored(self) -> Self:
        counts = {len(self.runs_ns), len(self.baseline_runs_ns), len(self.drift), len(self.baseline_drift)}
        if len(counts) > 1 or len(self.runs_ns) < 4:
            raise ValueError("the loop needs a time and a drift of both sides for each of four steps or more")
        _require_times("the loop", self.runs_ns + self.baseline_runs_ns, self.replay_overhead)
        return self


class LoopSummary(Record):
    passed: bool
    speedup: Positive | None = None
    speedup_ci: tuple[float, float] | None = None
    step_ns: Positive | None = None
    baseline_step_ns: Positive | None = None
    drift: float | None = None
    baseline_drift: float | None = None


class Integration(Record):
    format_version: int
    problem: str
    submission_sha256: Sha256
    judge_digest: Sha256
    finished_at: Timestamp
    seed: int
    setup: dict[str, Any]
    machine: Machine | None
    baseline: Baseline | None
    conditions: Conditions | None
    summary: LoopSummary
    failure: Failure | None
    samples: LoopSamples | None


class ChallengeResult(Record):
    """A record as teams published it after the challenge."""

    problem: str
    team: str
    official_job: str | None = None
    gpu: str
    status: str
    passed: bool
    speedup: float
    speedup_ci95: tuple[float, float]
    score_us: float
    baseline_us: float
    submitted_at: Timestamp
    finished_at: Timestamp
    submission_sha256: Sha256
    judge_content_hash: str | None = None
    evaluator_code_sha256: str | None = None
    board_rank_snapshot: dict[str, Any] | None = None


class Result(ChallengeResult):
    format_version: int
    judged_by: str
    ast_digest: Sha256
    run_digest: Sha256
    baseline: Baseline
    measured_baseline_us: float
    baseline_note: str | None = None
    share_of_floor: float
    judge_digest: Sha256 | None = None
    search: Search | None = None
