"""Where an archive keeps its files."""

from dataclasses import dataclass
from pathlib import Path

from kernelproof.errors import InputError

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

    @property
    def reruns(self) -> list[Path]:
        return sorted(self.run.with_name("reruns").glob("*.json"))

    def rerun(self, finished_at: str, digest: str) -> Path:
        """A rerun is named after its content, so that no sample in it can change unnoticed."""
        return self.run.with_name("reruns") / f"{finished_at[:10]}-{digest[:16]}.json"


def entries(root: Path) -> list[Entry]:
    names = {path.name for folder in COVERED_FOLDERS for path in (root / folder).glob("*") if path.is_dir()}
    return [Entry(root, name) for name in sorted(names)]


def is_archive(folder: Path) -> bool:
    return (folder / "boards").is_dir() or (folder / CHECKSUMS).is_file()


def find_archive(given: Path | None) -> Path:
    """`given`, else the current folder if it is an archive, else the one installed with kernelproof."""
    package = Path(__file__).resolve().parents[1]
    candidates = [given] if given else [Path(), package / "published", package.parents[1]]
    for folder in candidates:
        if is_archive(folder):
            return folder
    raise InputError(f"{given or Path.cwd()}: not an archive: it has no boards/ folder and no {CHECKSUMS}")
