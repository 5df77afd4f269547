"""The record of an integration audit: a solution in a decode loop."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from kernelproof.records.base import (
    Baseline,
    Conditions,
    Confinement,
    Document,
    Failure,
    Machine,
    Overhead,
    Positive,
    ProtocolId,
    Record,
    Sha256,
    Timestamp,
    require_times,
)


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
        require_times("the loop", self.runs_ns + self.baseline_runs_ns, self.replay_overhead)
        return self


class LoopSummary(Record):
    passed: bool
    speedup: Positive | None = None
    speedup_ci: tuple[float, float] | None = None
    step_ns: Positive | None = None
    baseline_step_ns: Positive | None = None
    drift: float | None = None
    baseline_drift: float | None = None


class Integration(Document):
    problem: str
    protocol: ProtocolId
    submission_sha256: Sha256
    judge_digest: Sha256
    finished_at: Timestamp
    seed: int
    setup: dict[str, Any]
    machine: Machine | None
    baseline: Baseline | None
    conditions: Conditions | None
    confinement: Confinement | None = None
    summary: LoopSummary
    failure: Failure | None
    samples: LoopSamples | None
