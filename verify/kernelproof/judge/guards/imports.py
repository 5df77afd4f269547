"""A submission cannot find the judge or the reference by name. Its use of the baseline's libraries is noted."""

import contextlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType

from kernelproof.judge.guards.violation import Refuse, Violation
from kernelproof.judge.guards.witness import Witness, is_within
from kernelproof.solution.sources import imported_modules


class Imports(importlib.abc.Loader):
    """A finder that comes first while the submission runs."""

    def __init__(self, witness: Witness, private: Sequence[str], shared: Sequence[str], refuse: Refuse) -> None:
        self.private, self.shared, self.refuse = private, shared, refuse
        self.named = {name for tree in witness.trees.values() for name in imported_modules(tree)}
        self.packages_used: set[str] = set()
        self.hidden: dict[str, ModuleType] = {}

    @property
    def shared_modules_used(self) -> set[str]:
        """The packages that it has imported, by whatever means, and the modules in them that its sources name."""
        named = {name for name in self.named if name.partition(".")[0] in self.packages_used and name in sys.modules}
        return self.packages_used | named

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if is_within(name, self.private):
            self.refuse(Violation("imports", f"it imported {name}"))
        return importlib.machinery.ModuleSpec(name, self) if name in self.hidden and name in self.shared else None

    def exec_module(self, module: ModuleType) -> None:
        """Hands over the package that is loaded already. A second copy would register its operators again."""
        sys.modules.update({name: own for name, own in self.hidden.items() if is_within(name, [module.__name__])})

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        packages = {"__main__", *self.private, *self.shared} - self.packages_used
        self.hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}
        sys.modules["__main__"] = ModuleType("__main__")
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
            self.packages_used.update(name for name in self.shared if name in sys.modules)
            sys.modules.update(self.hidden)
