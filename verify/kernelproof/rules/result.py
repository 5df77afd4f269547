"""`RESULT.json` follows wholly from a run, so an audit can rebuild it and compare every field."""

from kernelproof.boards.board import Board
from kernelproof.records.base import FORMAT_VERSION
from kernelproof.records.result import Result, Search
from kernelproof.records.run import Run
from kernelproof.rules.validity import share_of_floor
from kernelproof.solution.equivalence import ast_digest

JUDGED_BY = "self-judged by kernelproof under the challenge's protocol"
UNOFFICIAL = "self-judged by kernelproof, on a board with no official baseline"


def _rounded(value: float) -> float:
    """Few enough digits that changing any one of them gives another float."""
    return float(f"{value:.13g}")


def derive_result(
    board: Board, run: Run, run_digest: str, judged: bytes, team: str, baseline_note: str | None, search: Search | None
) -> Result:
    summary = run.summary
    if not (run.baseline and summary.speedup and summary.speedup_ci and summary.score_us):
        raise ValueError("only a scored run has a result")
    return Result(
        problem=board.name,
        team=team,
        gpu="H200",
        status="done",
        passed=summary.passed,
        speedup=_rounded(summary.speedup),
        speedup_ci95=(_rounded(summary.speedup_ci[0]), _rounded(summary.speedup_ci[1])),
        score_us=_rounded(summary.score_us),
        baseline_us=board.baseline_us or _rounded(summary.measured_baseline_us or 0),
        submitted_at=run.submitted_at,
        finished_at=run.finished_at,
        submission_sha256=run.submission_sha256,
        format_version=FORMAT_VERSION,
        judged_by=JUDGED_BY if board.baseline_us else UNOFFICIAL,
        ast_digest=ast_digest(judged),
        run_digest=run_digest,
        baseline=run.baseline,
        measured_baseline_us=round(summary.measured_baseline_us or 0, 1),
        baseline_note=baseline_note,
        share_of_floor=round(share_of_floor(run.benchmarks), 4),
        judge_digest=run.judge_digest,
        search=search,
    )
