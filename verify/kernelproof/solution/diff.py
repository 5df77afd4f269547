"""What differs between two files' text, as a unified diff."""

import ast
import difflib
from collections.abc import Iterator
from pathlib import Path

from check_equivalence import text_lines
from kernelproof.errors import InputError

MOST_LINES = 50_000
MOST_STEPS = 20_000_000  # a few seconds of matching


class _BoundedMatcher(difflib.SequenceMatcher[str]):
    """difflib takes hours on some texts. This one stops matching, and what is left shows as replaced whole."""

    def __init__(self, a: list[str], b: list[str]) -> None:
        super().__init__(None, a, b)
        places = vars(self)["b2j"]
        self.steps_of_lines = [1 + len(places.get(line, ())) for line in a]
        self.steps = 0

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> difflib.Match:
        if self.steps > MOST_STEPS:
            return difflib.Match(alo, blo, 0)
        self.steps += sum(self.steps_of_lines[alo:ahi])
        return super().find_longest_match(alo, ahi, blo, bhi)


def _lines(path: Path, tree: ast.Module) -> list[str]:
    lines = text_lines(tree)
    lines = lines if lines[-1] else lines[:-1]
    if len(lines) > MOST_LINES:
        raise InputError(f"{path}: has {len(lines):,} lines; the limit for --diff is {MOST_LINES:,}")
    return lines


def _span(start: int, stop: int) -> str:
    return f"{start + 1 if stop > start else start},{stop - start}"


def _hunks(a: list[str], b: list[str]) -> Iterator[str]:
    for changes in _BoundedMatcher(a, b).get_grouped_opcodes():
        (_, first_a, _, first_b, _), (_, _, last_a, _, last_b) = changes[0], changes[-1]
        yield f"@@ -{_span(first_a, last_a)} +{_span(first_b, last_b)} @@"
        for kind, start_a, stop_a, start_b, stop_b in changes:
            if kind == "equal":
                yield from (f" {line}" for line in a[start_a:stop_a])
            else:
                yield from (f"-{line}" for line in a[start_a:stop_a])
                yield from (f"+{line}" for line in b[start_b:stop_b])


def unified_diff(path_a: Path, a: ast.Module, path_b: Path, b: ast.Module) -> list[str]:
    """Empty for files that differ in no more than their encoding and line ends."""
    hunks = list(_hunks(_lines(path_a, a), _lines(path_b, b)))
    return [f"--- {path_a}", f"+++ {path_b}", *hunks] if hunks else []
