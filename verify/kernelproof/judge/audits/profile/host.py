"""Runs a submission in a worker, to trace its replays instead of scoring them."""

import dataclasses
from dataclasses import dataclass, field

from kernelproof.errors import InputError
from kernelproof.judge.failed import Failed
from kernelproof.judge.host.job import prepared_job
from kernelproof.judge.host.process import start_worker
from kernelproof.judge.host.submission import Submission
from kernelproof.judge.host.supervision import events_of
from kernelproof.judge.host.verdict import require_right
from kernelproof.judge.messages import Ready, Traced, fresh_seed
from kernelproof.judge.plan import Options, Plan, plan
from kernelproof.records.base import Failure

TASK = "kernelproof.judge.audits.profile.worker:trace_cases"
TRACED_REPETITIONS = 9


@dataclass
class Profile:
    seed: int
    gpu: str | None = None
    traces: list[Traced] = field(default_factory=list)
    failure: Failure | None = None


def profile(submission: Submission, cases: tuple[str, ...], seed: int | None, sandbox: bool) -> Profile:
    board = submission.board
    chosen = plan(board, Options(cases=cases))
    if not chosen.scored:
        raise InputError(f"only scored cases can be profiled: {', '.join(case.name for case in board.scored)}")
    scored = [dataclasses.replace(case, repetitions=TRACED_REPETITIONS) for case in chosen.scored]
    found = Profile(fresh_seed(seed))
    with prepared_job(
        board, [submission], Plan(chosen.mode, scored=scored), found.seed, Options(sandbox=sandbox)
    ) as job:
        try:
            with start_worker(job.model_copy(update={"task": TASK})) as worker:
                for event in events_of(worker, submission, board.time_limit_s):
                    if isinstance(event, Ready):
                        found.gpu = event.machine.gpu
                    elif isinstance(event, Traced):
                        require_right(event.name, event.checks, [])
                        found.traces.append(event)
        except Failed as failed:
            found.failure = failed.failure
    return found
