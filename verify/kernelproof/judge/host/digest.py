"""`judge_digest` covers the code that can change a run's verdict or its times: whatever the judging code imports."""

import ast
import functools
import importlib.util
import os
from pathlib import Path

import check_equivalence
from kernelproof.judge.guards.witness import is_within
from kernelproof.judge.messages import JUDGING, timer_module
from kernelproof.plugin.board import Board
from kernelproof.plugin.registry import SHIPPED_PACKAGE, entry_of
from kernelproof.records.files import content_digest, read_bytes, text_digest
from kernelproof.solution.equivalence import ast_digest

ROOTS = ("kernelproof.judge.host.judgement", "kernelproof.judge.worker.main", JUDGING)
# The judge imports these to keep the ledger and to find a board by name. Neither decides anything.
BOOKKEEPING = ("kernelproof.archive", "kernelproof.rules.search", "kernelproof.plugin.registry")


def _file_of(module: str) -> Path | None:
    """Without importing it, which might need torch."""
    top, *rest = module.split(".")
    if not (spec := importlib.util.find_spec(top)):
        return None
    if spec.submodule_search_locations is None:
        return Path(spec.origin) if spec.origin and not rest else None
    for folder in spec.submodule_search_locations:
        stem = os.path.join(folder, *rest)  # a `Path` for each of a thousand names would take most of the digest's time
        for file in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
            if os.path.isfile(file):
                return Path(file)
    return None


@functools.lru_cache(maxsize=512)
def _imports(source: bytes, package: str) -> list[str]:
    """A name that is imported from a module may be a module itself."""
    names = []
    for node in ast.walk(check_equivalence.parse(source, package)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [origin, *(f"{origin}.{alias.name}" for alias in node.names)]
    return names


def deciding_code(board: Board, *more: str) -> dict[str, bytes]:
    """By the name of each module."""
    roots = [*ROOTS, *more, timer_module(board.protocol), board.problem]
    roots += [board.calling.adapter] if board.calling else []
    packages = ["kernelproof", "check_equivalence"]
    if not board.origin:  # whose own code is in the board's record
        roots.append(entry_of(board.name).module)
        packages.append(board.package)
    pending = [root.partition(":")[0] for root in roots]
    found: dict[str, bytes] = {}
    seen: set[str] = set()
    while pending:
        if (module := pending.pop()) in seen:
            continue
        seen.add(module)
        if is_within(module, packages) and not is_within(module, BOOKKEEPING) and (file := _file_of(module)):
            found[module], parent = read_bytes(file), module.rpartition(".")[0]
            pending += [parent, *_imports(found[module], module if file.name == "__init__.py" else parent)]
    return found


def judge_digest(board: Board, *more: str) -> str:
    """Comments and layout do not count. `more` names the further code of an audit."""
    return content_digest({module: ast_digest(source) for module, source in deciding_code(board, *more).items()})


def source_digests(board: Board) -> dict[str, str]:
    """Of the board's own modules. They are of the bytes, so that an audit can compare them without parsing."""
    if board.origin:
        return {name: text_digest(content) for name, content in board.origin.contents().items()}
    package = SHIPPED_PACKAGE if board.package == "kernelproof" else board.package
    sources = sorted(deciding_code(board).items())
    return {module: text_digest(source) for module, source in sources if is_within(module, [package])}
