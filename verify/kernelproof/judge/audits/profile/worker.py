"""When each kernel of a replay starts and ends, from CUPTI by way of torch's profiler."""

import itertools
from collections import defaultdict
from typing import Any

from pydantic import TypeAdapter
from torch.autograd import DeviceType, profiler

from kernelproof.errors import InputError
from kernelproof.judge.messages import KernelSpan, Traced
from kernelproof.judge.protocols.graph import GraphTimer
from kernelproof.judge.protocols.timer import control_data, time_case
from kernelproof.judge.runner.state import Runner
from kernelproof.judge.worker.remote import Remote
from kernelproof.judge.worker.session import Session
from kernelproof.plugin.board import Case

REPLAYS = TypeAdapter(list[list[KernelSpan]])


def _start_tracing(runner: Runner) -> None:
    runner.kept["profile"] = profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True).__enter__()


def _traced_replays(runner: Runner, count: int) -> Any:
    (profile := runner.kept.pop("profile")).__exit__(None, None, None)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    on_gpu = defaultdict(list)
    for event in events:
        if event.device_type() == DeviceType.CUDA:
            on_gpu[event.correlation_id()].append(event)
    # The profiler lists torch's launches of graphs but not the replayer's own, each of which follows the timer's three.
    launches = [event.correlation_id() for event in events if event.name().startswith("cudaGraphLaunch")]
    following = dict(itertools.pairwise(on_gpu))
    replays = []
    for kernels in (on_gpu[following[launch]] for launch in launches[::-3][:count] if launch in following):
        origin = kernels[0].start_ns()
        replays.append(
            [KernelSpan(name=k.name(), start_ns=k.start_ns() - origin, end_ns=k.end_ns() - origin) for k in kernels]
        )
    return REPLAYS.dump_python(replays)


def trace_case(session: Session, case: Case, contestant: Remote, timer: GraphTimer) -> Traced:
    """Replays and checks the case as the judge does, and keeps the replay of median length."""
    seed = session.seed(case.name)
    replayer = timer.replayers[contestant].remote
    replayer.ask(_start_tracing)
    side = timer.side(contestant, control_data(session.problem, case, seed))
    timed = time_case(session.problem, case, seed, [side], timer)
    replays = REPLAYS.validate_python(replayer.ask(_traced_replays, len(side.readings)))
    if not replays and all(check.holds for check in timed.checks):
        raise InputError("the profiler saw no kernels; CUPTI may be missing, or in use by another tool")
    replays.sort(key=lambda kernels: max(kernel.end_ns for kernel in kernels))
    return Traced(name=case.name, kernels=replays[len(replays) // 2] if replays else [], checks=timed.checks)


def trace_cases(session: Session) -> None:
    session.ready(None)
    timer = GraphTimer(session.device)
    contestant = timer.contestant(session, session.job.entrants[0])
    for case in session.job.scored:
        session.begin(case.name)
        session.send(trace_case(session, case, contestant, timer))
