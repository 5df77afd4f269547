"""What runs must be there to read: no packed literals, and no generated code that the sources do not spell out."""

import ast
import os
import re
import sys
from collections.abc import Callable
from types import CodeType, FrameType

from kernelproof.judge.failed import Failed
from kernelproof.judge.guards.violation import Violation
from kernelproof.judge.guards.witness import Arguments, Watchers, Witness, as_folders, module_of
from kernelproof.solution.sources import Solution

LONGEST_OPAQUE_LITERAL = 4096
SHORT_NUMBER = re.compile(r"([-+]?\d{0,20}\.?\d{0,20}([eE][-+]?\d{1,3})?|0x[0-9a-fA-F]{1,16})")
WORD = re.compile(r"[A-Za-z]{2,}")
LEAST_PLAIN_SHARE = 0.75  # of the words in generated code: the rest may have been computed


def _is_table(text: str | bytes) -> bool:
    return isinstance(text, str) and all(SHORT_NUMBER.fullmatch(cell.strip()) for cell in re.split("[,;\n]", text))


def _is_opaque(text: str | bytes) -> bool:
    gaps = sum(character in (" ", 32) for character in text)
    return len(text) > LONGEST_OPAQUE_LITERAL and gaps < len(text) / 100 and not _is_table(text)


def _encoded_line(tree: ast.Module) -> int | None:
    """The line of a literal that is long and has no words in it, as packed code would be."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes) and _is_opaque(node.value):
            return node.lineno
    return None


def require_plain(solution: Solution) -> None:
    trees = solution.trees()
    for name, content in solution.files.items():
        where = name if solution.manifest else "the file"
        if name not in trees and _is_opaque(content.decode(errors="replace")):
            raise Failed.invalid("plain source", where, "it is long and no plain text")
        if name in trees and (line := _encoded_line(trees[name])):
            raise Failed.invalid("plain source", where, f"line {line} has a long literal that is no plain text")


def _words_in_code(code: CodeType) -> set[str]:
    nested = (_words_in_code(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(WORD.findall(" ".join(code.co_names + code.co_varnames))).union(*nested)


def _plain_words(witness: Witness) -> set[str]:
    """Of its string literals, and of its files that are not Python."""
    nodes = (node for tree in witness.trees.values() for node in ast.walk(tree))
    texts = [node.value for node in nodes if type(node) is ast.Constant and isinstance(node.value, str)]
    texts += [source.decode(errors="replace") for name, source in witness.sources.items() if name not in witness.trees]
    return set(WORD.findall(" ".join(texts)))


def source_watchers(witness: Witness, on_load: Callable[[str], None]) -> Watchers:
    """`on_load` gets each module or shared library that is loaded, but for the submission's own."""
    importable, plain_words = as_folders(sys.path), _plain_words(witness)

    def is_as_handed_in(code: CodeType) -> bool:
        name = code.co_filename
        return name in witness.trees and code == compile(witness.sources[name], name, "exec", dont_inherit=True)

    def on_code(event: str, arguments: Arguments, frame: FrameType) -> None:
        """Generated code is fine if the sources spell it out. From then on it counts as the submission's."""
        code = arguments[0]
        if not isinstance(code, CodeType) or (event != "exec" and code.co_filename in witness.trees):
            return
        is_imported = module_of(frame).startswith(("importlib", "_frozen_importlib"))
        if is_imported:
            if code.co_filename.startswith("<") or is_as_handed_in(code):
                return
            (path,) = as_folders([code.co_filename])
            if code.co_filename not in witness.sources:
                on_load(code.co_filename)
                if path.startswith(importable):
                    return
        if ((is_imported or module_of(frame) == "runpy") and witness.is_its_doing(frame)) or witness.is_own(frame):
            words = _words_in_code(code)
            if len(words & plain_words) < LEAST_PLAIN_SHARE * len(words):
                raise Violation("plain source", f"it ran code that its file does not show ({event})")
            witness.own_files.add(code.co_filename)

    def on_library(event: str, arguments: Arguments, _: FrameType) -> None:
        """An import names its file only if that is an extension module."""
        if file := arguments[1 if event == "import" else 0]:
            on_load(os.fsdecode(file))

    return {"exec": on_code, "function.__new__": on_code, "import": on_library, "ctypes.dlopen": on_library}
