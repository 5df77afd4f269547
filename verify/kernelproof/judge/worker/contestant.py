"""A submission in the worker. Every entry into its code passes through here, and is watched."""

import contextlib
import functools
import importlib.util
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves

from kernelproof.boards.problem import Data, Problem, Trial, Weights
from kernelproof.errors import InputError
from kernelproof.judge.guards.conduct import Conduct
from kernelproof.judge.guards.inputs import Inputs
from kernelproof.judge.guards.l2 import persisting_l2_bytes
from kernelproof.judge.guards.memory import GuardedAllocations, checksum, cloned, tensors_in
from kernelproof.judge.guards.patches import Snapshot
from kernelproof.judge.guards.processes import require_no_children
from kernelproof.judge.guards.settings import OwnSettings
from kernelproof.judge.guards.threads import await_threads
from kernelproof.judge.guards.violation import Violation
from kernelproof.judge.messages import Imported, Job, Raised, Send, Shared
from kernelproof.judge.worker.machine import synchronize
from kernelproof.records.files import file_digest
from kernelproof.solution.sources import top_level_modules


def _new_module(name: str, file: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec
    sys.modules[name] = importlib.util.module_from_spec(spec)
    return sys.modules[name]


def _execute(module: ModuleType) -> None:
    """Not through `importlib`, whose imports from outside the path count as generated code."""
    file = str(module.__file__)
    exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(module))


def _require_free_names(job: Job) -> None:
    """The parent has refused the names that it knows of. This also knows the problem's helpers and imports."""
    for path, name in top_level_modules(job.sources, job.import_paths):
        if name in sys.modules:
            raise InputError(f"{path.name} would shadow the module `{name}`; rename it")


class Contestant:
    def __init__(self, job: Job, problem: Problem, device: torch.device, send: Send) -> None:
        """Imports the submission."""
        self.job, self.device, self.send = job, device, send
        self.state: tuple[Any, ...] = ()  # the rest of `kernel_fn`'s arguments
        self.weights = [(tensor, checksum(tensor)) for tensor in tensors_in(problem.weights)]
        self.l2_set_aside = persisting_l2_bytes() if device.type == "cuda" else 0
        self.shared_used: set[str] = set()
        packages = "kernelproof", job.package
        self.snapshot, self.settings = Snapshot(packages, job.shared_modules), OwnSettings()
        self.conduct = Conduct(
            job, packages, self._refuse, lambda file: send(Imported(file=file, sha256=file_digest(file)))
        )

        for name, helper in problem.helpers.items():  # fresh copies, which share no cached tensor with the reference
            _execute(_new_module(name, str(helper.__file__)))
        _require_free_names(job)
        sys.path[:0] = map(str, job.import_paths)
        self.module = _new_module(job.submission.stem, str(job.submission))
        with self._running():
            _execute(self.module)
            await_threads(self.conduct.witness)
        for name in job.entry_points:
            if not callable(vars(self.module).get(name)):
                raise InputError(f"defines no `{name}`")

    def _refuse(self, violation: Violation) -> NoReturn:
        self.send(Raised(kind="invalid", message=str(violation), rule=violation.rule))
        os._exit(1)

    def _note_shared(self, modules: Iterable[str]) -> None:
        if new := set(modules) - self.shared_used:
            self.shared_used |= new
            self.send(Shared(modules=sorted(new)))

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with self.settings.applied(), self.conduct.running():
            yield
        self.snapshot.require_unchanged()
        self._note_shared(self.conduct.imports.shared_modules_used)

    def prepare(self, weights: Weights) -> Any:
        """The state is cloned, as the challenge's judge does. It may hold counters, so only weights are watched."""
        given = cloned(weights)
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
        with self._running():
            output = around(functools.partial(self.module.kernel_fn, data, *(state or self.state)))
        for leaf in tree_leaves(output):  # among which are containers of a type that torch does not know
            if isinstance(leaf, torch.Tensor | tuple | list) and type(leaf) is not torch.Tensor:
                raise Violation("plain tensors", f"it returned a {type(leaf).__name__}, not a plain torch.Tensor")
        return output

    def answer(self, trial: Trial, inputs: Inputs | None = None) -> tuple[Data, Any]:
        """One call outside a graph, in guarded memory. Gives the arguments of `trial.check`."""
        inputs, allocations = inputs or Inputs(trial.data), GuardedAllocations(self.device)
        output = cloned(self.call(inputs.data, around=allocations.around))
        synchronize(self.device)
        allocations.bands.require_untouched()
        for namespace in allocations.operators.keys() & self.job.baseline_modules:
            raise Violation("imports", f"it called the baseline's {allocations.operators[namespace]}")
        self._note_shared(f"torch.ops.{name}" for name in allocations.operators.keys() & self.job.shared_modules)
        return inputs.checked(trial), output

    def require_no_traces(self) -> None:
        """After each case: of what is too slow to check after every call, or cannot be during a capture."""
        self.snapshot.require_unchanged()
        if any(checksum(tensor) != before for tensor, before in self.weights):
            raise Violation("weights unchanged", "it changed the weights after `prepare`")
        if self.device.type == "cuda" and persisting_l2_bytes() > self.l2_set_aside:
            raise Violation("persisting L2", "it set L2 aside for lines that outlast the flush")
        require_no_children()
