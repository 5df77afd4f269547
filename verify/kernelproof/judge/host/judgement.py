"""Judges one submission, and writes up the run."""

import os
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from kernelproof.archive import ledger
from kernelproof.errors import InputError
from kernelproof.judge.failed import Failed
from kernelproof.judge.host.conditions import monitoring
from kernelproof.judge.host.digest import judge_digest, source_digests
from kernelproof.judge.host.job import prepared_job
from kernelproof.judge.host.submission import Submission
from kernelproof.judge.host.supervision import Progress, Supervision
from kernelproof.judge.messages import derive_seed, fresh_seed
from kernelproof.judge.plan import Options, Plan, plan
from kernelproof.records.base import FORMAT_VERSION, Failure
from kernelproof.records.board import BoardRecord
from kernelproof.records.files import content_digest
from kernelproof.records.run import Run, Summary
from kernelproof.rules.disturbances import disturbances
from kernelproof.rules.search import attempt_of
from kernelproof.rules.validity import missing_code, record_faults
from kernelproof.solution.equivalence import program_digest
from kernelproof.solution.packed import embed


@dataclass(frozen=True)
class Judgement:
    run: Run
    notices: list[str]
    output: str  # the end of what the worker printed
    outside_imports: dict[str, str | None]  # the SHA-256 of each imported file that is not its own or a library's


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _python_path() -> list[Path]:
    return [Path(os.path.abspath(entry)) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]


def _module_name(file: Path) -> str:
    """Its top-level name, with no folder, which would put the user's paths in the record."""
    roots = [folder for folder in _python_path() if file.is_relative_to(folder)]
    if roots:
        file = Path(file.relative_to(max(roots, key=lambda folder: len(folder.parts))).parts[0])
    return file.parent.name if file.name == "__init__.py" else file.name.partition(".")[0]


def _require_agreeing_board(run: Run, board: BoardRecord) -> None:
    """Whatever else `publish` would hold against a full run that passed, it is the board's doing."""
    if run.mode == "full" and run.summary.speedup:
        for fault in record_faults(board, Run.model_validate_json(run.model_dump_json())):
            raise InputError(f"{board.name} contradicts itself: {fault}")


def with_ledger(judgement: Judgement, submission: Submission) -> Judgement:
    """Notes a full run in this machine's ledger, and gives it the attempts that were there."""
    run = judgement.run
    if run.mode != "full":
        return judgement
    try:
        known = [*(run.earlier_attempts or []), *ledger.note(attempt_of(run, program_digest(submission.solution)))]
    except (OSError, InputError) as error:
        cause = f"{ledger.ledger_path()}: {error.strerror}" if isinstance(error, OSError) else error
        notice = f"The run is in no ledger: {cause}. KERNELPROOF_LEDGER can name another."
        return replace(judgement, notices=[*judgement.notices, notice])
    earlier = [attempt for place, attempt in enumerate(known) if attempt not in known[:place]]
    return replace(judgement, run=run.model_copy(update={"earlier_attempts": earlier}))


def judge(
    submission: Submission, options: Options, progress: Progress = lambda *_: None, cases: Plan | None = None
) -> Judgement:
    """`cases` takes the place of those that the options choose."""
    board, submitted_at, seed = submission.board, now(), fresh_seed(options.seed)
    supervision = Supervision(submission, options, cases or plan(board, options, seed), progress)
    verdict, digest = supervision.verdict, judge_digest(board)
    board_document = verdict.board_record.model_dump(mode="json") | {"sources": source_digests(board)}
    failure: Failure | None = None
    notices: list[str] = []
    if verdict.plan.mode == "full":
        ledger.require_readable()

    with prepared_job(board, [submission], verdict.plan, seed, options) as job:
        try:
            with monitoring() as monitor:
                supervision.run(job, monitor)
        except Failed as failed:
            failure = failed.failure
        is_peer_due = board.times_its_peer and verdict.plan.mode == "full" and not options.skips_peer
        if (options.peer_path or is_peer_due) and verdict.benchmarks and not failure:
            notices += supervision.time_peer(job)
    if judge_digest(board) != digest:
        failure = Failed.invalid("code digest", "the run", "the judge's or the problem's code changed").failure

    ready, bootstrap_seed = verdict.ready, derive_seed(seed, "bootstrap") % 2**32
    run = Run(
        format_version=FORMAT_VERSION,
        problem=board.name,
        protocol=verdict.contest.protocol.id,
        mode=verdict.plan.mode,
        submission_sha256=submission.solution.sha256,
        judge_digest=digest,
        board_digest=content_digest(board_document),
        submitted_at=submitted_at,
        finished_at=now(),
        seed=seed,
        bootstrap_seed=bootstrap_seed,
        setup=ready.setup if ready else {},
        machine=ready.machine if ready else None,
        baseline=ready.rival if ready else None,
        notice=verdict.notice or (ready.notice if ready else None),
        doubts=ready.doubts if ready else [],
        summary=Summary(passed=False) if failure else verdict.summary(bootstrap_seed),
        failure=failure,
        tests=verdict.tests,
        hidden=verdict.hidden,
        probes=verdict.probes,
        benchmarks=verdict.benchmarks,
        baseline_modules_used=sorted(verdict.shared_modules),
        distributions=dict(sorted(verdict.distributions.items())),
        outside_modules=sorted({_module_name(Path(file)) for file in verdict.outside_imports}),
        confinement=job.entrants[0].confinement,
        conditions=monitor.conditions,
        judged_form=submission.solution.form,
        judged=embed(submission.solution),
        board=board_document,
    )
    _require_agreeing_board(run, verdict.board_record)
    notices = [run.notice, *notices] if run.notice else notices
    notices += [f"Warning: {doubt}." for doubt in run.doubts]
    notices += [f"The run was disturbed: {cause}." for cause in disturbances(run)]
    notices += [f"The run cannot be published: {cause}." for cause in missing_code(run)]
    return with_ledger(
        Judgement(run, notices, supervision.output.decode(errors="replace"), verdict.outside_imports), submission
    )
