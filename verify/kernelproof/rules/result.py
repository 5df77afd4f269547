"""`RESULT.json` follows wholly from a run, so an audit can rebuild it and compare every field."""

import statistics
from collections.abc import Sequence

from kernelproof.records.base import FORMAT_VERSION
from kernelproof.records.board import BoardRecord
from kernelproof.records.result import ChallengeResult, Result, Search
from kernelproof.records.run import Benchmark, Run
from kernelproof.records.stored import Stored
from kernelproof.rules.contest import Contest

JUDGED_BY = "self-judged by kernelproof under the challenge's protocol"
UNOFFICIAL = "self-judged by kernelproof, on a board with no official baseline"


def _rounded(value: float) -> float:
    """Few enough digits that changing any one of them gives another float."""
    return float(f"{value:.13g}")


def share_of_floor(benchmarks: Sequence[Benchmark], is_a_sum: bool) -> float | None:
    """The score as a share of what kernels running exactly at their floors would score."""
    loads: dict[str, list[Benchmark]] = {}
    for benchmark in benchmarks:
        loads.setdefault("" if is_a_sum else benchmark.case.load, []).append(benchmark)
    shares = [
        sum(b.case.weight * (b.speed_of_light_ns or 0) for b in cases) / sum(b.case.weight * b.median_ns for b in cases)
        for cases in loads.values()
    ]
    return round(statistics.geometric_mean(shares), 4) if all(shares) else None


def cautious_share(result: ChallengeResult) -> float:
    """What is left of a speedup once the official baseline's total stands for a slower one that was measured."""
    if isinstance(result, Result) and result.judged_by != UNOFFICIAL and result.baseline_us > 0:
        return result.baseline_us / max(result.baseline_us, result.measured_baseline_us)
    return 1


def derive_result(
    board: Stored[BoardRecord],
    run: Run,
    run_digest: str,
    program: str,
    team: str,
    baseline_note: str | None,
    search: Search | None,
) -> Result:
    """`program` is the judged solution's `program_digest`."""
    contest = Contest.of(board.record, run)
    summary = run.summary
    if not (run.baseline and summary.speedup and summary.speedup_ci and summary.score_us):
        raise ValueError("only a scored run has a result")
    return Result(
        problem=board.record.name,
        team=team,
        gpu=contest.track.label,
        track=contest.track.name,
        protocol=run.protocol,
        status="done",
        passed=summary.passed,
        speedup=_rounded(summary.speedup),
        speedup_ci95=(_rounded(summary.speedup_ci[0]), _rounded(summary.speedup_ci[1])),
        score_us=_rounded(summary.score_us),
        baseline_us=contest.official_us or _rounded(summary.measured_baseline_us or 0),
        submitted_at=run.submitted_at,
        finished_at=run.finished_at,
        submission_sha256=run.submission_sha256,
        format_version=FORMAT_VERSION,
        judged_by=JUDGED_BY if contest.official_us else UNOFFICIAL,
        ast_digest=program,
        run_digest=run_digest,
        board_digest=board.digest,
        baseline=run.baseline,
        measured_baseline_us=round(summary.measured_baseline_us or 0, 1),
        baseline_note=baseline_note,
        share_of_floor=share_of_floor(run.benchmarks, contest.protocol.sums_the_loads),
        judge_digest=run.judge_digest,
        search=search,
    )
