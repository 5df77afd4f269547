"""Boards as another package would bring them, without the wait for pip."""

import importlib
import os
import sys
import textwrap

from support.archives import kernelproof

BOARD = """
from pathlib import Path
from kernelproof.plugin.board import Board, Case, Work, error_bounds, numbered, varying

BOARD = Board(
    name="{name}", title="A test", problem="{name}.problem:Own", starter=Path(__file__).with_name("starter.py"),
    entry_points=("kernel_fn",), tests=numbered("test", {{"n": 5}}), small=numbered("small", {{"n": 5}}),
    scored=(Case("timed", {{"n": 8}}, "load", 1, 4),), draw_hidden=lambda random, small: {{"n": random.randint(2, 9)}},
    least_work=lambda case: Work(0, 0), bounds={bounds}, {fields}
)
"""
ONE_OUTPUT = 'lambda params: error_bounds("out", 0.01)'
PROBLEM = """
import torch
from kernelproof.plugin.board import Work
from kernelproof.plugin.problem import *

class Own:
    weights, helpers, probes, setup = None, {}, {}, {}

    def __init__(self, setting):
        self.device = setting.device

    def draw(self, case, seed):
        data, check, writable = draw(Draws(seed, self.device), case.params["n"])
        return Trial(data, Work(0, 0), check, writable)

    def baseline(self):
        return Rival(Baseline(name="plain", version="1"), baseline)

    def peer(self):
        return None
"""


def install(site, name, monkeypatch):
    """The package `name` lies in `site`."""
    (info := site / f"{name}-0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\n")
    (info / "entry_points.txt").write_text(f"[kernelproof.boards]\n{name} = {name}.cases:BOARD\n")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    for module in (name, f"{name}.cases"):
        sys.modules.pop(module, None)
    importlib.invalidate_caches()


def install_board(folder, monkeypatch, functions, fields="", bounds=ONE_OUTPUT):
    """The board `own`. `functions` defines `draw(draws, n) -> data, check, writable` and `baseline(data)`."""
    (package := folder / "site" / "own").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "cases.py").write_text(BOARD.format(name="own", fields=fields, bounds=bounds))
    (package / "problem.py").write_text(PROBLEM + textwrap.dedent(functions))
    install(package.parent, "own", monkeypatch)


def install_scaffold(folder, monkeypatch):
    """The board `fresh`, as `new-board` writes it."""
    sys.modules.pop("fresh", None)  # an earlier test's
    assert kernelproof("new-board", "fresh", "--out", folder / "fresh").status == 0
    install(folder / "fresh" / "src", "fresh", monkeypatch)
