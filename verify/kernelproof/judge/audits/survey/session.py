"""A worker's two tasks: to compile a subject's cases, and to time them."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator

import torch

from kernelproof.judge.audits.survey.messages import Doing, Surveyed, Task, described
from kernelproof.judge.audits.survey.operators.comparison import Comparison
from kernelproof.judge.audits.survey.operators.table import OPERATORS
from kernelproof.judge.audits.survey.stopwatch import FailedCapture, Stopwatch, WrongAnswer
from kernelproof.judge.audits.survey.subjects import Load, has_words
from kernelproof.judge.messages import derive_seed
from kernelproof.judge.runner.compile_pool import compiling_in_parallel
from kernelproof.judge.worker.machine import fingerprint, synchronize
from kernelproof.plugin.problem import NotInstalled
from kernelproof.records.survey import OURS, Cause, Measurement, Mode, PeerMeasurement, SurveyCase, Untimed
from kernelproof.rules.survey import floor_ns


def _cause(error: Exception, side: str) -> tuple[Cause, str]:
    if isinstance(error, NotInstalled | WrongAnswer):
        return "missing" if isinstance(error, NotInstalled) else "wrong", str(error)
    # The library's checks of its arguments are all in its public layer.
    origin = traceback.extract_tb(error.__traceback__)[-1].filename
    is_refusal = side == OURS and isinstance(error, ValueError) and f"/{OURS}/api/" in origin
    return "refused" if is_refusal else "error", described(error)


def _excuse(task: Task, load: Load, peer: str) -> tuple[Cause, str] | None:
    if has_words(f"{peer} {task.subject.label_of(load)}", task.without):
        return "left out", "by --without"
    return task.lost_peers.get(peer)


class Session:
    def __init__(self, device: torch.device, send: Callable[[object], None]) -> None:
        self.device, self.send, self.machine = device, send, fingerprint(device)

    @functools.cached_property
    def stopwatch(self) -> Stopwatch:
        """Made on this worker's first turn, since it measures a replay's fixed cost."""
        return Stopwatch(self.device)

    @contextlib.contextmanager
    def _attempt(self, task: Task, load: Load, side: str, untimed: list[Untimed]) -> Iterator[None]:
        """Notes an error in `untimed`. One that has spoiled the GPU's context is raised, and ends the worker."""
        self.send(Doing(load, side))
        try:
            yield
            synchronize(self.device)
        except FailedCapture:
            raise
        except Exception as error:
            if not isinstance(error, NotInstalled):
                print(f"{side} in {task.subject.label_of(load)}:", traceback.format_exc())
            synchronize(self.device)
            untimed.append(task.untimed(load, side, *_cause(error, side)))

    def _drawing(self, task: Task) -> Callable[[Load], Comparison]:
        subject = task.subject
        operator = functools.cache(lambda: OPERATORS[subject.operator](subject, self.device, task.seed))
        return lambda load: operator().draw(load, derive_seed(task.seed, subject.label_of(load)))

    def compile(self, task: Task) -> None:
        """An error is not reported. It comes again on this worker's turn, unless the crowded GPU was its cause."""
        draw, comparisons, calls = self._drawing(task), {}, {}
        for load in task.subject.loads:
            with self._attempt(task, load, OURS, []):
                comparisons[load] = draw(load)
                calls[load] = comparisons[load].ours()
        with compiling_in_parallel() if self.device.type == "cuda" else contextlib.nullcontext():
            for load, call in calls.items():
                with self._attempt(task, load, OURS, []):
                    call()
        for load, call in calls.items():
            with self._attempt(task, load, OURS, []):
                call()
            for peer, prepare in comparisons[load].peers.items():
                if not _excuse(task, load, peer):
                    with self._attempt(task, load, peer, []):
                        prepare()()
            torch.cuda.empty_cache()

    def _cases(
        self, task: Task, load: Load, comparison: Comparison, sides: dict[str, dict[Mode, Measurement]]
    ) -> Iterator[SurveyCase]:
        for mode, ours in sides[OURS].items():
            peers = [PeerMeasurement(name=side, **dict(own[mode])) for side, own in sides.items() if side != OURS]
            peers.sort(key=lambda peer: peer.median_ns)
            yield SurveyCase(
                **dict(ours),
                operator=task.subject.operator,
                name=task.subject.name_of(load),
                mode=mode,
                tokens=load.tokens,
                is_drawn=task.subject.is_drawn,
                bytes=comparison.work.bytes,
                flops=comparison.work.flops,
                floor_ns=floor_ns(self.machine.track, comparison.work.bytes, comparison.work.flops),
                peer=peers[0] if peers else None,
                slower_peers=peers[1:],
            )

    def _survey(self, task: Task, load: Load, draw: Callable[[Load], Comparison]) -> Surveyed:
        untimed: list[Untimed] = []
        with self._attempt(task, load, OURS, untimed):
            comparison = draw(load)
        if untimed:
            return Surveyed(load, [], untimed)
        sides = {}
        # Ours is last, so that no peer meets a GPU that it has heated.
        for side, prepare in (comparison.peers | {OURS: comparison.ours}).items():
            if side != OURS and (excuse := _excuse(task, load, side)):
                untimed.append(task.untimed(load, side, *excuse))
                continue
            with self._attempt(task, load, side, untimed):
                sides[side] = self.stopwatch.measure(prepare(), comparison)
        return Surveyed(load, list(self._cases(task, load, comparison, sides)) if OURS in sides else [], untimed)

    def time(self, task: Task) -> None:
        draw = self._drawing(task)
        for load in task.subject.loads:
            self.send(self._survey(task, load, draw))
