"""A submission in its runner. Every entry into its code passes through here, and is watched.

These guards name a cheat. Native code can get round them, and then meets the sandbox and the worker's own checks.
"""

import contextlib
import functools
import importlib.util
import operator
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves

from kernelproof.errors import InputError
from kernelproof.judge.guards.conduct import Conduct
from kernelproof.judge.guards.l2 import persisting_l2_bytes
from kernelproof.judge.guards.memory import GuardedAllocations, checksum, cloned, tensors_in
from kernelproof.judge.guards.patches import Snapshot
from kernelproof.judge.guards.threads import await_threads
from kernelproof.judge.guards.violation import Violation
from kernelproof.judge.guards.witness import is_within
from kernelproof.judge.link.replies import Loaded, Reply, Stopped
from kernelproof.judge.messages import Entrant, Raised
from kernelproof.judge.worker.machine import synchronize
from kernelproof.plugin.problem import Data, NotInstalled, Weights
from kernelproof.shipped.challenge import sglang_kernels
from kernelproof.solution.sources import top_level_modules


def _new_module(name: str, file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec
    sys.modules[name] = importlib.util.module_from_spec(spec)
    return sys.modules[name]


def _execute(module: ModuleType) -> None:
    """Not through `importlib`, whose imports from outside the path count as generated code."""
    file = str(module.__file__)
    exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(module))


def _load_shared_modules(entrant: Entrant, device: torch.device) -> None:
    """Those of the baseline's libraries that the solution names, so that the search for patches knows them."""
    if entrant.uses_sglang:
        with contextlib.suppress(NotInstalled):
            sglang_kernels.require(device)
    for name in entrant.imported_modules:
        if is_within(name, entrant.shared_modules):
            with contextlib.suppress(Exception):  # the solution's own import will raise it again
                importlib.import_module(name)


class Contestant:
    def __init__(self, entrant: Entrant, folder: Path, device: torch.device, reply: Callable[[Reply], None]) -> None:
        """`folder` has this runner's copy of the solution."""
        self.entrant, self.folder, self.device, self.reply = entrant, folder, device, reply
        self.sources = [folder / name for name in entrant.files]
        self.state: tuple[Any, ...] = ()  # the rest of the kernel's arguments
        self.weights: list[tuple[torch.Tensor, int]] = []  # and their checksums
        self.l2_set_aside = persisting_l2_bytes() if device.type == "cuda" else 0
        self.shared_used: set[str] = set()
        self.files: list[str] = []  # loaded since the last reply
        self.is_running = False
        _load_shared_modules(entrant, device)
        self.adapt = pkgutil.resolve_name(entrant.calling.adapter) if entrant.calling else lambda module: module
        packages = "kernelproof", *entrant.private_modules
        self.snapshot = Snapshot(packages, entrant.shared_modules)
        self.conduct = Conduct(entrant, self.sources, packages, self._refuse, self._note_file)

    def load(self, helpers: Mapping[str, Path]) -> None:
        """Imports the submission."""
        for name, file in helpers.items():
            _execute(_new_module(name, file))
        import_paths = [self.folder / path for path in self.entrant.import_paths]
        for path, name in top_level_modules(self.sources, import_paths):
            if name in sys.modules:  # the parent has refused the names that it knows of, but not the helpers'
                raise InputError(f"{path.name} would shadow the module `{name}`; rename it")
        preloaded = (sys.modules.get(name) for name in self.entrant.imported_packages if name not in helpers)
        self.files += filter(None, (getattr(module, "__file__", None) for module in preloaded))

        sys.path[:0] = map(str, import_paths)
        entry = self.folder / self.entrant.entry
        module = _new_module(entry.stem, entry)
        with self._running():
            _execute(module)
            await_threads(self.conduct.witness)
        for name in self.entrant.calling.names if self.entrant.calling else self.entrant.entry_points:
            if not callable(vars(module).get(name)):
                raise InputError(f"defines no `{name}`")
        with self._running():
            self.module = self.adapt(module)

    def _refuse(self, violation: Violation) -> NoReturn:
        self.reply(Stopped(cause=Raised(kind="invalid", message=str(violation), rule=violation.rule)))
        os._exit(1)

    def _note_file(self, file: str) -> None:
        if self.is_running:
            self.files.append(file)

    def newly_loaded(self) -> Loaded:
        files, self.files = self.files, []
        shared = self.shared_used | self.conduct.imports.shared_modules_used
        return Loaded(files=files, shared_modules=sorted(shared))

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self.is_running = True
        with self.conduct.running():
            yield
        self.is_running = False
        self.snapshot.require_unchanged()

    def prepare(self, given: Weights) -> Any:
        """The state is cloned, as the challenge's judge does. It may hold counters, so only weights are watched."""
        with self._running():
            prepared = self.module.prepare(given)
        state, storages = cloned(prepared), {tensor.untyped_storage().data_ptr() for tensor in tensors_in(given)}
        for original, copy in zip(tensors_in(prepared), tensors_in(state), strict=True):
            if type(original) is torch.Tensor and original.untyped_storage().data_ptr() in storages:
                self.weights.append((copy, checksum(copy)))
        # Cloning does not reach into an object of its own class, a closure or a global, which keep what was given.
        self.weights += [
            (tensor, checksum(tensor)) for tensor in tensors_in(given) if tensor.untyped_storage().nbytes()
        ]
        self.state = (state,)
        return state

    def call(self, data: Data, *state: Any, around: Callable[[Callable[[], Any]], Any] = operator.call) -> Any:
        """`around` makes the call itself, with none of the guards' work in it."""
        kernel = getattr(self.module, self.entrant.kernel)
        with self._running():
            output = around(functools.partial(kernel, data, *(state or self.state)))
        for leaf in tree_leaves(output):  # among which are containers of a type that torch does not know
            if isinstance(leaf, torch.Tensor | tuple | list) and type(leaf) is not torch.Tensor:
                raise Violation("plain tensors", f"it returned a {type(leaf).__name__}, not a plain torch.Tensor")
        return output

    def answer(self, data: Data) -> Any:
        """One call outside a graph, in guarded memory."""
        allocations = GuardedAllocations(self.device)
        output = self.call(data, around=allocations.around)
        synchronize(self.device)
        allocations.bands.require_untouched()
        shared = allocations.namespaces.intersection(self.entrant.shared_modules)
        self.shared_used |= {f"torch.ops.{name}" for name in shared}
        return output

    def require_no_traces(self) -> None:
        """After each case: of what is too slow to check after every call, or cannot be during a capture."""
        self.snapshot.require_unchanged()
        if any(checksum(tensor) != before for tensor, before in self.weights):
            raise Violation("weights unchanged", "it changed the weights after `prepare`")
        if self.device.type == "cuda" and persisting_l2_bytes() > self.l2_set_aside:
            raise Violation("persisting L2", "it set L2 aside for lines that outlast the flush")
