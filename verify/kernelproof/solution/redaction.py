"""A copy of a file without some of its comments and docstrings, which is still the same program."""

import ast
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import libcst as cst

import check_equivalence
from kernelproof.errors import InputError, Refusal
from kernelproof.solution.sources import MOST_BYTES, declared_board

CODING_LINE = re.compile(r"#.*?coding[:=][ \t]*[-\w.]+")  # PEP 263
MOST_LEVELS = 200  # libcst recurses, and its parser crashes where it runs out of stack
EMPTY_DOCSTRING = cst.Expr(cst.SimpleString('""""""'))

Definition = TypeVar("Definition", cst.FunctionDef, cst.ClassDef)


@dataclass(frozen=True)
class Redacted:
    content: bytes
    comments: int  # how many were removed
    docstrings: int


def _directives(module: cst.Module) -> list[cst.Comment]:
    """The comments at the top that the shell, Python or the judge reads."""
    return [
        comment
        for index, line in enumerate(module.header[:2])
        if (comment := line.comment)
        if CODING_LINE.match(comment.value) or (index == 0 and comment.value.startswith(("#!", "# okc: problem=")))
    ]


def _text_of(statement: cst.CSTNode) -> str | None:
    """If the statement is a string, or a line that begins with one."""
    if isinstance(statement, cst.SimpleStatementLine):
        statement = statement.body[0]
    if isinstance(statement, cst.Expr) and isinstance(statement.value, cst.SimpleString | cst.ConcatenatedString):
        text = statement.value.evaluated_value
        return text if isinstance(text, str) else None
    return None


class _Remover(cst.CSTTransformer):
    def __init__(self, patterns: Sequence[re.Pattern[str]], directives: list[cst.Comment]) -> None:
        super().__init__()
        self.patterns, self.directives = patterns, directives
        self.comments = self.docstrings = 0

    def _matches(self, text: str | None) -> bool:
        return text is not None and any(pattern.search(text) for pattern in self.patterns)

    def _removes(self, comment: cst.Comment | None) -> bool:
        removes = comment is not None and comment not in self.directives and self._matches(comment.value)
        self.comments += removes
        return removes

    def leave_EmptyLine(self, original: cst.EmptyLine, line: cst.EmptyLine) -> cst.EmptyLine | cst.RemovalSentinel:
        return cst.RemoveFromParent() if self._removes(original.comment) else line

    def leave_TrailingWhitespace(
        self, original: cst.TrailingWhitespace, end: cst.TrailingWhitespace
    ) -> cst.TrailingWhitespace:
        return cst.TrailingWhitespace(newline=end.newline) if self._removes(original.comment) else end

    def _after_docstring(
        self, line: Sequence[cst.BaseSmallStatement], later: Sequence[cst.BaseStatement] = ()
    ) -> list[cst.BaseSmallStatement]:
        """What is left of a docstring's line. An empty one stays where the next string would take its place."""
        self.docstrings += 1
        following = [*line[1:], *later[:1]]
        if following and _text_of(following[0]) is not None:
            return [EMPTY_DOCSTRING, *line[1:]]
        return list(line[1:])

    def _without_docstring(self, block: cst.Module | cst.IndentedBlock) -> cst.Module | cst.IndentedBlock:
        if not (block.body and self._matches(_text_of(block.body[0]))):
            return block
        line, later = cst.ensure_type(block.body[0], cst.SimpleStatementLine), block.body[1:]
        rest = self._after_docstring(line.body, later)
        if rest or (not later and isinstance(block, cst.IndentedBlock)):
            return block.with_changes(body=[line.with_changes(body=rest or [cst.Pass()]), *later])
        end = line.trailing_whitespace
        kept = [
            *line.leading_lines,
            *([cst.EmptyLine(comment=end.comment, newline=end.newline)] if end.comment else []),
        ]
        if not later:
            return block.with_changes(body=[], footer=[*kept, *block.footer])
        first = later[0].with_changes(leading_lines=[*kept, *getattr(later[0], "leading_lines", ())])
        return block.with_changes(body=[first, *later[1:]])

    def _definition(self, node: Definition) -> Definition:
        if isinstance(node.body, cst.IndentedBlock):
            return node.with_changes(body=self._without_docstring(node.body))
        line = cst.ensure_type(node.body, cst.SimpleStatementSuite)
        if self._matches(_text_of(line.body[0])):
            return node.with_changes(body=line.with_changes(body=self._after_docstring(line.body) or [cst.Pass()]))
        return node

    def leave_FunctionDef(self, original: cst.FunctionDef, node: cst.FunctionDef) -> cst.FunctionDef:
        return self._definition(node)

    def leave_ClassDef(self, original: cst.ClassDef, node: cst.ClassDef) -> cst.ClassDef:
        return self._definition(node)

    def leave_Module(self, original: cst.Module, node: cst.Module) -> cst.Module:
        return cst.ensure_type(self._without_docstring(node), cst.Module)


