#!/usr/bin/env python3
"""Says whether two Python files are the same program, apart from comments, docstrings and layout.

usage: check_equivalence.py A B

Prints EQUIVALENT (exit 0) or DIFFERENT (exit 1); wrong use or an unreadable file is exit 2.
Neither file is run. This file needs only the standard library and works when copied out alone.
"""

import ast
import codecs
import fnmatch
import functools
import hashlib
import importlib.util
import itertools
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

MOST_BYTES = 4_000_000  # the largest module that a solution can have
SPELLING_FIELDS = {"kind", "type_comment", "type_ignores"}
Documented = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
DOCSTRING_READERS = {ascii(name) for name in ("__doc__", "getdoc", "doctest", "pydoc")}
END_OF_LIST = object()

# The ways from a program to its own comments, docstrings or line numbers. These count wherever they are named.
TEXT_READERS = {
    # Its source, and its file.
    *("inspect", "getsource", "getsourcelines", "findsource", "getcomments", "getsourcefile", "getfile", "getabsfile"),
    *("linecache", "get_source", "get_source_lines_and_file", "parse_def", "get_jit_def", "pyclbr", "argv"),
    *("__file__", "__cached__", "__loader__", "__spec__", "__path__", "find_spec", "orig_argv"),
    # Tracebacks and warnings, which quote lines.
    *("traceback", "cgitb", "tracemalloc", "faulthandler", "TracebackException", "StackSummary", "FrameSummary"),
    *("format_exc", "format_exception", "format_tb", "format_stack", "extract_tb", "extract_stack", "stack_trace"),
    *("print_exc", "print_exception", "print_tb", "print_stack", "excepthook", "__excepthook__", "formatException"),
    *("formatwarning", "showwarning", "findCaller", "lineno", "__firstlineno__"),
    # Frames and code objects.
    *("getframeinfo", "getouterframes", "getinnerframes", "code_context", "currentframe", "_getframe"),
    *("_current_frames", "settrace", "setprofile", "__traceback__", "tb_frame", "tb_lineno", "f_lineno", "f_code"),
    *("gi_frame", "gi_code", "cr_frame", "cr_code", "ag_frame", "ag_code", "__code__", "dis", "marshal", "cloudpickle"),
    *("co_filename", "co_consts", "co_firstlineno", "co_lines", "co_positions", "co_linetable", "co_lnotab"),
    # Whole namespaces, which give the above up without a name.
    *("__dict__", "__globals__", "f_globals", "f_locals", "getmembers", "get_objects", "get_referents"),
    *("get_referrers", "builtins", "__builtins__", "__self__", "__getstate__", "__reduce__", "__reduce_ex__"),
    # Text that is run as code.
    *("timeit", "runpy", "pdb", "cProfile", "InteractiveInterpreter", "InteractiveConsole", "get_type_hints"),
    *("CodeType", "CompilationUnit", "resolve_name", "Formatter", "vformat"),
}
BUILTIN_READERS = {"eval", "exec", "compile", "help", "globals", "locals", "vars", "dir", "breakpoint"}
# These give no text, so the name before the dot does not count.
HARMLESS_ATTRIBUTES = {
    "inspect": {"signature", "Signature", "Parameter", "isfunction", "ismethod", "isclass", "unwrap", "getdoc"},
    "__code__": {"co_argcount", "co_kwonlyargcount", "co_varnames", "co_name"},
    "__dict__": {"update"},
    "src": {"signature", "constants"},  # of a compiled kernel
}
# Each takes an attribute's or a module's name as text, at this position.
LOOKUPS = {"getattr": 1, "getattr_static": 1, "__import__": 0, "import_module": 0}
# Each takes such names anywhere among its arguments.
PATH_LOOKUPS = {"attrgetter", "methodcaller", "__getattribute__"}
FORMATTERS = {"format", "format_map"}
# These hand on the items that they are given, and make no new text.
COLLECTORS = {"zip", "enumerate", "sorted", "reversed", "list", "tuple", "set", "items", "keys", "values", "get"}
MOST_CALLERS = 100  # of a function whose arguments are followed

