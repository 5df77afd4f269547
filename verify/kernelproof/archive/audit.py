"""The chain of evidence, link by link. No code from the archive is run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kernelproof.archive import checksums, foreign, rules
from kernelproof.archive.files import (
    content_digest,
    decompress,
    read_bytes,
    read_json,
    read_record,
    read_source,
    read_text,
    sha256,
    validate,
)
from kernelproof.archive.layout import CHECKSUMS, COVERED_FOLDERS, Entry, entries, require_inside, result_folders
from kernelproof.archive.links import Link
from kernelproof.archive.records import ChallengeResult, Result, Run
from kernelproof.archive.reruns import compare_with_record
from kernelproof.archive.result import derive_result
from kernelproof.archive.submission import equivalence_faults
from kernelproof.archive.transaction import was_interrupted
from kernelproof.errors import InputError
from kernelproof.problems.board import Board
from kernelproof.problems.registry import find_board
from kernelproof.report import readme


@dataclass(frozen=True)
class Evidence:
    """One board's files, read."""

    entry: Entry
    board: Board
    result: Result
    run: Run
    run_digest: str
    judged: bytes
    submission: bytes

    @classmethod
    def read(cls, entry: Entry) -> "Evidence":
        try:
            board = find_board(entry.board)
        except InputError as error:
            raise InputError(f"{entry.root}: {error}") from None
        result = read_record(Result, entry.result)
        document = read_json(entry.run)
        run = validate(Run, document, entry.run)
        judged = decompress(read_bytes(entry.judged), entry.judged)
        return cls(entry, board, result, run, content_digest(document), judged, read_source(entry.submission))


@dataclass(frozen=True)
class Claim:
    """A published score, and the code that a rerun would test it with: the judged bytes wherever they are known."""

    result: ChallengeResult
    path: Path
    source: bytes | None


@dataclass(frozen=True)
class Audit:
    links: list[Link]
    claims: list[Claim]

    @property
    def holds(self) -> bool:
        """Nothing is broken, though links may lack evidence."""
        return all(link.status != "broken" for link in self.links)

    @property
    def verified(self) -> bool:
        return all(link.status == "holds" for link in self.links)


def _judged_bytes(e: Evidence) -> Iterator[str]:
    for path, record in ((e.entry.result, e.result), (e.entry.run, e.run)):
        if record.submission_sha256 != sha256(e.judged):
            yield f"{e.entry.judged} does not hash to submission_sha256 in {path}"


def _equivalence(e: Evidence) -> Iterator[str]:
    return equivalence_faults(e.board.name, e.submission, e.entry.submission, e.judged, e.entry.judged)


def _cases(e: Evidence) -> Iterator[str]:
    if e.run.problem != e.board.name:
        yield f"{e.entry.run} is a run of {e.run.problem}"
    yield from (f"{e.entry.run}: {fault}" for fault in rules.case_faults(e.board, e.run))
    if fault := rules.gpu_fault(e.run):
        yield f"{e.entry.run}: {fault}"


def _score(e: Evidence) -> Iterator[str]:
    faults = [f"{e.entry.run}: {fault}" for fault in rules.score_faults(e.board, e.run)]
    yield from faults
    # A median hides most changes to a single sample; the digest does not.
    if e.run_digest != e.result.run_digest:
        yield f"{e.entry.run} does not match run_digest in {e.entry.result}: a sample or another value has changed"
    elif not faults and e.run.baseline:
        expected = derive_result(e.board, e.run, e.run_digest, e.judged, e.result.team, e.result.baseline_note)
        for field, value in expected:
            if (recorded := getattr(e.result, field)) != value:
                yield f"{e.entry.result}: {field} is {recorded}, but the evidence gives {value}"
        if not e.result.baseline_note and (fault := rules.baseline_fault(e.board, expected.measured_baseline_us)):
            yield f"{e.entry.result}: {fault}, and baseline_note does not say why"


def _stale_figures(path: Path, figures: str) -> Iterator[str]:
    if readme.find_figures(read_text(path)) != figures:
        yield f"{path}: its generated figures are not the record's"


def _board_readme(e: Evidence) -> Iterator[str]:
    return _stale_figures(e.entry.readme, readme.board_figures(e.result, e.run))


def _reruns(e: Evidence) -> Link:
    faults, outcomes = [], []
    for path in e.entry.reruns:
        document = read_json(path)
        rerun = validate(Run, document, path)
        found = [*rules.case_faults(e.board, rerun), *rules.score_faults(e.board, rerun)]
        if path != e.entry.rerun(rerun.finished_at, content_digest(document)):
            found.append("its content does not match the digest in its name")
        if rerun.submission_sha256 != e.run.submission_sha256:
            found.append("it is a run of other code")
        faults += [f"{path}: {fault}" for fault in found]
        reproduction = compare_with_record(e.result, rerun)
        outcomes.append(f"{reproduction.outcome}: {reproduction.detail}")
    return Link.from_faults(e.board.name, "reruns", faults, "; ".join(outcomes))


BOARD_LINKS: list[tuple[str, Callable[[Evidence], Iterator[str]], str]] = [
    ("judged bytes", _judged_bytes, "they hash to what both records say"),
    ("equivalence", _equivalence, "submission.py is the judged program"),
    ("cases", _cases, "all present, all passed, none below its floor"),
    ("score", _score, "it follows from the raw samples"),
    ("readme", _board_readme, "its figures are the record's"),
]


def _audit_foreign(root: Path, folders: list[Path], originals: Path | None) -> Audit:
    found = foreign.read_entries(root, folders, originals)
    links = [foreign.checksums_link(root, found), *(link for entry in found for link in foreign.entry_links(entry))]
    return Audit(links, [Claim(entry.result, entry.path, entry.judged or entry.submission) for entry in found])


def _audit_ours(root: Path) -> Audit:
    covered = [path for folder in COVERED_FOLDERS for path in (root / folder, *(root / folder).rglob("*"))]
    for path in (root / CHECKSUMS, root / "README.md", *covered):
        require_inside(root, path)
    evidence = [Evidence.read(entry) for entry in entries(root)]
    if not evidence:
        raise InputError(f"{root}: the archive has no boards")
    links = [Link.from_faults(None, "checksums", checksums.faults(root), "every file is listed and matches")]
    for e in evidence:
        links += [Link.from_faults(e.board.name, name, faults(e), claim) for name, faults, claim in BOARD_LINKS]
        if e.entry.reruns:
            links.append(_reruns(e))
    stale = _stale_figures(root / "README.md", readme.archive_figures([e.result for e in evidence]))
    links.append(Link.from_faults(None, "readme", stale, "its figures are the records'"))
    return Audit(links, [Claim(e.result, e.entry.submission, e.judged) for e in evidence])


def audit(root: Path, originals: Path | None = None) -> Audit:
    """`originals` is a folder with the judged files, for an archive that does not ship them."""
    if was_interrupted(root):
        raise InputError(f"{root}: a publish was killed part-way; the next `kernelproof publish` undoes it first")
    folders = result_folders(root)
    is_ours = any(entry.run.exists() and entry.judged.exists() for entry in entries(root)) or any(
        "format_version" in read_json(require_inside(root, folder / "RESULT.json")) for folder in folders
    )
    if folders and not is_ours:
        return _audit_foreign(root, folders, originals)
    if originals:
        raise InputError(f"{root}: ships its own judged files, so --judged does not apply")
    return _audit_ours(root)
