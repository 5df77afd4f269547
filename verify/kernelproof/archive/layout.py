"""Where an archive keeps its files."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kernelproof import PACKAGE
from kernelproof.errors import InputError
from kernelproof.records.files import read_text, sha256
from kernelproof.records.run import Form, Run
from kernelproof.records.survey import SURVEY
from kernelproof.solution.packed import SUFFIXES
from kernelproof.solution.sources import LONE_FILE

CHECKSUMS, RESULT, SETTINGS = "SHA256SUMS", "RESULT.json", "kernelproof.json"
COVERED_FOLDERS = ("boards", "results")
ENTRIES, STORED_BOARDS, INDEX = "entries", "boards", "index.json"  # the last two in `results/<board>`
OWN_FILES = ("RESULT.json", LONE_FILE, "solution", "run.json", "reruns", "earlier")  # any of them shows an entry
PLAIN_TEAM = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)$)[a-z0-9][\w-]{0,63}", re.ASCII | re.IGNORECASE)


Kind = Literal["reruns", "earlier", "integration", "serving", "attestations"]  # the folders beside a run


def place_of(track: str, team: str) -> str:
    """A team's name is free text, so any that is not a safe folder's gets one that is made from it."""
    if PLAIN_TEAM.fullmatch(team):
        return f"{track}/{team}"
    words = re.findall("[a-z0-9]+", team.lower())
    return f"{track}/{'-'.join(['-'.join(words)[:40] or 'team', sha256(ascii(team).encode())[:8]])}"


def entry_label(board: str, place: str | None, team: str | None) -> str:
    """With the team's name, which its folder's need not be."""
    return f"{board} ({place.partition('/')[0]}/{team})" if place else board


def record_name(finished_at: str, digest: str) -> str:
    """After its content, so that no sample in it can change unnoticed."""
    return f"{finished_at[:10]}-{digest[:16]}.json"


@dataclass(frozen=True)
class Entry:
    """The paths of one team's solution to a board on a track, in the archive at `root`."""

    root: Path
    board: str
    place: str | None = None  # "<track>/<team>", or None for the archive's own entry on the board's first track

    def _within(self, top: str) -> Path:
        return self.root.joinpath(top, self.board, *((ENTRIES, self.place) if self.place else ()))

    @property
    def result(self) -> Path:
        return self._within("boards") / "RESULT.json"

    @property
    def readme(self) -> Path:
        return self.result.with_name("README.md")

    def solution(self, form: Form) -> Path:
        return self.result.with_name(LONE_FILE if form == "file" else "solution")

    @property
    def run(self) -> Path:
        return self._within("results") / "run.json"

    def judged(self, form: Form) -> Path:
        return self.run.with_name(f"judged{SUFFIXES[form]}")

    def earlier(self, submission_sha256: str, form: Form) -> Path:
        """Judged bytes that were published before."""
        return self.run.with_name("earlier") / f"{submission_sha256}{SUFFIXES[form]}"

    def records(self, kind: Kind) -> list[Path]:
        return sorted(self.run.with_name(kind).glob("*.json"))

    def record(self, kind: Kind, finished_at: str, digest: str) -> Path:
        return self.run.with_name(kind) / record_name(finished_at, digest)

    def earlier_run(self, digest: str) -> Path | None:
        return next((path for path in self.records("earlier") if path.stem.endswith(f"-{digest[:16]}")), None)

    def attestation(self, run_digest: str, signature_digest: str) -> Path:
        return self.run.with_name("attestations") / f"{run_digest[:16]}-{signature_digest[:8]}.json"


def board_file(root: Path, board: str, run: Run) -> Path:
    """The record of the board that the run was judged under."""
    stem = run.board_digest[:16] if run.board_digest else f"format-2-{run.protocol.name}"
    return root / "results" / board / STORED_BOARDS / f"{stem}.json"


def index_file(root: Path, board: str) -> Path:
    return root / "results" / board / INDEX


def survey_folder(root: Path) -> Path:
    return root / "results" / SURVEY


def answer_to(rerun: Path) -> Path:
    return rerun.with_suffix(".answer.txt")