# A Triton kernel holds its text in these attributes. They are common words, so they count only beside a loose kernel.
KERNEL_TEXT = {
    *("src", "raw_src", "_src", "_get_src", "parse", "cache_key", "hash", "__hash__", "asm", "file_name"),
    *("starting_line_number", "def_file_line_number", "def_file_col_number"),
}
KERNEL_MAKERS = {"jit", "constexpr_function", "JITFunction", "JITCallable", "GluonJITFunction", "ConstexprFunction"}
KERNEL_DECORATORS = {*KERNEL_MAKERS, "autotune", "heuristics"}

TORCHSCRIPT = {"script", "script_method", "script_if_tracing", "trace", "trace_module", "interface", "onnx"}
# TorchScript takes types from such a line even inside a docstring, and refuses one that is misspelt.
TYPE_COMMENT = re.compile(r"#\s*type\s*:(?<!# type:)|# type:(?! ignore(\[[a-zA-Z-]+\])?$)")


class SourceError(Exception):
    """A file that cannot be read as Python. The message names the file and the cause."""


class Tokens(NamedTuple):
    """A tree in prefix order. Fields are named and lists closed, so equal texts mean equal trees."""

    texts: list[str]
    lines: list[int]


class Difference(NamedTuple):
    line_a: int
    line_b: int


class Reason(NamedTuple):
    """Why a program's text is compared."""

    line: int
    cause: str

    def __str__(self) -> str:
        return f"line {self.line} {self.cause}"


def parse(source: bytes, name: str) -> ast.Module:
    if source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise SourceError(f"{name}: is saved as UTF-16, which Python cannot run; save it as UTF-8")
    # Parsing bytes, not text, honours a BOM or a coding line exactly as an import would.
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
            vars(tree)["source"] = source  # for programs that can read it
            return tree
    except SyntaxError as error:
        place = f"line {error.lineno}: " if error.lineno else ""
        raise SourceError(f"{name}: not valid Python: {place}{error.msg}") from None
    except ValueError as error:
        raise SourceError(f"{name}: not valid Python: {error}") from None
    except (RecursionError, MemoryError):
        raise SourceError(f"{name}: nested too deeply, or too large, for Python's parser") from None


def read_source(path: Path) -> bytes:
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):  # opening a pipe would wait for a writer
            raise SourceError(f"{path}: is a pipe, a socket or a device; give a plain file")
        with path.open("rb") as file:
            source = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise SourceError(f"{path}: {error.strerror}") from None
    if len(source) > MOST_BYTES:
        raise SourceError(f"{path}: larger than the limit of {MOST_BYTES:,} bytes")
    return source


def parse_file(path: Path) -> ast.Module:
    return parse(read_source(path), str(path))


def _without_docstring(node: Documented, keep_docstrings: bool) -> list[ast.stmt]:
    body = node.body
    if not keep_docstrings and ast.get_docstring(node, clean=False) is not None:
        body = body[1:]
    return [] if len(body) == 1 and isinstance(body[0], ast.Pass) else body


@functools.cache
def _meaningful_fields(fields: tuple[str, ...]) -> list[str]:
    return sorted(set(fields) - SPELLING_FIELDS)


def _fields(node: ast.AST, keep_docstrings: bool) -> dict[str, object]:
    """Those that are neither absent nor empty, since Python's versions differ in which of them a node has."""
    fields = {}
    for field in _meaningful_fields(node._fields):
        value = getattr(node, field, None)
        if field == "body" and isinstance(node, Documented):
            value = _without_docstring(node, keep_docstrings)
        elif field == "values" and isinstance(node, ast.JoinedStr):  # some versions pad with empty pieces
            value = [part for part in node.values if getattr(part, "value", None) != ""]
        if value is not None and value != []:
            fields[field] = value
    return fields


