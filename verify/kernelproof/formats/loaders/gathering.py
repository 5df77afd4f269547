"""Gathers a problem's files into the record that is stored with its runs."""

import ast
import base64
import sys
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import check_equivalence
from kernelproof.errors import InputError
from kernelproof.judge.host.submission import JUDGES_MODULES
from kernelproof.records.files import read_bytes, read_text, validate
from kernelproof.records.origin import Origin
from kernelproof.solution.sources import imported_modules, is_source

MOST_BYTES = 6_000_000  # so that a run, with the problem in base64, stays within the limit on a record
MOST_FILES = 1000


def text_of(path: Path) -> str:
    """Gives the same text however an editor has saved the file, since the board's name follows from it."""
    return read_text(path).rstrip() + "\n"


def parsed(text: str, where: Path) -> ast.Module:
    return check_equivalence.parse(text.encode(), str(where))


def plain_file(path: Path) -> Path:
    """A link could put any file of the user's into a record that is then shared."""
    if path.is_symlink():
        raise InputError(f"{path}: is a link; a problem has plain files only")
    return path


def package_files(package: Path) -> dict[str, Path]:
    """Gives its files, by their paths from the package's parent."""
    paths = {PurePosixPath(package.name, *path.relative_to(package).parts): path for path in package.rglob("*")}
    sources = {str(name): plain_file(path) for name, path in sorted(paths.items()) if is_source(name)}
    return {name: path for name, path in sources.items() if path.is_file()}


def _files_of(module: str, top: Path) -> dict[str, Path]:
    """Gives the files in `top` that importing it needs. A folder with no `__init__.py` gives only the module named."""
    place = top
    for name in module.split("."):
        place /= name
        if (place / "__init__.py").is_file():
            paths = list(package_files(plain_file(place)).values())
        elif place.with_suffix(".py").is_file():
            paths = [plain_file(place.with_suffix(".py"))]
        elif plain_file(place).is_dir():
            continue
        else:
            break
        return {path.relative_to(top).as_posix(): path for path in paths}
    return {}


def neighbours_of(script: Path) -> dict[str, Path]:
    """The modules and packages beside a script that it imports, and that those import in turn."""
    found: dict[str, Path] = {}
    others, pending = {*sys.stdlib_module_names, *JUDGES_MODULES, script.stem}, [script]
    while pending:
        path = pending.pop()
        for module in sorted(set(imported_modules(parsed(text_of(path), path)))):
            if module.partition(".")[0] not in others:
                files = _files_of(module, script.parent)
                pending += [file for name, file in files.items() if name not in found and file.suffix == ".py"]
                found |= files
    return found


def gathered(
    where: Path, paths: Mapping[str, Path], *, format: str, label: str, entry: str, sizes: Mapping[str, str]
) -> Origin:
    """`paths` has each file by its name in the record. Those that a loader or Python reads are kept as text."""
    if len(paths) > MOST_FILES or sum(path.stat().st_size for path in paths.values() if path.exists()) > MOST_BYTES:
        raise InputError(f"{where}: a problem may have {MOST_FILES:,} files of {MOST_BYTES:,} bytes in all")
    files, blobs = {}, {}
    for name, path in sorted(paths.items()):
        if name.endswith((".py", ".json", ".jsonl", ".yml")):
            files[name] = text_of(path)
        else:
            blobs[name] = base64.b64encode(read_bytes(path)).decode()
        if name.endswith(".py"):
            parsed(files[name], path)
    label = label.encode(errors="replace").decode()  # a file's name need not be valid UTF-8
    about = {"format": format, "label": label, "entry": entry, "sizes": dict(sizes)}
    return validate(Origin, about | {"files": files, "blobs": blobs}, where)
