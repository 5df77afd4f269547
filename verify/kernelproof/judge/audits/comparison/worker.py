"""Keeps two solutions in one process, whose modules may have the same names, and times them in turns."""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torch._library.custom_ops import OPDEFS

from kernelproof.boards.problem import Data
from kernelproof.errors import InputError
from kernelproof.judge.messages import Event, Job, Raised, Stage
from kernelproof.judge.worker.contestant import Contestant
from kernelproof.judge.worker.session import Session
from kernelproof.solution.sources import top_level_modules


class Isolated:
    """A solution whose modules are importable only while it runs. A failure in it names its role."""

    def __init__(self, role: str, job: Job, session: Session) -> None:
        self.role, self.job, self.session, self.stage = role, job, session, "import"
        self.names = {job.submission.stem, *(name for _, name in top_level_modules(job.sources, job.import_paths))}
        self.modules: dict[str, ModuleType] = {}
        self._announce()
        with self._present():
            self.contestant = Contestant(job, session.problem, session.device, self._send)
            if session.problem.weights is not None:
                self.stage = "prepare"
                self.contestant.prepare(session.problem.weights)

    def _announce(self) -> None:
        self.session.send(Stage(name=f"{self.stage}, in the {self.role} solution", party="submission"))

    def _send(self, event: Event) -> None:
        if isinstance(event, Raised):
            self._announce()
        self.session.send(event)

    @contextlib.contextmanager
    def _present(self) -> Iterator[None]:
        path = sys.path[:]
        sys.path[:0] = map(str, self.job.import_paths)
        sys.modules.update(self.modules)
        try:
            yield
        except InputError as error:
            raise InputError(f"the {self.role} solution: {error}") from None
        except BaseException:
            self._announce()
            raise
        finally:
            sys.path[:] = path
            own = [name for name in list(sys.modules) if name.partition(".")[0] in self.names]
            self.modules = {name: sys.modules.pop(name) for name in own}

    def call(self, data: Data, **options: Any) -> Any:
        with self._present():
            return self.contestant.call(data, **options)

    def require_no_traces(self) -> None:
        with self._present():
            self.contestant.require_no_traces()


def _require_own_operators(before: dict[str, object]) -> None:
    """Torch keeps only the later of two operators of one name, so both sides would run the same code."""
    for name, definition in before.items():
        if OPDEFS.get(name) is not definition:
            raise InputError(f"both solutions define the operator {name}; rename it in one of them")


def time_both(session: Session) -> None:
    assert session.job.against
    session.ready(None)
    timer, new = session.timer(), Isolated("new", session.job, session)
    operators: dict[str, object] = dict(OPDEFS)
    old = Isolated("old", session.job.against, session)
    for case in session.job.scored:
        new.stage = old.stage = case.name
        session.send(Stage(name=case.name, party="submission"))
        timed = timer.time_pair(session.problem, case, session.seed(case.name), new.call, old.call)
        new.require_no_traces()
        old.require_no_traces()
        _require_own_operators(operators)
        session.send(timed)
