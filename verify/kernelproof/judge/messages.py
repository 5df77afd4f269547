"""What the parent and a worker say to each other: one job in, one JSON event a line out."""

import hashlib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from kernelproof.archive.records import Baseline, Check, FailureKind, Machine, Mode, Overhead, Test
from kernelproof.problems.board import Case


def derive_seed(seed: int, label: object) -> int:
    """48 bits, which every JSON reader keeps exactly."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{label}".encode()).digest()[:6])


class Job(BaseModel):
    problem: str  # "module:class"
    entry_points: tuple[str, ...]
    submission: Path
    task: Literal["judge", "rehearse", "time the peer", "trace"] = "judge"
    needs_baseline: bool = False
    mode: Mode
    seed: int
    tests: list[Case]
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


class Finished(BaseModel):
    event: Literal["finished"] = "finished"


Event = Stage | Unusable | Ready | Tested | Timed | Traced | Raised | Finished
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])
