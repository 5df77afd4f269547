"""Archives in the layout that teams published after the challenge: a record and a cleaned-up file for each board.

They ship no samples and seldom the judged files, so most of their links have no evidence.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kernelproof.archive import checksums
from kernelproof.archive.layout import CHECKSUMS, require_inside
from kernelproof.archive.links import Link
from kernelproof.errors import InputError
from kernelproof.plugin.registry import shipped_board
from kernelproof.records.files import read_bytes, read_record, sha256
from kernelproof.records.result import ChallengeResult
from kernelproof.solution.equivalence import equivalence_faults
from kernelproof.solution.sources import Solution, solution_of_file


def _read_file(path: Path) -> Solution:
    return solution_of_file(path, read_bytes(path))


@dataclass(frozen=True)
class ForeignEntry:
    folder: Path
    board: str  # the folder's name, unless the record lies alone
    result: ChallengeResult
    submission: Solution | None
    original: Solution | None  # the file that is said to be the judged one

    @classmethod
    def read(cls, root: Path, folder: Path, originals: Path | None) -> "ForeignEntry":
        record, published = (require_inside(root, folder / name) for name in ("RESULT.json", "submission.py"))
        result = read_record(ChallengeResult, record)
        submission = _read_file(published) if published.exists() else None
        if not result.problem.replace("-", "_").isidentifier():  # it becomes a part of paths
            raise InputError(f"{record}: problem is no board's name")
        board = result.problem if folder == root else folder.name
        names = (f"{board}.py", f"{board}/submission.py", f"boards/{board}/submission.py")
        original = next((originals / name for name in names if originals and (originals / name).exists()), None)
        if original is None and submission is not None and submission.sha256 == result.submission_sha256:
            original = published
        return cls(folder, board, result, submission, _read_file(original) if original else None)

    @property
    def path(self) -> Path:
        return self.folder / "submission.py"

    @property
    def judged(self) -> Solution | None:
        return self.original if self.original and self.original.sha256 == self.result.submission_sha256 else None


def _arithmetic(entry: ForeignEntry) -> Iterator[str]:
    result, name = entry.result, entry.board
    low, high = result.speedup_ci95
    if result.problem != name:
        yield f"it is a record of {result.problem}"
    if not result.passed:
        yield "it did not pass"
    if not math.isclose(result.score_us * result.speedup, result.baseline_us, rel_tol=1e-6):
        yield f"score_us times speedup is {result.score_us * result.speedup}, not baseline_us"
    if not 0 < low <= result.speedup <= high:
        yield "the speedup lies outside its interval"
    if (board := shipped_board(name)) and board.baseline_us and result.baseline_us != board.baseline_us:
        yield f"baseline_us is not the board's {board.baseline_us}"
    if result.finished_at < result.submitted_at:
        yield "it finished before it was submitted"


def entry_links(entry: ForeignEntry) -> Iterator[Link]:
    board, judged = entry.board, entry.judged
    if entry.original is None:
        yield Link(board, "judged bytes", "no evidence", "the archive does not ship them; --judged can supply them")
    else:
        faults = [f"{entry.original.path} does not hash to submission_sha256"] if judged is None else []
        yield Link.from_faults(board, "judged bytes", faults, "they hash to what the record says")
    if entry.submission is None or judged is None:
        missing = "submission.py is" if entry.submission is None else "the judged bytes are"
        yield Link(board, "equivalence", "no evidence", f"{missing} missing")
    else:
        differences = equivalence_faults(board, entry.submission, judged)
        yield Link.from_faults(board, "equivalence", differences, "submission.py is the judged program")
    record_faults = (f"{entry.folder / 'RESULT.json'}: {fault}" for fault in _arithmetic(entry))
    yield Link.from_faults(board, "arithmetic", record_faults, "the record's figures agree with one another")
    for link in ("cases", "score"):
        yield Link(board, link, "no evidence", "the archive has no run")


def checksums_link(root: Path, entries: list[ForeignEntry]) -> Link:
    if not require_inside(root, root / CHECKSUMS).exists() or not (listed := checksums.listed(root)):
        return Link(None, "checksums", "no evidence", f"there is nothing in {CHECKSUMS}")
    judged = {entry.path.relative_to(root).as_posix(): entry.result.submission_sha256 for entry in entries}
    faults, of_judged_files = [], 0
    for name, digest in listed.items():
        path = require_inside(root, root / name)
        content = read_bytes(path) if path.is_file() else None
        if content is not None and sha256(content) == digest:
            continue
        if digest in (judged.get(name), judged.get(f"boards/{name}")):
            of_judged_files += 1
        else:
            faults.append(
                f"{name} is listed but missing" if content is None else checksums.mismatch(name, content, digest)
            )
    if of_judged_files and not faults:
        detail = f"{of_judged_files} of its lines are hashes of the judged files, not of the published ones"
        return Link(None, "checksums", "no evidence", detail)
    return Link.from_faults(None, "checksums", faults, "every listed file matches")


def read_entries(root: Path, folders: list[Path], originals: Path | None) -> list[ForeignEntry]:
    if originals and not originals.is_dir():
        raise InputError(f"{originals}: no such folder")
    return [ForeignEntry.read(root, folder, originals) for folder in folders]
