"""The eager protocol: plain calls on fresh inputs, from an idle device until it is idle again, by the worker's clock.

Each side has a runner of its own. It is stopped while its inputs are written and while the other side is timed. One
call goes like this:

    runner                                  worker
    gets ready for the call, and replies
                                            stops it, writes the inputs and resumes it
    wakes the device, and marks AWAKE
                                            starts the clock, and marks STARTED
    calls, waits for the device, marks ENDED
                                            stops the clock
    copies the output out, marks HANDED_OVER
                                            stops it, and takes the output
"""

import contextlib
import os
import struct
import sys
from collections.abc import Callable, Iterator
from statistics import median
from time import perf_counter_ns
from typing import Any, Literal

import psutil
import torch

from kernelproof.judge.guards.inputs import Inputs, writable_masks
from kernelproof.judge.guards.memory import span, tensors_in
from kernelproof.judge.guards.violation import Violation
from kernelproof.judge.link.marks import AWAKE, CLEAR, ENDED, HANDED_OVER, STARTED
from kernelproof.judge.link.replies import Done
from kernelproof.judge.link.tensors import place_in
from kernelproof.judge.messages import Entrant
from kernelproof.judge.protocols.timer import Call, Counted, Reading, Side, SideMaker, Timer
from kernelproof.judge.runner import startup
from kernelproof.judge.runner.state import Runner
from kernelproof.judge.worker.machine import synchronize, usable_cores
from kernelproof.judge.worker.remote import Remote
from kernelproof.judge.worker.session import Session
from kernelproof.plugin.board import Case
from kernelproof.plugin.checks import failed
from kernelproof.plugin.problem import Data, Trial
from kernelproof.records.base import Check
from kernelproof.rules.protocols.eager import EAGER

CONTROL_CALLS = 5
THREADS = 2
PARALLEL_ELEMENTS = 2**20  # enough for torch to start its threads
# A side may take longer than the other to wake and to hand over: by this share of that time, and this of its own.
UNTIMED_NOISE, UNTIMED_SHARE = 0.15, 0.03
# The runner's part of a timed call goes round `Connection`, whose methods are slow and could be replaced.
READ, WRITE, GO_ON_BYTES = os.read, os.write, struct.calcsize("!i")
PLAIN_REPLY = struct.pack("!i", len(_PLAIN := Done().model_dump_json().encode())) + _PLAIN


def _start_threads(_: Runner) -> None:
    torch.set_num_threads(THREADS)
    torch.ones(PARALLEL_ELEMENTS)


def _assigned_cores(device: torch.device) -> list[int]:
    """One for each of torch's threads, where there is none to spare. Otherwise Linux chooses.

    The worker is still running when it resumes those threads, so Linux may wake both on the other core. One then spins
    for milliseconds while the other waits, and how often depends on where the other side's threads have run.
    """
    cores = usable_cores()
    return cores if device.type == "cpu" and len(cores) == THREADS and sys.platform == "linux" else []


@contextlib.contextmanager
def _waking_on(cores: list[int]) -> Iterator[None]:
    """The calling thread is not bound for good, since every thread that a submission starts would be bound with it."""
    if not cores:
        yield
        return
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    yield
    os.sched_setaffinity(0, allowed)


def _require_fair_call(runner: Runner, output: Any) -> None:
    if (threads := torch.get_num_threads()) > THREADS:
        raise Violation("threads", f"it gave torch {threads} threads, where the protocol has {THREADS}")
    if not all(torch.equal(span(kept), span(copy)) for kept, copy in runner.kept.get("outputs", ())):
        raise Violation("fresh outputs", "a later call changed an output that it had returned")
    private = (tensor for tensor in tensors_in(output) if tensor.numel() and not place_in(runner.blocks, tensor))
    runner.kept["outputs"] = [(tensor, tensor.clone()) for tensor in private if tensor.is_contiguous()]


def _call(runner: Runner, data: Data, shares_a_core: bool, waking_cores: list[int]) -> Any:
    descriptor, word, on_gpu = runner.connection.fileno(), runner.marks.word, runner.device.type == "cuda"
    wait_for_the_device, offsets = torch._C._cuda_synchronize if on_gpu else lambda: None, list[int]()

    def pause() -> None:
        WRITE(descriptor, PLAIN_REPLY)
        READ(descriptor, GO_ON_BYTES)

    def on_the_workers_clock(call: Callable[[], Any]) -> Any:
        with _waking_on(waking_cores):
            pause()
        if on_gpu:  # the GPU takes a while to switch from the worker's context, which is no part of the call
            torch._C._cuda_sleep(1)
            wait_for_the_device()
        word[0] = AWAKE
        while word[0] < STARTED:
            if shares_a_core:
                os.sched_yield()
        output = call()
        wait_for_the_device()
        word[0] = ENDED
        if shares_a_core:  # the worker has slept, to leave its core to the call
            pause()
        offsets.extend(runner.copy_out(output))
        word[0] = HANDED_OVER
        READ(descriptor, GO_ON_BYTES)
        return output

    output = runner.call(data, around=on_the_workers_clock)
    if runner.contestant:
        _require_fair_call(runner, output)
    return runner.describe(output, offsets)


