"""Searches a repository's files for submissions and official results. It follows no link."""

import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from kernelproof.archive.foreign.results import OfficialResult, declared_result, results_in_json, results_in_text
from kernelproof.archive.layout import RESULT, require_inside, result_folders
from kernelproof.errors import InputError
from kernelproof.records.files import MAX_FILE_BYTES, decoded, read_bytes, read_json, read_json_value, sha256
from kernelproof.solution.sources import MOST_BYTES, declared_board

MOST_NAMES = 50_000  # of files and folders
MOST_BYTES_READ = 200_000_000
MOST_RESULTS = 2_000
INSTALLED = ("node_modules", "site-packages", "__pycache__")
RECORD_SUFFIXES = (".json", ".txt", ".log")


@dataclass(frozen=True)
class Source:
    """A Python file that is small enough to have been submitted."""

    path: Path
    board: str | None  # that its first line names
    sha256: str


@dataclass
class Found:
    sources: list[Source] = field(default_factory=list)
    results: list[OfficialResult] = field(default_factory=list)
    our_results: list[Path] = field(default_factory=list)  # each `RESULT.json` that kernelproof wrote
    gaps: list[str] = field(default_factory=list)  # what was not searched, and why


def _is_elsewhere(folder: Path) -> bool:
    """Hidden folders, installed packages and repositories within this one are not the team's work."""
    return folder.name.startswith(".") or folder.name in INSTALLED or os.path.lexists(folder / ".git")


def _files(root: Path, gaps: list[str]) -> Iterator[tuple[Path, int]]:
    """Each with its size. The shallowest come first, so that a limit cuts off what is least likely to matter."""
    pending, names = deque([root]), 0
    while pending:
        folder = pending.popleft()
        try:
            with os.scandir(folder) as listing:
                children = sorted(listing, key=lambda child: child.name)
            for child in children:
                if (names := names + 1) > MOST_NAMES:
                    gaps.append(f"it stopped at the limit of {MOST_NAMES:,} files and folders")
                    return
                if child.is_file(follow_symlinks=False):
                    yield folder / child.name, child.stat().st_size
                elif child.is_dir(follow_symlinks=False) and not _is_elsewhere(folder / child.name):
                    pending.append(folder / child.name)
        except OSError as error:
            gaps.append(f"{folder}: {error.strerror}")


def _read_result_file(path: Path, found: Found) -> None:
    document = read_json(path)
    if "format_version" in document:
        found.our_results.append(path)
    elif "speedup_ci95" in document or {"problem", "submission_sha256", "score_us"} <= document.keys():
        found.results.append(declared_result(path, document))
    else:
        found.results += results_in_json(path, document)


def _read_other_file(path: Path, found: Found) -> None:
    content = read_bytes(path)
    if path.suffix == ".py":
        found.sources.append(Source(path, declared_board(content), sha256(content)))
    elif b"score_us" in content.replace(b"\0", b""):  # which also finds it in UTF-16
        text = decoded(content, path)
        if path.name == RESULT:
            _read_result_file(path, found)
        elif path.suffix == ".json" or (text.startswith("{") and text.rstrip().endswith("}")):
            found.results += results_in_json(path, read_json_value(path))
        else:
            found.results += results_in_text(path, text)


def search(root: Path) -> Found:
    """A `RESULT.json` in one of its usual places must be readable. Any other file that is not is a gap."""
    found, bytes_read = Found(), 0
    usual = dict.fromkeys(require_inside(root, folder / RESULT) for folder in result_folders(root))
    for path in usual:
        _read_result_file(path, found)
    for path, size in _files(root, found.gaps):
        is_source = path.suffix == ".py" and size <= MOST_BYTES["file"]
        if path in usual or not (is_source or path.suffix in RECORD_SUFFIXES):
            continue
        if (bytes_read := bytes_read + min(size, MAX_FILE_BYTES)) > MOST_BYTES_READ:
            found.gaps.insert(0, f"it stopped at the limit of {MOST_BYTES_READ:,} bytes")
            break
        try:
            _read_other_file(path, found)
        except InputError as error:
            found.gaps.append(str(error))
        if len(found.results) > MOST_RESULTS:
            found.gaps.insert(0, f"it stopped at the limit of {MOST_RESULTS:,} results")
            del found.results[max(MOST_RESULTS, len(usual)) :]
            break
    return found
