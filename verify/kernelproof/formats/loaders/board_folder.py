"""A board's own folder, as `new-board` writes it, which is not installed."""

import ast
import contextlib
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from kernelproof.errors import InputError
from kernelproof.formats.loaders import board_outline
from kernelproof.formats.loaders.board_outline import GROUPS, Outline, key_of
from kernelproof.formats.loaders.gathering import gathered, package_files, plain_file
from kernelproof.judge.failed import cause_of_death
from kernelproof.judge.host.process import kill_group
from kernelproof.judge.host.submission import JUDGES_MODULES
from kernelproof.judge.sandbox.environment import cleared_environment
from kernelproof.judge.sandbox.policy import chosen_confinement
from kernelproof.plugin.board import Board
from kernelproof.plugin.registry import PLUGIN_GROUP, shipped_board
from kernelproof.records.files import MAX_FILE_BYTES, read_text
from kernelproof.records.origin import Origin
from kernelproof.records.survey import SURVEY

BOARD, PROJECT, CASES = "board", "pyproject.toml", "cases.py"
OUTLINE_LIMIT_S = 60
LONGEST_MESSAGE = 300


def is_one(folder: Path) -> bool:
    return (folder / PROJECT).exists() or (folder / CASES).exists()


def _entry_point(project: Path) -> str:
    try:
        (entry_point,) = tomllib.loads(read_text(project))["project"]["entry-points"][PLUGIN_GROUP].values()
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{project}: not valid TOML: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(f'{project}: must have exactly one entry point in the group "{PLUGIN_GROUP}"') from None
    return str(entry_point).replace(" ", "")


def _package_of(entry_point: str) -> str:
    return entry_point.partition(":")[0].partition(".")[0]


def read(folder: Path, sizes: dict[str, str]) -> Origin:
    """`folder` is the project's, or else the package's own, whose `cases.py` then defines `BOARD`."""
    if sizes:
        raise InputError(f"{folder}: a board states its own cases, so --set does not apply; --case chooses among them")
    if (folder / PROJECT).exists():
        name = _package_of(entry_point := _entry_point(folder / PROJECT))
        places = [folder / "src" / name, folder / name] if name.isidentifier() else []
        if not (package := next((place for place in places if place.is_dir()), None)):
            raise InputError(f"{folder}: has no package `{name}`, at its top or in src/")
    else:
        package = folder.resolve()
        entry_point = f"{package.name}.{Path(CASES).stem}:BOARD"
    paths = package_files(plain_file(package))
    return gathered(folder, paths, format=BOARD, label=package.name, entry=entry_point, sizes={})


def _printed_outline(origin: Origin, where: Path, sandbox: bool) -> str:
    memory_bytes = chosen_confinement(sandbox).memory_limit_bytes or 0
    environment = (cleared_environment() if sandbox else dict(os.environ)) | {"OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory(prefix="kernelproof-") as folder, tempfile.TemporaryFile() as printed:
        origin.unpack(Path(folder))
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", board_outline.__name__, folder, origin.entry, str(memory_bytes)],
            stdin=subprocess.DEVNULL,
            stdout=printed,
            stderr=subprocess.DEVNULL,
            cwd=folder,
            env=environment,
            start_new_session=True,
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(OUTLINE_LIMIT_S)
            status = process.returncode
        finally:
            kill_group(process)
        if status != 0:
            cause = f"it took more than {OUTLINE_LIMIT_S} s" if status is None else cause_of_death(status)
            raise InputError(f"{where}: the board could not be loaded: {cause}")
        printed.seek(0)
        return printed.read(MAX_FILE_BYTES).decode(errors="replace")


def _outline(origin: Origin, where: Path, sandbox: bool) -> Outline:
    printed = _printed_outline(origin, where, sandbox)
    try:
        if "error" in (answer := ast.literal_eval(printed)):
            raise InputError(f"{where}: the board could not be loaded: {str(answer['error'])[:LONGEST_MESSAGE]}")
        return Outline.model_validate(answer)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        raise InputError(f"{where}: its cases' parameters must be plain numbers, strings and containers") from None


def _functions(outline: Outline) -> dict[str, Any]:
    """Rebuilds each function that the board has as a look-up in its table."""
    hidden, bounds, least_work, most_work = outline.hidden, outline.bounds, outline.least_work, outline.most_work
    functions = {
        "draw_hidden": hidden and (lambda random, is_small: random.choice(hidden[is_small])),
        "bounds": bounds and (lambda params: bounds[key_of(params)]),
        "least_work": least_work and (lambda case: least_work[key_of(case.identity)]),
        "most_work": most_work and (lambda case: most_work[key_of(case.identity)]),
    }
    return {name: function for name, function in functions.items() if function}


def board_of(origin: Origin, where: Path, sandbox: bool) -> Board:
    if (package := _package_of(origin.entry)) in (*JUDGES_MODULES, *sys.stdlib_module_names):
        raise InputError(f"{where}: its package would shadow the module `{package}`; rename it")
    outline = _outline(origin, where, sandbox)
    if shipped_board(name := outline.settings.name) or name.lower() == SURVEY:
        raise InputError(f'{where}: the name "{name}" is kernelproof\'s own; give the board another')
    cases: dict[str, Any] = {group: outline.cases.get(group, ()) for group in GROUPS}
    return Board(**dict(outline.settings), **cases, **_functions(outline), statement=outline.statement, origin=origin)