def _flatten(tree: ast.Module, keep_docstrings: bool) -> Tokens:
    """In a form that every Python version agrees on."""
    texts: list[str] = []
    lines: list[int] = []
    pending: list[object] = [tree]
    line = 1
    while pending:
        item = pending.pop()
        if type(item) is ast.Name:  # the commonest node by far, and the general way would give the same
            line = item.lineno
            texts += ("Name(ctx,id)", f"{type(item.ctx).__name__}()", ascii(item.id))
            lines += (line, line)
        elif isinstance(item, ast.AST):
            line, fields = getattr(item, "lineno", line), _fields(item, keep_docstrings)
            texts.append(f"{type(item).__name__}({','.join(fields)})")
            pending += reversed(fields.values())
        elif isinstance(item, list):
            texts.append("[")
            pending.append(END_OF_LIST)
            pending += reversed(item)
        elif item is END_OF_LIST:
            texts.append("]")
        else:
            texts.append(hex(item) if type(item) is int else ascii(item))  # decimal conversion has a length limit
        lines.append(line)
    return Tokens(texts, lines)


def tokens(tree: ast.Module) -> Tokens:
    """Docstrings count only in a program that may read them."""
    flat = _flatten(tree, keep_docstrings=False)
    return flat if DOCSTRING_READERS.isdisjoint(flat.texts) else _flatten(tree, keep_docstrings=True)


def digest(tree: ast.Module) -> str:
    """A SHA-256 that equivalent programs share. Records hold it, so it never covers more than the tokens."""
    return hashlib.sha256("\n".join(tokens(tree).texts).encode()).hexdigest()


def text_lines(tree: ast.Module) -> list[str]:
    """Of a tree from `parse`."""
    source = vars(tree)["source"]
    try:
        return importlib.util.decode_source(source).split("\n")
    except (SyntaxError, UnicodeError):  # the parser lets a comment hold bytes that are not UTF-8
        return re.split(r"\r\n?|\n", source.decode(errors="surrogateescape"))


