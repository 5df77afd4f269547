"""Where an archive keeps its files."""

import os
from dataclasses import dataclass
from pathlib import Path

from kernelproof.errors import InputError

PACKAGE = Path(__file__).resolve().parents[1]  # kernelproof's own folder
CHECKSUMS = "SHA256SUMS"
COVERED_FOLDERS = ("boards", "results")


@dataclass(frozen=True)
class Entry:
    """The paths of one board in the archive at `root`."""

    root: Path
    board: str

    @property
    def submission(self) -> Path:
        return self.root / "boards" / self.board / "submission.py"

    @property
    def result(self) -> Path:
        return self.submission.with_name("RESULT.json")

    @property
    def readme(self) -> Path:
        return self.submission.with_name("README.md")

    @property
    def run(self) -> Path:
        return self.root / "results" / self.board / "run.json"

    @property
    def judged(self) -> Path:
        return self.run.with_name("judged.py.gz")

    def earlier(self, submission_sha256: str) -> Path:
        """Judged bytes that were published before, and that some evidence is about."""
        return self.run.with_name("earlier") / f"{submission_sha256}.py.gz"

    @property
    def reruns(self) -> list[Path]:
        return sorted(self.run.with_name("reruns").glob("*.json"))

    def rerun(self, finished_at: str, digest: str) -> Path:
        """A rerun is named after its content, so that no sample in it can change unnoticed."""
        return self.run.with_name("reruns") / f"{finished_at[:10]}-{digest[:16]}.json"

    @property
    def integrations(self) -> list[Path]:
        return sorted(self.run.with_name("integration").glob("*.json"))

    def integration(self, finished_at: str, digest: str) -> Path:
        return self.run.with_name("integration") / self.rerun(finished_at, digest).name

    @property
    def servings(self) -> list[Path]:
        return sorted(self.run.with_name("serving").glob("*.json"))

    def serving(self, finished_at: str, digest: str) -> Path:
        return self.run.with_name("serving") / self.rerun(finished_at, digest).name

    @property
    def attestations(self) -> list[Path]:
        return sorted(self.run.with_name("attestations").glob("*.json"))

    def attestation(self, run_digest: str, signature_digest: str) -> Path:
        return self.run.with_name("attestations") / f"{run_digest[:16]}-{signature_digest[:8]}.json"


def answer_to(rerun: Path) -> Path:
    return rerun.with_suffix(".answer.txt")


def signature_of(statement: Path) -> Path:
    return statement.with_name(statement.name + ".sig")


def entries(root: Path) -> list[Entry]:
    names = {path.name for folder in COVERED_FOLDERS for path in (root / folder).glob("*") if path.is_dir()}
    return [Entry(root, name) for name in sorted(names)]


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


def is_archive(folder: Path) -> bool:
    return (folder / "boards").is_dir() or (folder / CHECKSUMS).is_file() or bool(result_folders(folder))


def find_archive(given: Path | None) -> Path:
    """`given`, else the current folder if it is an archive, else the one installed with kernelproof."""
    candidates = [given] if given else [Path(), PACKAGE / "published", PACKAGE.parents[1]]
    for folder in candidates:
        if is_archive(folder):
            return folder
    raise InputError(f"{given or Path.cwd()}: not an archive: it has no boards/, {CHECKSUMS} or */RESULT.json")
