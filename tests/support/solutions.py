"""The problem of each shipped board, and our solution to it."""

import functools
import importlib
import importlib.util
import pkgutil
import sys
import tomllib
from pathlib import Path
from unittest import mock

import torch

from kernelproof.plugin.problem import Setting
from kernelproof.plugin.registry import find_board
from support.archives import REPOSITORY


def problem_of(name, device="cpu"):
    return pkgutil.resolve_name(find_board(name).problem)(Setting(torch.device(device), seed=0))


def _import_published(board):
    folder = REPOSITORY / "boards" / board / "solution"
    entry = tomllib.loads((folder / "solution.toml").read_text())["entry"]
    with (
        mock.patch.object(sys, "path", [str(folder), *sys.path]),
        mock.patch.object(sys, "dont_write_bytecode", True),  # the folder is part of the archive
        mock.patch.dict(sys.modules),  # another solution may have a module of the same name
    ):
        return importlib.import_module(Path(entry).stem)


@functools.cache
def solution_of(board):
    """The library's `kernel_fn` for that board, or that of the published solution if the library has none."""
    module = f"muse_kernels.boards.{board}"
    return (importlib.import_module(module) if importlib.util.find_spec(module) else _import_published(board)).kernel_fn