def _name_of(node: ast.AST | None) -> str:
    """The last part of a dotted name."""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _holder(node: ast.AST) -> str:
    """The name of the variable or attribute that holds this item."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return _name_of(node)


def _callee(decorator: ast.AST) -> ast.AST:
    return decorator.func if isinstance(decorator, ast.Call) else decorator


def _names_in_string(text: str) -> list[str]:
    """A string may go to `getattr`, be a template for `format`, or be run by a library."""
    words = re.findall(r"\w+", text)
    if re.fullmatch(r"[\w.:]+", text):
        return words
    if re.fullmatch(r"\S+\.py", text):
        return ["py"]
    fields = re.findall(r"\{\w*([.\[][^\s{}]*)", text)
    may_be_code = re.search(r"[\w)\]}][.(]\w|\b__\w", text)
    readers = [word for word in words if may_be_code and (word in TEXT_READERS or word == "__doc__")]
    return [*re.findall(r"\w+", " ".join(fields)), *readers]


def _names_in(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return [name]
        case ast.Constant(value=str(text)):
            return _names_in_string(text)
        case ast.alias(name=path) | ast.ImportFrom(module=str(path)):
            return path.split(".")
        case ast.MatchClass(kwd_attrs=names):
            return names
    return []


def _cannot_spell_a_reader(text: ast.JoinedStr) -> bool:
    """As in `f"weight_{index}"`."""
    pattern = "".join(str(part.value) if isinstance(part, ast.Constant) else "*" for part in text.values)
    readers = {"__doc__", "getdoc", *TEXT_READERS, *BUILTIN_READERS, *LOOKUPS, *PATH_LOOKUPS, *FORMATTERS}
    return not fnmatch.filter(readers | KERNEL_TEXT | KERNEL_MAKERS | TORCHSCRIPT, pattern)


class Program:
    """Modules that run together, and where they name what. A name stands for all that bear it, in any scope."""

    def __init__(self, trees: Iterable[ast.Module]) -> None:
        self.trees = list(trees)
        self.nodes: list[ast.AST] = [*self.trees]
        self.parents: dict[ast.AST, ast.AST] = {}
        self.mentions: dict[str, list[ast.AST]] = defaultdict(list)
        for node in self.nodes:  # which grows as it is read
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                continue  # prose names nothing
            for name in _names_in(node):
                self.mentions[name].append(node)
            for child in ast.iter_child_nodes(node):
                self.parents[child] = node
                self.nodes.append(child)

    def reasons(self) -> Iterator[Reason]:
        """Each way in which it may reach its text. In doubt, it may."""
        for node, cause in itertools.chain(self._readers(), self._kernel_readers(), self._computed_lookups()):
            yield Reason(getattr(node, "lineno", 1), cause)
        if not TORCHSCRIPT.isdisjoint(self.mentions):
            for tree in self.trees:
                for number, line in enumerate(text_lines(tree), 1):
                    if TYPE_COMMENT.search(line):
                        yield Reason(number, "has a type comment, which TorchScript reads")

    def _uses(self, names: Iterable[str]) -> Iterator[tuple[str, ast.AST]]:
        for name in sorted(self.mentions.keys() & names):
            yield from ((name, node) for node in self.mentions[name] if not self._is_harmless(name, node))

    def _is_harmless(self, name: str, node: ast.AST) -> bool:
        harmless, parent = HARMLESS_ATTRIBUTES.get(name, set()), self.parents[node]
        if isinstance(node, ast.ImportFrom):
            return all(alias.name in harmless for alias in node.names)
        if isinstance(node, ast.alias):  # what is then done with the name decides
            return not node.asname and (bool(harmless) or name in {*KERNEL_MAKERS, *LOOKUPS, *PATH_LOOKUPS})
        return isinstance(parent, ast.Attribute) and not isinstance(node, ast.Constant) and parent.attr in harmless

    def _call_of(self, node: ast.AST) -> ast.Call | None:
        parent = self.parents[node]
        return parent if isinstance(parent, ast.Call) and parent.func is node else None

    def _readers(self) -> Iterator[tuple[ast.AST, str]]:
        for name, node in self._uses(TEXT_READERS):
            yield node, f"names `{name}`"
        imports = (node for tree in self.trees for node in tree.body if isinstance(node, ast.ImportFrom))
        shadowed = {alias.asname or alias.name for node in imports for alias in node.names} & {"compile"}
        for name, node in self._uses(BUILTIN_READERS - shadowed):
            call = self._call_of(node)
            runs_text = name in ("eval", "exec") and call is not None and bool(call.args)  # unlike `model.eval()`
            if isinstance(node, ast.Name) or runs_text:
                yield node, f"names `{name}`"
        for _, node in self._uses(["__doc__"]):
            if isinstance(node, ast.Constant) and node.value != "__doc__":  # `tokens` knows only the bare name
                yield node, "has `__doc__` in a string"
        for _, node in self._uses(["py"]):
            if isinstance(node, ast.Constant):
                yield node, "names a Python file"
        for _, node in self._uses(["modules"]):
            if isinstance(node, ast.alias) or _name_of(getattr(node, "value", None)) == "sys":
                yield node, "names `sys.modules`"

    def _kernel_readers(self) -> Iterator[tuple[ast.AST, str]]:
        uses = self._uses(KERNEL_TEXT)
        readers = [(name, node) for name, node in uses if name == "hash" or not isinstance(node, ast.Name)]
        if readers and self._has_a_loose_kernel():
            yield from ((node, f"names `{name}`, which may be a kernel's") for name, node in readers)

    def _has_a_loose_kernel(self) -> bool:
        """Whether a kernel is anything but defined, called and launched, so that any variable might hold it."""
        functions = [node for node in self.nodes if isinstance(node, ast.FunctionDef) and node.decorator_list]
        decorators: set[ast.AST] = set()
        for function in functions:
            callees = [_callee(node) for node in function.decorator_list]
            if all(_name_of(callee) in KERNEL_DECORATORS for callee in callees):
                decorators.update(callees)
        if any(node not in decorators for _, node in self._uses(KERNEL_MAKERS)):
            return True
        uses = self._uses(function.name for function in functions)
        return not all(self._call_of(node) or self._is_a_bare_launch(node) for _, node in uses)

    def _is_a_bare_launch(self, node: ast.AST) -> bool:
        """A launch returns the compiled kernel, which leads back to the text."""
        grid = self.parents[node]
        call = isinstance(grid, ast.Subscript) and grid.value is node and self._call_of(grid)
        return isinstance(call, ast.Call) and isinstance(self.parents[call], ast.Expr)

    def _computed_lookups(self) -> Iterator[tuple[ast.AST, str]]:
        followed_names: set[str] = set()
        followed_paths: set[str] = set()
        for name, node in self._uses({*LOOKUPS, *PATH_LOOKUPS, *FORMATTERS}):
            call = self._call_of(node)
            if name in FORMATTERS:
                if not isinstance(node, ast.Attribute):
                    continue
                is_written = _name_of(node.value) != "str" and self._is_written([node.value], followed_paths)
            elif not call or any(isinstance(argument, ast.Starred) for argument in call.args):
                is_written = False
            elif name in LOOKUPS:
                given = [*call.args[LOOKUPS[name] :][:1], *(keyword.value for keyword in call.keywords)]
                is_written = self._is_written(given, followed_names, is_one_name=True)
            else:
                is_written = self._is_written(call.args, followed_paths)
            if not is_written:
                yield node, f"may give `{name}` a name that is computed"

    def _is_written(self, values: Iterable[ast.AST], followed: set[str], is_one_name: bool = False) -> bool:
        """Whether these can only be strings that stand in the program as they are, or that come from its caller."""
        pending = list(values)
        while pending:
            match node := pending.pop():
                case ast.Constant() | ast.Attribute(attr="_fields"):
                    pass
                case ast.JoinedStr() if is_one_name and _cannot_spell_a_reader(node):
                    pass
                case ast.Attribute(attr=name) if name not in self._bindings:
                    return False
                case ast.Name(id=name) | ast.Attribute(attr=name):
                    pending += [] if name in followed else self._bindings.get(name, [])
                    followed.add(name)
                case ast.Tuple(elts=parts) | ast.List(elts=parts) | ast.Set(elts=parts) | ast.BoolOp(values=parts):
                    pending += parts
                case ast.Dict():
                    pending += [*filter(None, node.keys), *node.values]
                case ast.IfExp():
                    pending += [node.body, node.orelse]
                case ast.Subscript() if not isinstance(node.slice, ast.Slice):
                    pending.append(node.value)
                case ast.Call() if _name_of(node.func) in COLLECTORS and _name_of(node.func) not in self._bindings:
                    pending += [*node.args, getattr(node.func, "value", node.func)]
                case _:
                    return False
        return True

    @functools.cached_property
    def _bindings(self) -> dict[str, list[ast.AST]]:
        """All that each variable or attribute is given. What cannot be followed stands for itself."""
        bindings: dict[str, list[ast.AST]] = defaultdict(list)
        for node in self.nodes:
            match node:
                case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                    bindings[_holder(node)] += self._stored_in(node)
                case ast.Call(func=ast.Attribute(attr="append" | "extend" | "insert" | "add" | "update") as method):
                    bindings[_holder(method.value)] += [*node.args, *(keyword.value for keyword in node.keywords)]
                case ast.keyword(arg=str(name)):
                    bindings[name].append(node.value)
                case ast.alias(asname=str(name)) | ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)):
                    bindings[name].append(node)
                case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                    bindings[name].append(node)
                case ast.arguments():
                    for name, value in self._passed_to(node):
                        bindings[name].append(value)
        return bindings

    def _stored_in(self, target: ast.AST) -> list[ast.AST]:
        keys: list[ast.AST] = [target.slice] if isinstance(target, ast.Subscript) else []
        while isinstance(target := self.parents[target], ast.Tuple | ast.List | ast.Starred):
            pass
        match target:
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value) | ast.NamedExpr(value=value):
                return [value, *keys]
            case ast.For(iter=value) | ast.comprehension(iter=value):
                return [value, *keys]
        return [target]

    def _passed_to(self, signature: ast.arguments) -> Iterator[tuple[str, ast.AST]]:
        """Each parameter, with each default and each argument by position."""
        function = self.parents[signature]
        owner = self.parents[function]
        name = getattr(function, "name", "lambda")
        positional = [parameter.arg for parameter in (*signature.posonlyargs, *signature.args)]
        named = [parameter.arg for parameter in signature.kwonlyargs]
        yield from zip(reversed(positional), reversed(signature.defaults), strict=False)
        yield from ((parameter, value) for parameter, value in zip(named, signature.kw_defaults, strict=True) if value)
        surplus = [signature.vararg.arg] if signature.vararg else []
        if signature.kwarg:
            yield signature.kwarg.arg, signature

        callers = self._callers(owner.name if name == "__init__" and isinstance(owner, ast.ClassDef) else name)
        decorators = {_name_of(_callee(node)) for node in getattr(function, "decorator_list", [])}
        if callers is None or not decorators.isdisjoint(self._defined):
            yield from ((parameter, signature) for parameter in (*positional, *surplus, *named))
            return
        for call in callers:
            yield from zip(positional, call.args, strict=False)
            is_method = isinstance(owner, ast.ClassDef)
            if is_method:
                yield from zip(positional[1:], call.args, strict=False)
            yield from itertools.product(surplus, call.args[max(len(positional) - is_method, 0) :])

    @functools.cached_property
    def _defined(self) -> set[str]:
        return {node.name for node in self.nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}

    def _callers(self, name: str) -> list[ast.Call] | None:
        """None if it may be called in a way that does not show its arguments."""
        is_implicit = name in ("lambda", "forward") or (name.startswith("__") and name != "__getattr__")
        uses = [node for node in self.mentions.get(name, []) if not isinstance(node, ast.alias) or node.asname]
        if is_implicit or len(uses) > MOST_CALLERS:
            return None
        calls = [call for node in uses if (call := self._call_of(node))]
        spreads = any(isinstance(argument, ast.Starred) for call in calls for argument in call.args)
        spreads |= any(keyword.arg is None for call in calls for keyword in call.keywords)
        return None if spreads or len(calls) < len(uses) else calls


def text_reader(*trees: ast.Module) -> Reason | None:
    """Why these modules may reach their text. The readers of docstrings that `tokens` knows need only those."""
    return next(Program(trees).reasons(), None)


def why_text_counts(a: ast.Module, b: ast.Module) -> Reason | None:
    """Of two trees with the same tokens, in which only a type comment can give one a reason that the other lacks."""
    return text_reader(a) or (text_reader(b) if any(map(TYPE_COMMENT.search, text_lines(b))) else None)


def first_difference(a: ast.Module, b: ast.Module) -> Difference | None:
    """Of trees from `parse`. The text, too, is compared if the programs can reach it."""
    left, right = tokens(a), tokens(b)
    for index, (text_a, text_b) in enumerate(zip(left.texts, right.texts, strict=True)):
        if text_a != text_b:
            return Difference(left.lines[index], right.lines[index])
    for number, (line_a, line_b) in enumerate(itertools.zip_longest(text_lines(a), text_lines(b)), 1):
        if line_a != line_b:
            return Difference(number, number) if why_text_counts(a, b) else None
    return None


class Verdict(NamedTuple):
    difference: Difference | None
    reason: Reason | None  # where only the text differs

    def lines(self, name_a: object, name_b: object) -> list[str]:
        if self.difference is None:
            return ["EQUIVALENT"]
        place = f"first at {name_a}:{self.difference.line_a} and {name_b}:{self.difference.line_b}"
        return ["DIFFERENT", place, *([f"comments and layout count, because {self.reason}"] if self.reason else [])]


def verdict(a: ast.Module, b: ast.Module) -> Verdict:
    difference = first_difference(a, b)
    return Verdict(difference, why_text_counts(a, b) if difference and digest(a) == digest(b) else None)


def _as_text(line: str) -> str:
    """A file's name may hold escapes, which could draw another verdict in a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)


def main(arguments: list[str]) -> int:
    if len(arguments) != 2:
        print("usage: check_equivalence.py A B", file=sys.stderr)
        return 2
    try:
        found = verdict(*(parse_file(Path(argument)) for argument in arguments))
    except SourceError as error:
        print(_as_text(str(error)), file=sys.stderr)
        return 2
    print("\n".join(map(_as_text, found.lines(*arguments))))
    return 0 if found.difference is None else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
