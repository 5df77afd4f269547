"""A board as a Harbor task. It has the judge and the starter, and neither the kernel library nor the archive."""

import ast
import importlib.metadata
import json
import re
from pathlib import Path

import check_equivalence
from kernelproof import PACKAGE
from kernelproof.errors import InputError
from kernelproof.formats.folders import filled
from kernelproof.plugin.board import Board
from kernelproof.plugin.description import starter_of
from kernelproof.plugin.registry import PLUGIN_GROUP, entry_of, shipped_board
from kernelproof.shipped.challenge.settings import SGLANG_VERSION

LEFT_OUT = {"published", "redteam", "__pycache__"}
TEMPLATES = {
    "instruction.md": "instruction.md",
    "task.toml": "task.toml",
    "environment/Dockerfile": "Dockerfile",
    "tests/test.sh": "test.sh",
    "tests/reward.py": "reward.py",
}


def _package_files(folder: Path) -> dict[str, bytes]:
    files = (path.relative_to(folder.parent) for path in folder.rglob("*") if path.is_file())
    return {path.as_posix(): (folder.parent / path).read_bytes() for path in files if LEFT_OUT.isdisjoint(path.parts)}


def _plugin_entry(board: Board) -> importlib.metadata.EntryPoint | None:
    return None if shipped_board(board.name) else entry_of(board.name)


def _judge_files(board: Board) -> dict[str, bytes]:
    """A folder for PYTHONPATH."""
    files = _package_files(PACKAGE) | {"check_equivalence.py": Path(check_equivalence.__file__).read_bytes()}
    if entry := _plugin_entry(board):
        package = importlib.import_module(entry.module.partition(".")[0])
        files |= _package_files(Path(package.__path__[0]))
        info = f"{board.name}-0.dist-info"
        files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {board.name}\nVersion: 0\n".encode()
        files[f"{info}/entry_points.txt"] = f"[{PLUGIN_GROUP}]\n{board.name} = {entry.value}\n".encode()
    return files


def _requirements(board: Board, extras: tuple[str, ...]) -> bytes:
    entry, lines = _plugin_entry(board), []
    for line in importlib.metadata.requires("kernelproof") or []:
        requirement, _, marker = line.partition(";")
        extra = re.search(r"extra == .(\w+)", marker)
        lines += [requirement.strip()] if not extra or extra[1] in extras else []
    own = (entry.dist.requires or []) if entry and entry.dist else []
    lines += [line for line in own if not line.startswith("kernelproof") and "extra" not in line]
    return "".join(f"{line}\n" for line in lines).encode()


def task_files(board: Board) -> dict[str, bytes]:
    if not board.scored:
        raise InputError(f"a task is timed on an H200, and {board.name} has no cases for one")
    starter, needs_sglang = starter_of(board).read_bytes(), board.uses_sglang
    values = {
        "board": board,
        "title": json.dumps(board.title),
        "statement": ast.get_docstring(ast.parse(starter)) or board.title,
        "floors": {case.name: round(board.least_work(case).floor_ns / 1000, 2) for case in board.scored},
        "sglang": SGLANG_VERSION if needs_sglang else None,
    }
    files = {target: filled(f"harbor/{template}", **values) for target, template in TEMPLATES.items()}
    files["environment/submission.py"] = starter
    files["environment/requirements.txt"] = _requirements(
        board, ("kernels", "baseline") if needs_sglang else ("kernels",)
    )
    # The solver can change its own copy of the judge, so the grader brings another.
    judge = _judge_files(board)
    return files | {
        f"{side}/judge/{name}": content for side in ("environment", "tests") for name, content in judge.items()
    }
