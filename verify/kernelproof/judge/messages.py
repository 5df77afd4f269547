"""What the parent and a worker say to each other: one job in, one JSON event a line out."""

import hashlib
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from kernelproof.boards.board import Case
from kernelproof.records.base import Baseline, Check, FailureKind, Machine, Overhead
from kernelproof.records.run import Mode, Test

INJECTED_SLOWDOWN = 0.03
JUDGING = "kernelproof.judge.worker.judging:judge_cases"
REHEARSING = "kernelproof.judge.worker.rehearsal:rehearse"
TIMING_THE_PEER = "kernelproof.judge.worker.judging:time_peer"


def fresh_seed(given: int | None) -> int:
    return secrets.randbits(48) if given is None else given


def derive_seed(seed: int, label: object) -> int:
    """48 bits, which every JSON reader keeps exactly."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{label}".encode()).digest()[:6])


class Job(BaseModel):
    board: str
    problem: str  # "module:class"
    package: str  # of the board
    entry_points: tuple[str, ...]
    submission: Path  # the entry file
    sources: list[Path]  # it and its neighbours
    import_paths: list[Path]  # the folders in which those are found
    baseline_modules: tuple[str, ...]
    shared_modules: tuple[str, ...]
    compute_capability: tuple[int, int] | None
    private_paths: list[Path]  # that the submission may neither read nor write
    task: str = JUDGING  # "module:function", which gets a `Session`
    needs_baseline: bool = False
    against: "Job | None" = None  # of the solution that `judge --against` times this one beside
    gpu: str | None = None  # as CUDA_VISIBLE_DEVICES names it
    protocol: str
    on_cpu: bool
    mode: Mode
    seed: int
    tests: list[Case]
    hidden: list[Case]
    probes: list[Case]
    scored: list[Case]


class Stage(BaseModel):
    """The worker starts on something. `party` is who answers for a failure there, and whose time is running."""

    event: Literal["stage"] = "stage"
    name: str
    party: Literal["judge", "baseline", "submission"]


class Unusable(BaseModel):
    """The job cannot be run as it was asked for."""

    event: Literal["unusable"] = "unusable"
    message: str


class Ready(BaseModel):
    event: Literal["ready"] = "ready"
    machine: Machine
    setup: dict[str, Any]
    rival: Baseline | None
    notice: str | None


class Imported(BaseModel):
    """A file has been imported that is neither the submission's nor an installed library's."""

    event: Literal["imported"] = "imported"
    file: str
    sha256: str | None


class Shared(BaseModel):
    """The submission has used these of the baseline's modules."""

    event: Literal["shared"] = "shared"
    modules: list[str]


class Tested(BaseModel):
    event: Literal["tested"] = "tested"
    test: Test


class Timed(BaseModel):
    event: Literal["timed"] = "timed"
    name: str
    seed: int
    overhead: Overhead
    runs_ns: list[int]
    rival_runs_ns: list[int]
    checks: list[Check]
    rival_checks: list[Check]
    bytes: float
    flops: float
    rival_alone_ns: float | None = None
    rival_beside_ns: float | None = None


class Lap(BaseModel):
    """The worker has made that many replays since its last such message."""

    event: Literal["lap"] = "lap"
    replays: int


class Costs(BaseModel):
    event: Literal["costs"] = "costs"
    overhead: Overhead
    bytes_per_ns: float
    cycles_per_ns: float


class Twins(BaseModel):
    event: Literal["twins"] = "twins"
    name: str
    overhead: Overhead
    baseline_ns: list[int]
    twin_ns: list[int]
    slowed_ns: list[int]


class Looped(BaseModel):
    event: Literal["looped"] = "looped"
    overhead: Overhead
    runs_ns: list[int]
    baseline_runs_ns: list[int]
    drift: list[float]
    baseline_drift: list[float]


class KernelSpan(BaseModel):
    name: str
    start_ns: int  # from the start of the replay's first kernel
    end_ns: int


class Traced(BaseModel):
    event: Literal["traced"] = "traced"
    name: str
    kernels: list[KernelSpan]
    checks: list[Check]


class Raised(BaseModel):
    event: Literal["raised"] = "raised"
    kind: FailureKind
    message: str
    rule: str | None = None


class Finished(BaseModel):
    event: Literal["finished"] = "finished"


Event = (
    Stage
    | Unusable
    | Ready
    | Imported
    | Shared
    | Tested
    | Timed
    | Lap
    | Costs
    | Twins
    | Looped
    | Traced
    | Raised
    | Finished
)
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])


Send = Callable[[Event], None]


def timer_module(protocol: str) -> str:
    return f"kernelproof.judge.protocols.{protocol}"
