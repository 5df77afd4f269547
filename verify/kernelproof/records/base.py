"""The parts that several records share."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema, model_validator

from kernelproof.records import format_1
from kernelproof.records.tracks import Track, track_of

FORMAT_VERSION = 3
READABLE_VERSIONS = (1, 2, 3)
LONGEST_SAMPLE_NS = 86_400 * 10**9

SHA256_PATTERN, TIMESTAMP_PATTERN = r"^[0-9a-f]{64}$", r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ$"
PATTERN_NAMES = {
    SHA256_PATTERN: "must be a SHA-256 in 64 lower-case hexadecimal digits",
    TIMESTAMP_PATTERN: "must be a time in UTC, written like 2026-01-31T23:59:59Z",
}
Sha256 = Annotated[str, Field(pattern=SHA256_PATTERN)]
Timestamp = Annotated[str, Field(pattern=TIMESTAMP_PATTERN)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
FailureKind = Literal[
    "wrong",
    "error",
    "crash",
    "timeout",
    "out of memory",
    "below floor",
    "baseline",
    "interrupted",
    "invalid",
    "flood",
    "confined",
]
Outcome = Literal["PASSED", "FAILED", "INVALID"]


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Document(Record):
    """A record that is a file of its own. It keeps the version that it was written in."""

    format_version: Annotated[int, WithJsonSchema({"enum": [2, FORMAT_VERSION]})]

    @model_validator(mode="before")
    @classmethod
    def _in_the_present_format(cls, document: Any) -> Any:
        is_old = isinstance(document, dict) and document.get("format_version") == 1
        return format_1.upgraded(document) if is_old else document


class ProtocolId(Record):
    name: str
    version: int


class Overhead(Record):
    overhead_ns: Annotated[float, Field(ge=0)]
    node_ns: float | None = None  # what one more tiny graph node costs, which differs between machines


def require_times(label: str, samples: Sequence[float], overhead: Overhead) -> None:
    if min(samples) <= overhead.overhead_ns:
        raise ValueError(f"{label} has a sample that is no longer than the replay's fixed cost")
    if max(samples) > LONGEST_SAMPLE_NS:
        raise ValueError(f"{label} has a sample of more than a day")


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


class Processor(Record):
    """What decides a processor's speed. Its name does not: a cloud calls five generations "AMD EPYC"."""

    model: str  # its maker's numbers for the design
    instructions: list[str]  # the vector and matrix extensions that it has
    limits: dict[str, str]  # the variables that keep torch and its libraries from some of those
    cores: int  # that the run could use
    caches: list[str]


class Machine(Record):
    gpu: str | None
    gpu_uuid: str | None = None
    cpu: str | None = None
    processor: Processor | None = None
    driver: str | None
    cuda: str | None
    torch: str
    triton: str | None
    python: str
    platform: str

    @property
    def track(self) -> Track:
        return track_of(self.gpu)


class Confinement(Record):
    """How the process that ran the submission was confined."""

    sandbox: Literal["landlock", "none"]
    landlock_abi: int | None = None
    memory_limit_bytes: int | None = None
    kept_compile_cache: bool = False  # its compilers' cache was the user's own, and not a fresh one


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
