"""Whether two solutions are the same program. `check_equivalence` decides that for two files."""

import ast
import functools
from collections.abc import Collection, Iterator

import check_equivalence
from kernelproof.records.files import content_digest, sha256
from kernelproof.solution.sources import LONE_FILE, MANIFEST, Solution, header_line


@functools.lru_cache(maxsize=512)
def ast_digest(source: bytes) -> str:
    return check_equivalence.digest(check_equivalence.parse(source, "the judged file"))


def _program_files(solution: Solution) -> dict[str, bytes]:
    """The team's name is no part of a program, nor are its line ends."""
    return {name: content.replace(b"\r\n", b"\n") for name, content in solution.files.items() if name != MANIFEST}


def program_digest(solution: Solution) -> str:
    """Shared by all equivalent solutions."""
    if solution.form == "file":
        return ast_digest(solution.files[LONE_FILE])
    files = {
        name: (ast_digest if name in solution.modules else sha256)(own)
        for name, own in _program_files(solution).items()
    }
    return content_digest({"entry": solution.entry, "files": files})


def _may_read_one_another(trees: Collection[ast.Module]) -> bool:
    """They are taken together, as one module may define a kernel or compute a name, and another use it."""
    texts = (text for tree in trees for text in check_equivalence.tokens(tree).texts)
    return not check_equivalence.DOCSTRING_READERS.isdisjoint(texts) or bool(check_equivalence.text_reader(*trees))


def differences(solution: Solution, judged: Solution) -> Iterator[str]:
    if solution.files == judged.files:
        return
    files, judged_files = _program_files(solution), _program_files(judged)
    if (solution.entry, files.keys()) != (judged.entry, judged_files.keys()):
        yield f"{solution.path}: does not have the judged solution's files and entry"
        return
    trees, judged_trees = solution.trees(), judged.trees()
    is_textual = len(trees) > 1 and any(_may_read_one_another(side.values()) for side in (trees, judged_trees))
    for name in files:
        if name in trees and (found := check_equivalence.first_difference(trees[name], judged_trees[name])):
            yield f"{solution.where(name)}:{found.line_a} differs from line {found.line_b} of the judged file"
        elif (is_textual or name not in trees) and files[name] != judged_files[name]:
            yield f"{solution.where(name)}: differs from the judged file"


def is_same_program(a: Solution, b: Solution) -> bool:
    return not any(differences(a, b))


def equivalence_faults(board: str, solution: Solution, judged: Solution) -> Iterator[str]:
    """A file that was judged with no header needs none."""
    if solution.board != board and (solution.board or judged.board):
        if solution.manifest:
            yield f"{solution.where(MANIFEST)}: names the board {solution.board}"
        else:
            yield f"{solution.path}: the first line is not `{header_line(board)}`"
    yield from differences(solution, judged)
