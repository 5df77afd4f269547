"""Runs a submission in its board's decode loop, and writes up the integration audit."""

from kernelproof.errors import InputError
from kernelproof.judge.failed import Failed
from kernelproof.judge.host.conditions import monitoring
from kernelproof.judge.host.digest import judge_digest
from kernelproof.judge.host.job import prepared_job
from kernelproof.judge.host.judgement import now
from kernelproof.judge.host.process import start_worker
from kernelproof.judge.host.submission import Submission
from kernelproof.judge.host.supervision import events_of
from kernelproof.judge.messages import Looped, Ready, Timing, derive_seed, fresh_seed
from kernelproof.judge.plan import Options, Plan
from kernelproof.plugin.board import Board
from kernelproof.records.base import FORMAT_VERSION, Failure
from kernelproof.records.integration import Integration, LoopSamples
from kernelproof.rules.integration import summarise_loop
from kernelproof.rules.protocols.graph import GRAPH

TASK = "kernelproof.judge.audits.decode_loop.worker:loop_beside_the_baseline"


def require_loop(board: Board) -> str:
    if board.decode_loop is None:
        raise InputError(f"{board.name} has no decode loop to be integrated in")
    return board.decode_loop


def integrate(submission: Submission, options: Options) -> Integration:
    board, seed = submission.board, fresh_seed(options.seed)
    ready: Ready | None = None
    samples: LoopSamples | None = None
    failure: Failure | None = None
    # The submission's runner builds the layers too, from a seed that does not give the steps' tokens away.
    changes = {"task": TASK, "problem": require_loop(board), "weights_seed": derive_seed(seed, "weights")}
    with prepared_job(board, [submission], Plan("partial"), seed, options) as job, monitoring() as monitor:
        try:
            with start_worker(job.model_copy(update=changes)) as worker:
                for event in events_of(worker, submission, board.time_limit_s):
                    match event:
                        case Ready():
                            ready = event
                        case Timing(processes=processes) if ready:
                            monitor.start(ready.machine.gpu_uuid, processes)
                        case Looped():
                            samples = LoopSamples(
                                replay_overhead=event.overhead, **event.model_dump(exclude={"overhead"})
                            )
        except Failed as failed:
            samples, failure = None, failed.failure
    return Integration(
        format_version=FORMAT_VERSION,
        problem=board.name,
        protocol=GRAPH.id,
        submission_sha256=submission.solution.sha256,
        judge_digest=judge_digest(board, TASK, require_loop(board)),
        finished_at=now(),
        seed=seed,
        setup=ready.setup if ready else {},
        machine=ready.machine if ready else None,
        baseline=ready.rival if ready else None,
        conditions=monitor.conditions,
        confinement=job.entrants[0].confinement,
        summary=summarise_loop(samples),
        failure=failure,
        samples=samples,
    )
