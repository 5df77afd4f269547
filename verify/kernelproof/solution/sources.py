"""A solution: one Python file, or a folder with a `solution.toml`, an entry file and its neighbours."""

import ast
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import ConfigDict

import check_equivalence
from kernelproof.errors import InputError
from kernelproof.records.base import Record
from kernelproof.records.files import decoded, nested_too_deeply, read_bytes, require_within_limits, sha256, validate
from kernelproof.records.run import Form

HEADER = re.compile(rb"(?:\xef\xbb\xbf)?# okc: problem=([\w-]+)[ \t]*(?:\r|\n|$)")
MANIFEST, LONE_FILE = "solution.toml", "submission.py"
MOST_BYTES = {"file": 1_000_000, "folder": 4_000_000}
MOST_FILES = 256
MOST_LEVELS, LONGEST_PATH = 16, 255  # of a file's path within a solution, the latter in bytes
MOST_MANIFEST_BYTES = 10_000  # tomllib's time and memory grow with the square of a dotted key's length
RUNS = "runs"  # where the judge saves runs unless it is told otherwise
PORTABLE_NAME = re.compile(r"\w[\w.+ -]*")


class Manifest(Record):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True, str_min_length=1)

    board: str | None = None  # as for a problem that is given as a path
    entry: str
    team: str | None = None


def header_line(board: str) -> str:
    return f"# okc: problem={board}"


def declared_board(source: bytes) -> str | None:
    match = HEADER.match(source)
    return match[1].decode() if match else None


@dataclass(frozen=True)
class Solution:
    path: Path  # of the file or the folder, for messages
    files: Mapping[str, bytes]  # by their paths within it, in order
    manifest: Manifest | None = None

    @property
    def form(self) -> Form:
        return "folder" if self.manifest else "file"

    @property
    def entry(self) -> str:
        return self.manifest.entry if self.manifest else LONE_FILE

    @property
    def board(self) -> str | None:
        return self.manifest.board if self.manifest else declared_board(self.files[LONE_FILE])

    @property
    def team(self) -> str | None:
        return self.manifest.team if self.manifest else None

    @property
    def modules(self) -> dict[str, bytes]:
        return {name: source for name, source in self.files.items() if name.endswith(".py")}

    @property
    def sha256(self) -> str:
        """Of a folder, that of what `sha256sum` prints for its files."""
        listing = "".join(f"{sha256(content)}  {name}\n" for name, content in self.files.items())
        return sha256(listing.encode() if self.manifest else self.files[LONE_FILE])

    def import_paths(self, folder: Path) -> list[Path]:
        """Were it in that folder. As for a script, the entry file's neighbours come first."""
        return list(dict.fromkeys([(folder / self.entry).parent, folder])) if self.manifest else []

    def where(self, name: str) -> Path:
        return self.path / name if self.manifest else self.path

    def trees(self) -> dict[str, ast.Module]:
        return {name: check_equivalence.parse(source, str(self.where(name))) for name, source in self.modules.items()}


def _require_size(path: Path, size: int, form: Form) -> None:
    if size > MOST_BYTES[form]:
        raise InputError(f"{path}: {size:,} bytes; a submission may have {MOST_BYTES[form]:,}")


def solution_of_file(path: Path, source: bytes) -> Solution:
    _require_size(path, len(source), "file")
    return Solution(path, {LONE_FILE: source})


def _toml(path: Path, content: bytes) -> dict[str, Any]:
    if len(content) > MOST_MANIFEST_BYTES:
        raise InputError(f"{path}: larger than the limit of {MOST_MANIFEST_BYTES:,} bytes")
    try:
        document = tomllib.loads(decoded(content, path))
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None
    except RecursionError:
        raise nested_too_deeply(path) from None
    require_within_limits(document, path)
    return document