def _levels(tree: ast.Module) -> int:
    """As libcst nests them, where each `and`, `or` and `for` of an expression and each dot of an import is one more."""
    deepest = 0
    pending: list[tuple[ast.AST, int]] = [(tree, 0)]
    while pending:
        node, level = pending.pop()
        match node:
            case ast.BoolOp(values=parts):
                level += len(parts)
            case ast.alias(name=path) | ast.ImportFrom(module=str(path)):
                level += path.count(".")
        level += len(getattr(node, "generators", ()))
        deepest = max(deepest, level)
        pending += ((child, level + 1) for child in ast.iter_child_nodes(node))
    return deepest


def _removed(source: bytes, path: Path, patterns: Sequence[re.Pattern[str]]) -> Redacted:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of odd escapes in a docstring
            module = cst.parse_module(source)
            if source.endswith((b"\n", b"\r")):  # libcst would drop a lone CR, or a line end after a backslash
                module = module.with_changes(has_trailing_newline=True)
            remover = _Remover(patterns, _directives(module))
            return Redacted(module.visit(remover).bytes, remover.comments, remover.docstrings)
    except RecursionError:
        raise InputError(f"{path}: nested too deeply to be redacted") from None
    except (cst.ParserSyntaxError, cst.CSTValidationError, SyntaxError, UnicodeError) as error:
        raise InputError(f"{path}: libcst cannot read it: {str(error).splitlines()[0]}") from None


def redacted(path: Path, patterns: Sequence[re.Pattern[str]]) -> Redacted:
    """Raises `Refusal` unless the copy is equivalent, and for the same board."""
    source = check_equivalence.read_source(path)
    if len(source) > MOST_BYTES["file"]:
        raise InputError(f"{path}: larger than the limit of {MOST_BYTES['file']:,} bytes")
    tree = check_equivalence.parse(source, str(path))
    if _levels(tree) > MOST_LEVELS:
        raise InputError(f"{path}: nested too deeply to be redacted; the limit is {MOST_LEVELS} levels")
    copy = _removed(source, path, patterns)

    refusal = f"{path}: the copy would not be equivalent, so none was written"
    try:
        difference, reason = check_equivalence.verdict(tree, check_equivalence.parse(copy.content, "the copy"))
    except check_equivalence.SourceError as error:
        raise Refusal(f"{refusal}: {error}") from None
    if reason:
        raise Refusal(f"{refusal}: comments and layout count, because {reason}")
    if difference and not check_equivalence.DOCSTRING_READERS.isdisjoint(check_equivalence.tokens(tree).texts):
        raise Refusal(f"{refusal}: the program may read its docstrings")
    if difference:
        raise Refusal(f"{refusal}: it would differ at line {difference.line_a}")
    if declared_board(copy.content) != declared_board(source):
        raise Refusal(f"{refusal}: a comment that names a board would become its first line")
    return copy
