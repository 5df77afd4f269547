"""A problem in one Python file: a plain one with `get_inputs` and `reference`, or one of KernelBench's."""

import ast
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelproof.errors import InputError
from kernelproof.formats.loaders.gathering import gathered, neighbours_of, parsed, text_of
from kernelproof.formats.loaders.reference_board import reference_board
from kernelproof.formats.loaders.sizes import require_known, values_of
from kernelproof.formats.loaders.tolerance import WORST_ELEMENT, Tolerance
from kernelproof.plugin.board import VARIATIONS, Board, Variation
from kernelproof.records.origin import Origin

PLAIN, KERNELBENCH = "plain", "KernelBench"
ENTRY = "__problem__.py"  # whatever its author called it, which could be the name of one of Python's modules
NEEDED = {PLAIN: ("get_inputs", "reference"), KERNELBENCH: ("get_inputs", "get_init_inputs", "Model")}
PLAIN_SETTINGS = ("ATOL", "RTOL", "VARIATIONS")
# KernelBench runs in FP32 unless it is told otherwise, and compares by `torch.allclose`.
KERNELBENCH_TOLERANCE = Tolerance(atol=1e-4, rtol=1e-4, non_finite=("inf", "-inf"))
# A plain file's `atol` and `rtol`, by the bytes of an output's floating-point type. Integers must be exact.
PLAIN_TOLERANCES = {1: 1e-2, 2: 1e-2, 4: 1e-4, 8: 1e-7}


def assigned_names(statement: ast.AST) -> list[str]:
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return []
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    nodes = (node for target in targets for node in ast.walk(target))
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def _defined_names(block: ast.AST) -> Iterator[str]:
    """Looks at the top level, and in its `if`, `try` and `with` blocks."""
    for node in ast.iter_child_nodes(block):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.asname or alias.name for alias in node.names)
        else:
            yield from assigned_names(node)
            yield from _defined_names(node)


def _format_of(tree: ast.Module, path: Path) -> str:
    names = set(_defined_names(tree))
    format = KERNELBENCH if "Model" in names and "reference" not in names else PLAIN
    if missing := [name for name in NEEDED[format] if name not in names]:
        if path.with_name("task.yml").is_file():
            raise InputError(f"{path}: is a part of a GPU MODE task; give --problem its folder, {path.parent}")
        by_name = ", and `import *` does not count" if "*" in names else ""
        raise InputError(
            f"{path}: defines no `{missing[0]}`{by_name}; a problem's file has `get_inputs` and `reference`,"
            " or KernelBench's `Model`, `get_inputs` and `get_init_inputs`"
        )
    return format


def read(path: Path, sizes: dict[str, str]) -> Origin:
    format, paths = _format_of(parsed(text_of(path), path), path), {ENTRY: path} | neighbours_of(path)
    return gathered(path, paths, format=format, label=path.stem, entry=ENTRY, sizes=sizes)


def plain_settings(tree: ast.Module, where: Path) -> dict[str, Any]:
    """They are literals, so that a reader knows them without running anything."""
    settings = {}
    for statement in tree.body:
        for name in set(assigned_names(statement)).intersection(PLAIN_SETTINGS):
            match statement:
                case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
                    names = [getattr(target, "id", None) for target in targets]
                    node = dict(zip(names, values, strict=False)).get(name)
                case _:
                    node = getattr(statement, "value", None)
            try:
                settings[name] = ast.literal_eval(node or "")
            except (ValueError, TypeError, SyntaxError):
                raise InputError(f"{where}:{statement.lineno}: {name} must be a literal") from None
    for name in settings.keys() & {"ATOL", "RTOL"}:
        if not (isinstance(settings[name], int | float) and 0 <= settings[name] < math.inf):
            raise InputError(f"{where}: {name} must be a number, 0 or more")
    return settings


def _variations(settings: dict[str, Any], where: Path) -> list[Variation]:
    wanted = settings.get("VARIATIONS", VARIATIONS)
    if not isinstance(wanted, tuple | list) or not all(how in VARIATIONS for how in wanted):
        raise InputError(f"{where}: VARIATIONS must list some of {', '.join(VARIATIONS)}")
    return [how for how in VARIATIONS if how in wanted]


def _statement(tree: ast.Module, subject: str, tolerance: str) -> str:
    subjects = (node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == subject)
    described = ast.get_docstring(tree) or next(map(ast.get_docstring, subjects), None)
    return "\n\n".join(filter(None, [described, tolerance]))


def _plain_tolerance(settings: dict[str, Any]) -> str:
    by_type = ", ".join(f"{value:g} for {8 * size} bits" for size, value in PLAIN_TOLERANCES.items() if size > 1)
    atol, rtol = (f"{settings[name]:g}" if name in settings else "the default" for name in ("ATOL", "RTOL"))
    default = "" if settings.keys() >= {"ATOL", "RTOL"} else f" The default is {by_type}."
    return f"Integers must be exact. For other outputs `atol` is {atol} and `rtol` is {rtol}.{default}"


def board_of(origin: Origin, where: Path) -> Board:
    tree, is_plain = parsed(origin.files[origin.entry], where), origin.format == PLAIN
    assigned = dict.fromkeys(name for statement in tree.body for name in assigned_names(statement))
    require_known(origin.sizes, [name for name in assigned if name not in (*PLAIN_SETTINGS, *NEEDED[PLAIN])], where)
    settings, cases = plain_settings(tree, where) if is_plain else {}, [{"sizes": values_of(origin.sizes)}]
    tolerance = _plain_tolerance(settings) if is_plain else str(KERNELBENCH_TOLERANCE)
    return reference_board(
        origin,
        problem="plain:PlainProblem" if is_plain else "kernelbench:KernelBenchProblem",
        adapter="plain" if is_plain else "kernelbench",
        defines="kernel_fn" if is_plain else "ModelNew",
        statement=_statement(tree, "reference" if is_plain else "Model", tolerance),
        tests=cases,
        timed=cases,
        bounds=lambda _: {WORST_ELEMENT: 1},
        has_weights=not is_plain,
        variations=_variations(settings, where),
    )