class EagerSide(Side):
    def __init__(self, remote: Remote, data: Data, is_judged: bool) -> None:
        """A side that is not judged, a baseline or a peer, has only to be right."""
        super().__init__()
        self.remote, self.inputs, self.is_judged = remote, remote.inputs_like(data), is_judged
        self.shares_a_core = len(usable_cores()) <= (THREADS if remote.device.type == "cpu" else 1)

    def load(self, data: Data) -> None:
        self.data = data

    def _timed_call(self) -> Reading:
        remote, shares_a_core = self.remote, self.shares_a_core
        remote.marks.set(CLEAR)
        remote.require_still_stopped()
        remote.send()
        resumed_ns = perf_counter_ns()
        remote.resume()
        start_ns = remote.await_mark(AWAKE, shares_a_core)
        remote.marks.set(STARTED)
        if shares_a_core:
            remote.await_reply()
            end_ns = perf_counter_ns()
            remote.reply()
            remote.send()
        else:
            end_ns = remote.await_mark(ENDED, shares_a_core)
        handed_over_ns = remote.await_mark(HANDED_OVER, shares_a_core)
        remote.stop()
        return Reading(end_ns - start_ns, untimed_ns=(start_ns - resumed_ns) + (handed_over_ns - end_ns))

    def time(self) -> Reading:
        remote = self.remote
        with remote.blame():
            self.inputs.load_scalars(self.data)
            remote.ask(_call, self.inputs.data, self.shares_a_core, _assigned_cores(remote.device)[:1])
            self.inputs.load(self.data)
            synchronize(remote.device)
            reading = self._timed_call()
            outbox, self.after = remote.outbox(), Inputs(self.inputs.data)
            synchronize(remote.device)
            remote.send()
            remote.resume()
            self.answer = remote.output(remote.finish(), outbox)
        self.has_interpreted = remote.has_interpreted
        return reading

    def check(self, trial: Trial) -> list[Check]:
        with self.remote.blame():
            if not self.is_judged:
                return trial.check(self.after.data, self.answer)
            self.inputs.bands.require_untouched()
            checks = trial.check(self.after.checked(trial), self.answer)
        written = [self.inputs.tensors[path] for path in writable_masks(trial.data, trial.writable)]
        written_forms = {(tensor.shape, tensor.stride()) for tensor in written}  # which it may return as they are
        if not all(x.is_contiguous() or (x.shape, x.stride()) in written_forms for x in tensors_in(self.answer)):
            checks.append(failed("an output is not contiguous"))
        return checks

    def control_ns(self, data: Data) -> float:
        """The least, because the host's other work only ever adds to a time."""
        self.load(data)
        return min(self.time().ns for _ in range(CONTROL_CALLS))


def _untimed_ns(side: Side) -> float:
    """By how much its median would grow if the clock ran for as long as it was awake."""
    return median(own.ns + own.untimed_ns for own in side.readings) - median(own.ns for own in side.readings)


class EagerTimer(Timer):
    protocol = EAGER
    checked_calls = warm_up_calls = 10

    def __init__(self, _: torch.device) -> None:
        torch.set_num_threads(1)  # a second thread would go on spinning, on a core that the timed side needs

    def equip(self, remote: Remote) -> None:
        remote.ask(_start_threads)
        if cores := _assigned_cores(remote.device):
            for thread in {thread.id for thread in psutil.Process(remote.pid).threads()} - {remote.pid}:
                os.sched_setaffinity(thread, cores[1:])

    def contestant(self, session: Session, entrant: Entrant, role: str | None = None) -> Remote:
        return session.prepared(entrant, self.equip, role)

    def side(self, contestant: Remote, data: Data) -> Side:
        return EagerSide(contestant, data, is_judged=True)

    def rival(self, session: Session, role: Literal["baseline", "peer"], call: Call) -> SideMaker:
        self.equip(remote := session.rival_runner(role))

        def side(case: Case, data: Data) -> Side | None:
            has_answered = remote.ask(startup.warm_up_rival, case, session.seed("warm-up"))
            return EagerSide(remote, data, is_judged=False) if has_answered or role == "baseline" else None

        return side

    def samples(self, side: Side, other: Side | None) -> Counted:
        """A side can see its inputs only once it is resumed, so work that it keeps off the clock shows beside it."""
        times = [reading.ns for reading in side.readings]
        if not (other and isinstance(side, EagerSide) and side.is_judged):
            return Counted(times)
        margin_ns = UNTIMED_NOISE * _untimed_ns(other) + UNTIMED_SHARE * median(times)
        off_clock_ns = _untimed_ns(side) - _untimed_ns(other)
        if off_clock_ns <= margin_ns:
            return Counted(times, off_clock_ns)
        return Counted([ns + round(off_clock_ns) for ns in times], off_clock_ns, is_charged=True)


TIMER = EagerTimer
