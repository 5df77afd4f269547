"""Puts a submission under the guards that work through Python's audit events and its import system."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from kernelproof.judge.guards.files import file_watchers
from kernelproof.judge.guards.frames import frame_watchers
from kernelproof.judge.guards.imports import Imports
from kernelproof.judge.guards.plain_source import source_watchers
from kernelproof.judge.guards.processes import process_watchers
from kernelproof.judge.guards.threads import require_no_busy_thread
from kernelproof.judge.guards.violation import Refuse, Violation
from kernelproof.judge.guards.witness import Arguments, Witness
from kernelproof.judge.messages import Entrant


class Conduct:
    def __init__(
        self,
        entrant: Entrant,
        sources: Sequence[Path],
        packages: Sequence[str],
        refuse: Refuse,
        on_load: Callable[[str], None],
    ) -> None:
        """`packages` are the judge's and the problem's. `on_load` gets each other file whose code is loaded."""
        self.witness, self.refuse, self.busy = Witness(sources), refuse, threading.local()
        self.imports = Imports(self.witness, packages, entrant.shared_modules, refuse)
        self.watchers = (
            process_watchers(self.witness)
            | file_watchers(self.witness, entrant.private_paths)
            | frame_watchers(self.witness)
            | source_watchers(self.witness, on_load)
        )
        sys.addaudithook(self._audit)

    def _audit(self, event: str, arguments: Arguments) -> None:
        if event == "object.__getattr__" and not arguments[1].endswith("_frame"):
            return  # first, since the search for patches raises thousands of these after every call
        if event in self.watchers and not getattr(self.busy, "now", False):
            self.busy.now = True  # looking at frames raises events too
            try:
                if frame := sys._getframe().f_back:
                    self.watchers[event](event, arguments, frame)
            except Violation as violation:
                self.refuse(violation)
            finally:
                self.busy.now = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around every entry into the submission."""
        with self.imports.watched():
            yield
        require_no_busy_thread(self.witness)
