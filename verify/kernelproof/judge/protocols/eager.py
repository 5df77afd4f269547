"""The eager protocol: plain calls on fresh inputs, by the host's clock, from an idle device until it is idle again."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter_ns
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kernelproof.boards.board import Case, Work
from kernelproof.boards.compare import failed
from kernelproof.boards.problem import Data, Problem, Trial
from kernelproof.judge.guards.inputs import Inputs, writable_masks
from kernelproof.judge.guards.memory import span, tensors_in
from kernelproof.judge.guards.violation import Violation
from kernelproof.judge.messages import Timed, derive_seed
from kernelproof.judge.protocols.timer import Call, WorstChecks, control_data, timed_case
from kernelproof.judge.worker.contestant import Contestant
from kernelproof.records.base import Overhead

CHECKED_CALLS = WARM_UP_CALLS = 10
CONTROL_CALLS = 20
THREADS = 2
# Bound before the submission is there, whose patch of one could undo itself before anybody looks.
CLONE, WAIT_FOR_THE_GPU = torch._C.TensorBase.clone, getattr(torch._C, "_cuda_synchronize", lambda: None)


class Stopwatch:
    """Times one call, and keeps its output as it was when the clock stopped."""

    def __init__(self, device: torch.device) -> None:
        self.wait = WAIT_FOR_THE_GPU if device.type == "cuda" else lambda: None
        self.ns = self.threads = 0
        self.answer: Any = None

    def __call__(self, call: Callable[[], Any]) -> Any:
        self.wait()
        start = perf_counter_ns()
        output = call()
        self.wait()
        self.ns = perf_counter_ns() - start
        with torch._C.DisableTorchFunction():
            self.answer, self.threads = tree_map_only(torch.Tensor, CLONE, output), torch.get_num_threads()
        return output


@dataclass
class Side:
    """A baseline or a peer, which has only to be right."""

    call: Callable[..., Any]
    stopwatch: Stopwatch
    runs_ns: list[int] = field(default_factory=list)
    worst: WorstChecks = field(default_factory=WorstChecks)

    def run(self, trial: Trial) -> Data:
        """Gives its inputs as they are afterwards."""
        self.stopwatch(functools.partial(self.call, data := Inputs(trial.data).data))
        return data


@dataclass
class JudgedSide(Side):
    earlier: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)  # the last outputs, and copies

    def run(self, trial: Trial) -> Data:
        inputs = Inputs(trial.data)
        output = self.call(inputs.data, around=self.stopwatch)
        if self.stopwatch.threads > THREADS:
            raise Violation(
                "threads", f"it gave torch {self.stopwatch.threads} threads, where the protocol has {THREADS}"
            )
        if not all(torch.equal(span(kept), span(copy)) for kept, copy in self.earlier):
            raise Violation("fresh outputs", "a later call changed an output that it had returned")
        pairs = zip(tensors_in(output), tensors_in(self.stopwatch.answer), strict=True)
        given = {inputs.tensors[path].data_ptr() for path in writable_masks(trial.data, trial.writable)}
        self.earlier = [(own, copy) for own, copy in pairs if own.data_ptr() not in given]
        if not all(own.is_contiguous() for own, _ in self.earlier):
            self.worst.add([failed("an output is not contiguous")])
        return inputs.checked(trial)


def _alternate(problem: Problem, case: Case, seed: int, sides: Sequence[Side]) -> list[Work]:
    needed = []
    for repetition in range(-CHECKED_CALLS - WARM_UP_CALLS, case.repetitions):
        trial = problem.draw(case, derive_seed(seed, repetition))
        needed.append(trial.work)
        called = [(side, side.run(trial)) for side in (sides if repetition % 2 else sides[::-1])]
        for side, after in called:
            if repetition >= 0:
                side.runs_ns.append(side.stopwatch.ns)
            if not -WARM_UP_CALLS <= repetition < 0:
                side.worst.add(trial.check(after, side.stopwatch.answer))
        if not all(side.worst.hold for side in sides):
            break
    return needed


class EagerTimer:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        torch.set_num_threads(THREADS)

    def control_ns(self, baseline: Call, data: Data) -> float:
        """The least, because the host's other work only ever adds to a time."""
        stopwatch, times = Stopwatch(self.device), []
        for _ in range(CONTROL_CALLS):
            stopwatch(functools.partial(baseline, Inputs(data).data))
            times.append(stopwatch.ns)
        return min(times)

    def time_submission(
        self, problem: Problem, case: Case, seed: int, contestant: Contestant, baseline: Call | None
    ) -> Timed:
        sides: list[Side] = [JudgedSide(contestant.call, Stopwatch(self.device))]
        sides += [Side(baseline, Stopwatch(self.device))] if baseline else []
        needed = _alternate(problem, case, seed, sides)
        beside_ns = self.control_ns(baseline, control_data(problem, case, seed)) if baseline else None
        return timed_case(case, seed, sides, needed, Overhead(overhead_ns=0), beside_ns)

    def time_pair(self, problem: Problem, case: Case, seed: int, new: Call, old: Call) -> Timed:
        sides = [JudgedSide(call, Stopwatch(self.device)) for call in (new, old)]
        return timed_case(case, seed, sides, _alternate(problem, case, seed, sides), Overhead(overhead_ns=0), None)

    def time_peer(self, problem: Problem, case: Case, seed: int, peer: Call) -> Timed:
        sides = [Side(peer, Stopwatch(self.device))]
        return timed_case(case, seed, sides, _alternate(problem, case, seed, sides), Overhead(overhead_ns=0), None)


TIMER = EagerTimer