def disputed_by(rerun: Path) -> Path:
    """Has a line with the digest of each run that the rerun disputed when that was replaced."""
    return rerun.with_suffix(".disputes.txt")


def signature_of(statement: Path) -> Path:
    return statement.with_name(statement.name + ".sig")


def entries(root: Path) -> list[Entry]:
    """By board, each with the archive's own entry first."""
    found = set()
    for folder in (path for top in COVERED_FOLDERS for path in (root / top).glob("*") if path.is_dir()):
        if folder == survey_folder(root):
            continue
        places = [f"{path.parent.name}/{path.name}" for path in folder.glob(f"{ENTRIES}/*/*") if path.is_dir()]
        has_own = not places or any((folder / name).exists() for name in OWN_FILES)
        found |= {(folder.name, place) for place in places + [""] * bool(has_own)}
    return [Entry(root, board, place or None) for board, place in sorted(found)]


def result_folders(root: Path) -> list[Path]:
    """Teams put their boards at the top or under `boards/`, or publish one alone."""
    patterns = ("RESULT.json", "*/RESULT.json", "boards/*/RESULT.json")
    return sorted(path.parent for pattern in patterns for path in root.glob(pattern))


def require_inside(root: Path, path: Path) -> Path:
    """No name or link in a stranger's archive may lead to a file outside it, or to a device or a pipe."""
    if "\0" in str(path) or not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root)):
        raise InputError(f"{path}: leads outside the archive")
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise InputError(f"{path}: not a plain file")
    return path


def covered_files(root: Path) -> Iterator[Path]:
    """The settings and all under the folders that the checksums cover. Only a link or special file can lead outside."""
    if require_inside(root, root / SETTINGS).is_file():
        yield root / SETTINGS
    pending = [require_inside(root, root / folder) for folder in COVERED_FOLDERS if (root / folder).is_dir()]
    while pending:
        with os.scandir(folder := pending.pop()) as children:
            for child in children:
                path = folder / child.name
                if child.is_dir(follow_symlinks=False):
                    pending.append(path)
                elif child.is_file(follow_symlinks=False) or require_inside(root, path).is_file():
                    yield path
                elif path.is_dir():
                    raise InputError(f"{path}: is a link to a folder, which would hide its files from the checksums")


def _mentions(path: Path, *patterns: str) -> bool:
    """For telling layouts apart, which must not fail on whatever a folder holds."""
    try:
        text = read_text(path)
    except InputError:
        return False
    return all(re.search(pattern, text) for pattern in patterns)


def has_our_layout(root: Path) -> bool:
    """Any one trace of it is enough, so that removing the others does not get an archive a laxer audit."""
    if _mentions(root / SETTINGS, '"format_version"', '"team"'):
        return True
    for entry in entries(root):
        if any(os.path.lexists(entry.judged(form)) for form in SUFFIXES):
            return True
        if any(_mentions(path, '"format_version"', '"submission_sha256"') for path in (entry.result, entry.run)):
            return True
    judged_names = "|".join(re.escape(f"judged{suffix}") for suffix in SUFFIXES.values())
    return _mentions(root / CHECKSUMS, rf"results[/\\]\S{{1,300}}[/\\]({judged_names})")


def is_archive(folder: Path) -> bool:
    """At a glance, and by content: unrelated projects also have a `boards/`, a list of checksums or a `RESULT.json`."""
    try:
        records = (found / RESULT for found in result_folders(folder))
        return any(_mentions(path, '"submission_sha256"', '"score_us"') for path in records) or has_our_layout(folder)
    except PermissionError:
        return False


def installed_archives() -> list[Path]:
    """Where a wheel has ours, and where a checkout does."""
    return [PACKAGE / "published", PACKAGE.parents[1]]


def find_archive(given: Path | None) -> Path:
    """`given`, else the current folder if it is an archive, else the one installed with kernelproof.

    Only an audit's search can tell whether the folder that is given has anything in it.
    """
    if given:
        if not given.is_dir():
            raise InputError(f"{given}: not an archive: there is no such folder")
        return given
    for folder in (Path(), *installed_archives()):
        if is_archive(folder):
            return folder
    raise InputError(f"{Path.cwd()}: not an archive, and none is installed; give an archive's folder")
