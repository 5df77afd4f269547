"""`RESULT.json`."""

from typing import Any

from kernelproof.records.base import Baseline, Document, ProtocolId, Record, Sha256, Timestamp


class Search(Record):
    """The full runs that the published code had had, and the speedups of those that got one."""

    runs: int
    scored: int
    disturbed: int = 0  # of those that got a score; they count in the figures below too
    least: float
    median: float
    most: float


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


class Result(Document, ChallengeResult):
    track: str
    protocol: ProtocolId
    judged_by: str
    ast_digest: Sha256
    run_digest: Sha256
    board_digest: Sha256 | None = None  # None before format 3
    baseline: Baseline
    measured_baseline_us: float
    baseline_note: str | None = None
    share_of_floor: float | None
    judge_digest: Sha256 | None = None
    search: Search | None = None