def _manifest(path: Path, files: Mapping[str, bytes]) -> Manifest:
    if MANIFEST not in files:
        raise InputError(f"{path}: No such file or directory")
    manifest = validate(Manifest, _toml(path, files[MANIFEST]), path)
    entry = PurePosixPath(manifest.entry.replace("\\", "/"))
    if entry.is_absolute() or ".." in entry.parts:
        raise InputError(f"{path}: the entry {manifest.entry} leaves the folder")
    if entry.suffix != ".py" or str(entry) not in files:
        raise InputError(f"{path}: the entry {manifest.entry} is not a .py file in the folder")
    if (named := declared_board(files[str(entry)])) not in (None, manifest.board):
        stated = f"the board {manifest.board}" if manifest.board else "no board"
        raise InputError(f"{path}: names {stated}, but the first line of {entry} names {named}")
    return manifest.model_copy(update={"entry": str(entry)})


def _require_short_path(folder: Path, name: str) -> None:
    if name.count("/") >= MOST_LEVELS:
        raise InputError(f"{folder}: its folders are nested more than the limit of {MOST_LEVELS} levels")
    if len(name.encode(errors="replace")) > LONGEST_PATH:
        raise InputError(f"{folder}: the path {name[:40]}... is longer than the limit of {LONGEST_PATH} bytes")


def solution_of_folder(folder: Path, files: Mapping[str, bytes]) -> Solution:
    _require_size(folder, sum(map(len, files.values())), "folder")
    if len(files) > MOST_FILES:
        raise InputError(f"{folder}: a solution may have {MOST_FILES} files")
    spellings: dict[str, str] = {}
    for name, content in files.items():
        _require_short_path(folder, name)
        if clash := next((parent for parent in PurePosixPath(name).parents if str(parent) in files), None):
            raise InputError(f"{folder}: {clash} is both a file and a folder")
        if not all(PORTABLE_NAME.fullmatch(part) for part in name.split("/")):
            raise InputError(f'{folder}: "{name}" is no name that every system can store; use letters, digits, _ and -')
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise InputError(f"{folder}: {other} and {name} differ only in case")
        if b"\0" in content and name != MANIFEST:
            raise InputError(f"{folder / name}: not a text file, so it cannot be among a solution's sources")
    return Solution(folder, dict(sorted(files.items())), _manifest(folder / MANIFEST, files))


def is_source(name: PurePosixPath) -> bool:
    """Notes, and what editors, Python and the judge leave in a folder, are not."""
    is_litter = any(part.startswith(".") or part == "__pycache__" for part in name.parts) or name.name.endswith("~")
    return not (is_litter or name.parts[0] == RUNS or name.suffix == ".md")


def _source_files(folder: Path, top: Path) -> Iterator[tuple[str, bytes]]:
    for path in sorted(folder.iterdir()):
        if not is_source(name := PurePosixPath(path.relative_to(top).as_posix())):
            continue
        _require_short_path(top, str(name))
        if path.is_symlink() or not (path.is_dir() or path.is_file()):
            raise InputError(f"{path}: is a link or a special file; a solution has plain files only")
        yield from _source_files(path, top) if path.is_dir() else [(str(name), read_bytes(path))]


def is_solution_folder(path: Path) -> bool:
    return os.path.lexists(path / MANIFEST)


def _read_folder(folder: Path) -> dict[str, bytes]:
    """Stops at the file that passes a limit."""
    files: dict[str, bytes] = {}
    for name, content in _source_files(folder, folder):
        files[name] = content
        if len(files) > MOST_FILES or sum(map(len, files.values())) > MOST_BYTES["folder"]:
            break
    return files


def read_solution(path: Path) -> Solution:
    path = path.parent if path.name == MANIFEST else path
    if path.is_dir():
        return solution_of_folder(path, _read_folder(path))
    return solution_of_file(path, read_bytes(path))


def top_level_modules(files: Iterable[Path], import_paths: Sequence[Path]) -> Iterator[tuple[Path, str]]:
    """Each module or package that these files make importable, and its name."""
    for file in files:
        for folder in import_paths:
            if file.suffix == ".py" and file.is_relative_to(folder):
                top = folder / file.relative_to(folder).parts[0]
                yield top, top.name.removesuffix(".py")


def imported_modules(tree: ast.Module) -> Iterator[str]:
    """All that an import statement may name. What follows `from a import` may be a module too, or may not."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
