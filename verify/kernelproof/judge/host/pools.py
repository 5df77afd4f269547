"""Many submissions on many GPUs: each job has a whole GPU to itself, on this machine or in a Ray cluster."""

import contextlib
import dataclasses
import os
import queue
import socket
import sys
from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

from kernelproof.errors import InputError
from kernelproof.judge.gpus import gpu_uuids
from kernelproof.judge.host.judgement import Judgement, judge, with_ledger
from kernelproof.judge.host.submission import Submission
from kernelproof.judge.host.threads import side_by_side
from kernelproof.judge.plan import Options
from kernelproof.plugin.board import Board
from kernelproof.plugin.registry import find_board
from kernelproof.solution.sources import Solution

RAY_RETRIES = 3  # of a job whose Ray worker or node is lost
RAY_CONNECT_S = 10
Judged = tuple[Submission, Judgement | InputError]


def local_gpus() -> list[str | None]:
    """As CUDA_VISIBLE_DEVICES names them. With none, one worker is left to say what is missing."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        visible = ",".join(gpu_uuids())
    return [name.strip() for name in visible.split(",") if name.strip()] or [None]


def _judged_or_refused(submission: Submission, options: Options) -> Judgement | InputError:
    """What is wrong with one file must not stop the others. What is wrong with the machine stops them all."""
    try:
        return judge(submission, options)
    except InputError as error:
        if str(error).startswith(f"{submission.path}: "):
            return error
        raise


def judge_here(submissions: Sequence[Submission], options: Options) -> Iterator[Judged]:
    idle: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    for gpu in [None] if options.on_cpu else local_gpus():
        idle.put(gpu)

    def on_an_idle_gpu(submission: Submission) -> Judged:
        gpu = idle.get()
        try:
            return submission, _judged_or_refused(submission, dataclasses.replace(options, gpu=gpu))
        finally:
            idle.put(gpu)

    return side_by_side(on_an_idle_gpu, submissions, idle.qsize())


def _sent_form(board: Board) -> Board | str:
    """A board that is installed goes to Ray as its name."""
    return board if board.origin else board.name


def _ray_job(solution: Solution, board: Board | str, options: Options) -> Judgement | InputError:
    """Ray has set CUDA_VISIBLE_DEVICES to this job's GPU."""
    return _judged_or_refused(Submission(solution, find_board(board) if isinstance(board, str) else board), options)


def _knock(address: str) -> None:
    """Ray itself would keep trying a dead address for minutes, deaf to Ctrl-C."""
    where = urlsplit(address if "://" in address else f"//{address}")
    if where.port:
        socket.create_connection((where.hostname, where.port), timeout=RAY_CONNECT_S).close()


def _judged_on_ray(submissions: Sequence[Submission], options: Options, address: str) -> Iterator[Judged]:
    try:
        import ray
    except ImportError:
        raise InputError('--ray needs Ray: run `pip install ".[ray]"` in the kernelproof checkout') from None
    try:
        _knock(address)
        ray.init(address, log_to_driver=False, logging_level="ERROR")
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{address}: no Ray cluster answers: {str(error).strip().splitlines()[0]}") from None
    try:
        if not options.on_cpu and not ray.cluster_resources().get("GPU"):
            raise InputError(f"{address}: the cluster has no GPU; `--device cpu` checks submissions without one")
        job = ray.remote(num_cpus=1, num_gpus=0 if options.on_cpu else 1, max_retries=RAY_RETRIES)(_ray_job)
        pending = {
            job.remote(submission.solution, _sent_form(submission.board), options): submission
            for submission in submissions
        }
        while pending:
            for finished in ray.wait(list(pending), timeout=1)[0]:
                submission = pending.pop(finished)
                try:
                    yield submission, ray.get(finished)
                except ray.exceptions.RayTaskError as error:
                    raise InputError(f"{address}: a node could not judge {submission.path}: {error.cause}") from None
                except ray.exceptions.RayError:
                    yield submission, InputError(f"{submission.path}: its Ray worker was lost {RAY_RETRIES + 1} times")
    finally:
        ray.shutdown()


def judge_on_ray(submissions: Sequence[Submission], options: Options, address: str) -> Iterator[Judged]:
    with contextlib.redirect_stdout(sys.stderr):  # Ray prints its news, which would spoil the JSON
        for submission, outcome in _judged_on_ray(submissions, options, address):
            # The nodes have ledgers of their own, but publishing happens here.
            yield submission, with_ledger(outcome, submission) if isinstance(outcome, Judgement) else outcome
