"""Runs a problem's code: with the sizes that were set, on the run's device, and on fresh random numbers."""

import ast
import contextlib
import linecache
import random
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from kernelproof.errors import InputError
from kernelproof.formats.loaders.python_file import ENTRY, assigned_names
from kernelproof.formats.loaders.sizes import values_of
from kernelproof.judge.messages import derive_seed
from kernelproof.plugin.problem import Setting

LONGEST_MESSAGE = 300


class OnTheCpu(ast.NodeTransformer):
    """Many problems name their device. This turns `"cuda"` into `"cpu"`, and `.cuda()` into `.cpu()`."""

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        """`x.device.type == "cuda"` must stay false, so the literals that are compared are left alone."""
        for operand in (node.left, *node.comparators):
            if not isinstance(operand, ast.Constant | ast.Tuple | ast.List | ast.Set):
                self.visit(operand)
        return node

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if isinstance(node.value, str) and re.fullmatch(r"cuda(:\d+)?", node.value):
            node.value = "cpu"
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Attribute) and node.func.attr == "cuda" and not node.args:
            node.func.attr, node.keywords = "cpu", []
        return self.generic_visit(node)


def _with_sizes(tree: ast.Module, sizes: dict[str, Any]) -> ast.Module:
    """Assigns each size again wherever the file assigns it, so that what is worked out from it follows."""
    body = []
    for statement in tree.body:
        body.append(statement)
        for name in sizes.keys() & set(assigned_names(statement)):
            body += ast.increment_lineno(ast.parse(f"{name} = {sizes[name]!r}"), statement.lineno - 1).body
    return ast.Module(body, type_ignores=[])


def _place(error: BaseException, setting: Setting) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    problems_frames = [
        frame for frame in frames if setting.folder and Path(frame.filename).is_relative_to(setting.folder)
    ]
    if not problems_frames:
        return ""
    file, line = Path(problems_frames[-1].filename).name, problems_frames[-1].lineno
    return f" (line {line})" if file == ENTRY else f" ({file}, line {line})"


@contextlib.contextmanager
def blaming_the_problem(setting: Setting, what: str) -> Iterator[None]:
    """An exception in here says nothing of the solution, so it ends the command and leaves no run."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        # torch lists the signatures that it takes on later lines, after words that would be left dangling.
        text = str(error).strip().partition("\n")[0].removesuffix(", but expected one of:")[:LONGEST_MESSAGE]
        remedy = ""
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in text:
            remedy = "; --set NAME=VALUE shrinks a size"
        elif isinstance(error, PermissionError):
            remedy = "; --no-sandbox allows what the sandbox forbids"
        elif isinstance(error, FileNotFoundError):
            remedy = "; only the modules that a problem imports are stored with it"
        cause = f"{type(error).__name__}: {text}{_place(error, setting)}{remedy}"
        raise InputError(f"the problem failed in {what}: {cause}") from None


def load_module(setting: Setting, file_name: str, source: str, sizes: dict[str, str]) -> ModuleType:
    assert setting.folder
    tree, file = _with_sizes(ast.parse(source), values_of(sizes)), str(setting.folder / file_name)
    if setting.device.type == "cpu":
        tree = OnTheCpu().visit(tree)
    module = sys.modules[Path(file_name).stem] = ModuleType(Path(file_name).stem)
    module.__file__ = file
    # Triton and TorchScript read a function's source, and a definition's reference is in no file.
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    with blaming_the_problem(setting, "its import"):
        exec(compile(tree, file, "exec", dont_inherit=True), vars(module))
    return module


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A problem that seeds torch itself would give every call the same values, so its seed is mixed with this one."""
    manual_seed = torch.manual_seed
    manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    with mock.patch.object(torch, "manual_seed", lambda given: manual_seed(derive_seed(seed, given))):
        yield


def arguments_from(function: str, returned: Any) -> list[Any]:
    if not isinstance(returned, list | tuple):
        raise InputError(f"the problem's `{function}` must return a list or a tuple, not a {type(returned).__name__}")
    return list(returned)


def drawn_on(device: torch.device, get_inputs: Callable[[], Any]) -> list[Any]:
    """Drawing gigabytes on the host and copying them, for every call, would take far longer than the run."""
    try:
        with device:
            inputs = get_inputs()
    except (RuntimeError, TypeError) as error:  # as when it mixes in a generator or an array of the host's
        if device.type == "cpu" or isinstance(error, torch.OutOfMemoryError):
            raise
        inputs = get_inputs()
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device), arguments_from("get_inputs", inputs))
