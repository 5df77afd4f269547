"""The core of a solution: what its entry file can reach. A dispute follows that, whatever lies beside it."""

import ast
from collections.abc import Iterator
from pathlib import PurePosixPath

import check_equivalence
from kernelproof.records.files import content_digest, text_digest
from kernelproof.solution.equivalence import ast_digest
from kernelproof.solution.sources import MANIFEST, Solution


def _mentions(tree: ast.Module) -> Iterator[str]:
    """The parts of every name that it imports, and every string, which may name a module or a file."""
    prose = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.alias):
            yield from node.name.split(".")
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module or "").split(".")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in prose:
            yield from (PurePosixPath(node.value).name, *node.value.split("."))


def _reached_files(solution: Solution) -> set[str]:
    reached, pending = {solution.entry}, [solution.entry] if solution.manifest else []
    while pending:
        name = pending.pop()
        mentioned = set(_mentions(check_equivalence.parse(solution.files[name], str(solution.where(name)))))
        for other in solution.files.keys() - reached - {MANIFEST}:
            path = PurePosixPath(other)
            if {path.name, path.parent.name if path.name == "__init__.py" else path.stem} & mentioned - {""}:
                reached.add(other)
                pending += [other] if other in solution.modules else []
    return reached


def core_digest(solution: Solution) -> str:
    """Neither the files' names count, nor whether one file lies alone or in a folder."""
    digests = (
        (ast_digest if name in solution.modules else text_digest)(solution.files[name])
        for name in _reached_files(solution)
    )
    return content_digest({"files": sorted(digests)})
