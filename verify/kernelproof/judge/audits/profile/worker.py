"""When each kernel of a replay starts and ends, from CUPTI by way of torch's profiler."""

from collections import defaultdict

from torch.autograd import DeviceType, profiler

from kernelproof.boards.board import Case
from kernelproof.boards.problem import Problem
from kernelproof.errors import InputError
from kernelproof.judge.messages import KernelSpan, Stage, Traced
from kernelproof.judge.protocols.graph import time_case
from kernelproof.judge.protocols.replay import ColdTimer
from kernelproof.judge.protocols.timer import Call
from kernelproof.judge.worker.session import Session


def trace_case(problem: Problem, case: Case, seed: int, call: Call, timer: ColdTimer) -> Traced:
    """Times and checks the case as the judge does, and keeps the replay of median length."""
    with profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True) as profile:
        timed = time_case(problem, case, seed, [call], timer)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    on_gpu = defaultdict(list)
    for event in events:
        if event.device_type() == DeviceType.CUDA:
            on_gpu[event.correlation_id()].append(event)
    launches = [event.correlation_id() for event in events if event.name().startswith("cudaGraphLaunch")]
    replays = []
    for kernels in filter(None, (on_gpu[launch] for launch in launches[-len(timed.runs_ns) :])):
        origin = kernels[0].start_ns()
        replays.append(
            [KernelSpan(name=k.name(), start_ns=k.start_ns() - origin, end_ns=k.end_ns() - origin) for k in kernels]
        )
    if not replays and all(check.holds for check in timed.checks):
        raise InputError("the profiler saw no kernels; CUPTI may be missing, or in use by another tool")
    replays.sort(key=lambda kernels: max(kernel.end_ns for kernel in kernels))
    return Traced(name=case.name, kernels=replays[len(replays) // 2] if replays else [], checks=timed.checks)


def trace_cases(session: Session) -> None:
    session.ready(None)
    contestant, timer = session.prepared(), ColdTimer()
    for case in session.job.scored:
        session.send(Stage(name=case.name, party="submission"))
        session.send(trace_case(session.problem, case, session.seed(case.name), contestant.call, timer))
