"""What the parent and a worker say to each other: one job in, one JSON event a line out."""

import hashlib
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from kernelproof.plugin.board import Calling, Case
from kernelproof.records.base import Baseline, Check, Confinement, FailureKind, Machine, Overhead
from kernelproof.records.origin import Origin
from kernelproof.records.run import Mode, Test

INJECTED_SLOWDOWN = 0.03
JUDGING = "kernelproof.judge.worker.examination:judge_cases"
TIMING_THE_PEER = "kernelproof.judge.worker.examination:time_peer"

Party = Literal["judge", "baseline", "submission"]


def fresh_seed(given: int | None) -> int:
    return secrets.randbits(48) if given is None else given


def derive_seed(seed: int, label: object) -> int:
    """48 bits, which every JSON reader keeps exactly."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{label}".encode()).digest()[:6])


class Entrant(BaseModel):
    """All that a runner learns of a run. The seed is no part of it."""

    folder: Path  # with the solution's files
    files: list[str]
    entry: str
    import_paths: list[Path]  # within the folder
    imported_modules: list[str]  # that its sources name
    uses_triton: bool
    uses_sglang: bool
    private_modules: tuple[str, ...]  # the board's
    kernel: str  # the entry point that is timed
    entry_points: tuple[str, ...]
    calling: Calling | None
    shared_modules: tuple[str, ...]
    private_paths: list[Path]  # that the submission may neither read nor write
    board_folder: Path | None  # of a board that is not installed, which may have helpers for it
    confinement: Confinement
    scratch: Path
    cache: Path  # of its compilers

    @property
    def imported_packages(self) -> set[str]:
        return {name.partition(".")[0] for name in self.imported_modules}


class Site(BaseModel):
    """Where the code of a board that is not installed may run: in the worker, and in the baseline's runner."""

    origin: Origin
    folder: Path  # with its files
    scratch: Path
    imported_packages: set[str]  # that its sources or the solutions' name
    confinement: Confinement


class Job(BaseModel):
    board: str
    problem: str  # "module:class"
    compute_capability: tuple[int, int] | None
    entrants: list[Entrant]  # the solution, and for `judge --against` the old one
    site: Site | None = None
    task: str = JUDGING  # "module:function", which gets a `Session`
    environment: dict[str, str] = {}  # the user's, which no confined runner gets
    needs_baseline: bool = False
    gpu: str | None = None  # as CUDA_VISIBLE_DEVICES names it
    protocol: str
    on_cpu: bool
    mode: Mode
    seed: int
    weights_seed: int  # the same, unless a confined runner must build the problem too
    time_limit_s: float
    tests: list[Case]
    hidden: list[Case]
    probes: list[Case]
    scored: list[Case]

    @property
    def cases(self) -> list[Case]:
        return [*self.tests, *self.hidden, *self.probes, *self.scored]

    @property
    def runners_of_an_entrant(self) -> int:
        """At most: it has one, and on a GPU one more that rehearses it and one that replays its graphs."""
        return 1 if self.on_cpu else 3

    @property
    def runners(self) -> int:
        """The last is for a rival."""
        return len(self.entrants) * self.runners_of_an_entrant + 1


class Stage(BaseModel):
    """The worker starts on something. `party` is who answers for a failure there, and whose time is running."""

    event: Literal["stage"] = "stage"
    name: str
    party: Party
    role: str | None = None  # "new" or "old", of two solutions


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
    doubts: list[str] = []


class Missing(BaseModel):
    """The submission imports a package that is not installed here."""

    event: Literal["missing"] = "missing"
    package: str


class Started(BaseModel):
    """A runner has been put to work. It leads a process group."""

    event: Literal["started"] = "started"
    pid: int
    memory_limit_bytes: int | None


class Timing(BaseModel):
    """Timing begins, with this many of the judge's own processes on the GPU."""

    event: Literal["timing"] = "timing"
    processes: int


class Used(BaseModel):
    """The submission has used this code besides its own."""

    event: Literal["used"] = "used"
    distributions: dict[str, str]  # and their versions
    outside_files: dict[str, str | None]  # that no installed distribution has, and their SHA-256
    shared_modules: list[str]  # of the baseline's libraries


class Interpreted(BaseModel):
    """A kernel has run in Triton's interpreter, so the scored cases are only checked."""

    event: Literal["interpreted"] = "interpreted"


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
    peak_bytes: int | None = None
    rival_peak_bytes: int | None = None
    redraws: int = 0
    measurements: int = 1
    off_clock_ns: float | None = None
    is_charged: bool = False
    noise: str | None = None

    @property
    def is_scorable(self) -> bool:
        """Every output was right, and every sample is there and longer than the fixed cost."""
        is_right = all(check.holds for check in (*self.checks, *self.rival_checks))
        return is_right and min(self.runs_ns + self.rival_runs_ns, default=0) > self.overhead.overhead_ns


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
    | Missing
    | Started
    | Timing
    | Used
    | Interpreted
    | Tested
    | Timed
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
