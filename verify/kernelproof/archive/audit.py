"""The chain of evidence, link by link. No code from the archive is run."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kernelproof.archive import checksums, foreign, ledger
from kernelproof.archive.attestations import StoredRun, check_attestations
from kernelproof.archive.disputes import Dispute, disputes_of
from kernelproof.archive.layout import CHECKSUMS, COVERED_FOLDERS, Entry, entries, require_inside, result_folders
from kernelproof.archive.links import Link
from kernelproof.archive.signatures import Signers
from kernelproof.archive.transaction import was_interrupted
from kernelproof.boards.board import Board
from kernelproof.boards.registry import find_board
from kernelproof.errors import InputError
from kernelproof.records.files import (
    decompress,
    read_bytes,
    read_json,
    read_record,
    read_source,
    read_text,
    sha256,
)
from kernelproof.records.result import ChallengeResult, Result, Search
from kernelproof.records.run import Run
from kernelproof.report import readme
from kernelproof.rules.integration import StoredIntegration, integration_link
from kernelproof.rules.reruns import compare_with_record, shares_samples
from kernelproof.rules.result import derive_result
from kernelproof.rules.serving import StoredServing, serving_link
from kernelproof.rules.status import Standing, run_status, standing
from kernelproof.rules.validity import baseline_fault, case_faults, gpu_fault, rerun_faults, score_faults
from kernelproof.solution.equivalence import equivalence_faults, is_same_program


@dataclass(frozen=True)
class Evidence:
    """One board's files, read."""

    entry: Entry
    board: Board
    result: Result
    judged: bytes
    submission: bytes
    runs: list[StoredRun]  # the published run, then its reruns
    integrations: list[StoredIntegration]
    servings: list[StoredServing]
    # By SHA-256, the bytes that some evidence is about: whether they are the published program.
    programs: dict[str, bool]

    @classmethod
    def read(cls, entry: Entry) -> "Evidence":
        try:
            board = find_board(entry.board)
        except InputError as error:
            raise InputError(f"{entry.root}: {error}") from None
        result = read_record(Result, entry.result)
        runs = [StoredRun.read(path) for path in (entry.run, *entry.reruns)]
        judged = decompress(read_bytes(entry.judged), entry.judged)
        integrations = list(map(StoredIntegration.read, entry.integrations))
        servings = list(map(StoredServing.read, entry.servings))
        programs = {runs[0].run.submission_sha256: True}
        about = {own.run.submission_sha256 for own in runs} | {own.record.submission_sha256 for own in integrations}
        for digest in about - programs.keys():
            if (path := entry.earlier(digest)).exists() and sha256(old := decompress(read_bytes(path), path)) == digest:
                programs[digest] = is_same_program(old, judged)
        submission = read_source(entry.submission)
        return cls(entry, board, result, judged, submission, runs, integrations, servings, programs)

    @property
    def run(self) -> Run:
        return self.runs[0].run

    @property
    def reruns(self) -> list[StoredRun]:
        """Of the published program."""
        return [own for own in self.runs[1:] if self.programs.get(own.run.submission_sha256)]

    @property
    def labels(self) -> dict[str, str]:
        """By SHA-256, what to say after a piece of evidence about those bytes."""
        return {
            digest: f" (of earlier bytes of {'this' if is_same else 'another'} program, {digest[:12]})"
            for digest, is_same in self.programs.items()
        } | {self.run.submission_sha256: ""}

    @functools.cached_property
    def disputes(self) -> list[Dispute]:
        return disputes_of(self.result, self.run, self.reruns)


@dataclass(frozen=True)
class Claim:
    """A published score, and the code that a rerun would test it with: the judged bytes wherever they are known."""

    result: ChallengeResult
    path: Path
    source: bytes | None
    run: Run | None = None


@dataclass(frozen=True)
class Audit:
    links: list[Link]
    claims: list[Claim]
    standings: list[Standing]
    evidence: list[Evidence]  # only archives in our own layout have any

    @property
    def holds(self) -> bool:
        """Nothing is broken, though links may lack evidence."""
        return all(link.status != "broken" for link in self.links)

    @property
    def stands(self) -> bool:
        return self.holds and not self.disputes

    @property
    def verified(self) -> bool:
        return all(link.status == "holds" for link in self.links) and not self.disputes

    @property
    def disputes(self) -> list[Dispute]:
        """Those that are open."""
        return [dispute for e in self.evidence for dispute in e.disputes if dispute.is_open]


def _judged_bytes(e: Evidence) -> Iterator[str]:
    for path, record in ((e.entry.result, e.result), (e.entry.run, e.run)):
        if record.submission_sha256 != sha256(e.judged):
            yield f"{e.entry.judged} does not hash to submission_sha256 in {path}"


def _equivalence(e: Evidence) -> Iterator[str]:
    return equivalence_faults(e.board.name, e.submission, e.entry.submission, e.judged, e.entry.judged)


def _cases(e: Evidence) -> Iterator[str]:
    if e.run.problem != e.board.name:
        yield f"{e.entry.run} is a run of {e.run.problem}"
    yield from (f"{e.entry.run}: {fault}" for fault in case_faults(e.board, e.run))
    if fault := gpu_fault(e.run):
        yield f"{e.entry.run}: {fault}"


def _covers(recorded: Search | None, known: Search | None) -> bool:
    """The publisher's ledger may have had more runs than the run itself lists, but not fewer."""
    if recorded is None or known is None:
        return recorded is known
    is_wider = recorded.least <= known.least and recorded.most >= known.most
    return recorded == known or (recorded.runs > known.runs and recorded.scored >= known.scored and is_wider)


def _score(e: Evidence) -> Iterator[str]:
    faults = [f"{e.entry.run}: {fault}" for fault in score_faults(e.board, e.run)]
    yield from faults
    # A median hides most changes to a single sample; the digest does not.
    if (digest := e.runs[0].digest) != e.result.run_digest:
        yield f"{e.entry.run} does not match run_digest in {e.entry.result}: a sample or another value has changed"
    elif not faults and e.run.baseline:
        result = e.result
        expected = derive_result(e.board, e.run, digest, e.judged, result.team, result.baseline_note, result.search)
        for field, value in expected:
            is_older = field == "judge_digest" and e.run.earlier_attempts is None  # its RESULT.json had no such field
            if (recorded := getattr(result, field)) != value and not (is_older and recorded is None):
                yield f"{e.entry.result}: {field} is {recorded}, but the evidence gives {value}"
        if not _covers(result.search, ledger.search_of(e.run, result.ast_digest, [])):
            yield f"{e.entry.result}: search leaves out runs that {e.entry.run} knows of"
        if not e.result.baseline_note and (fault := baseline_fault(e.board, expected.measured_baseline_us)):
            yield f"{e.entry.result}: {fault}, and baseline_note does not say why"


def _stale_figures(path: Path, figures: str) -> Iterator[str]:
    if not readme.has_figures(read_text(path), figures):
        yield f"{path}: its generated figures are not the record's"


def _board_readme(e: Evidence) -> Iterator[str]:
    return _stale_figures(e.entry.readme, readme.board_figures(e.result, e.run))


def _rerun_outcome(e: Evidence, stored: StoredRun) -> str:
    if not e.programs.get(stored.run.submission_sha256):
        return stored.run.verdict.lower()
    if shares_samples(e.run, stored.run):
        return "not counted: it has the published run's samples"
    reproduction = compare_with_record(e.result, e.run, stored.run)
    answers = [f" (answered: {own.answer})" for own in e.disputes if own.rerun is stored and own.answer]
    return f"{reproduction.outcome}: {reproduction.detail}" + "".join(answers)


def _reruns(e: Evidence) -> Link:
    faults, outcomes = [], []
    for stored in e.runs[1:]:
        path, rerun = stored.path, stored.run
        found = list(rerun_faults(e.board, rerun))
        if path != e.entry.rerun(rerun.finished_at, stored.digest):
            found.append("its content does not match the digest in its name")
        if rerun.problem != e.board.name or rerun.submission_sha256 not in e.programs:
            found.append("it is a run of other code")
        faults += [f"{path}: {fault}" for fault in found]
        outcomes.append(_rerun_outcome(e, stored) + e.labels.get(rerun.submission_sha256, ""))
    return Link.from_faults(e.board.name, "reruns", faults, "; ".join(outcomes))


BOARD_LINKS: list[tuple[str, Callable[[Evidence], Iterator[str]], str]] = [
    ("judged bytes", _judged_bytes, "they hash to what both records say"),
    ("equivalence", _equivalence, "submission.py is the judged program"),
    ("cases", _cases, "all present, all passed, none below its floor"),
    ("score", _score, "it follows from the raw samples"),
    ("readme", _board_readme, "its figures are the record's"),
]


def _audit_foreign(root: Path, folders: list[Path], originals: Path | None, signers: Signers | None) -> Audit:
    found = foreign.read_entries(root, folders, originals)
    links = [foreign.checksums_link(root, found), *(link for entry in found for link in foreign.entry_links(entry))]
    if signers:
        links.append(Link(None, "signatures", "no evidence", "the archive has no runs that could be signed"))
    claims = [Claim(entry.result, entry.path, entry.judged or entry.submission) for entry in found]
    return Audit(links, claims, [Standing(entry.board) for entry in found], [])


def _audit_board(e: Evidence, signers: Signers | None, is_intact: bool) -> tuple[list[Link], Standing]:
    links = [Link.from_faults(e.board.name, name, faults(e), claim) for name, faults, claim in BOARD_LINKS]
    if e.runs[1:]:
        links.append(_reruns(e))
    if e.integrations:
        links.append(integration_link(e.entry, e.labels, e.integrations))
    if e.servings:
        links.append(serving_link(e.entry, e.result.ast_digest, e.servings))
    vouching = check_attestations(e.entry, e.runs, signers) if signers else None
    if vouching:
        links.append(vouching.link)
    if not is_intact or any(link.status == "broken" for link in links):
        return links, Standing(e.board.name, ["local"] if run_status(e.run) == "local" else [])
    if any(dispute.is_open for dispute in e.disputes):
        return links, Standing(e.board.name, ["disputed"])
    audits = [own.record for own in e.integrations if e.programs[own.record.submission_sha256]]
    return links, standing(e.result, e.runs[0], e.reruns, audits, vouching.principals if vouching else {})


def _audit_ours(root: Path, signers: Signers | None) -> Audit:
    covered = [path for folder in COVERED_FOLDERS for path in (root / folder, *(root / folder).rglob("*"))]
    for path in (root / CHECKSUMS, root / "README.md", *covered):
        require_inside(root, path)
    evidence = [Evidence.read(entry) for entry in entries(root)]
    if not evidence:
        raise InputError(f"{root}: the archive has no boards")
    listed = Link.from_faults(None, "checksums", checksums.faults(root), "every file is listed and matches")
    stale = _stale_figures(root / "README.md", readme.archive_figures([e.result for e in evidence]))
    front = Link.from_faults(None, "readme", stale, "its figures are the records'")
    boards = [_audit_board(e, signers, listed.status == "holds") for e in evidence]
    links = [listed, *(link for own, _ in boards for link in own), front]
    claims = [Claim(e.result, e.entry.submission, e.judged, e.run) for e in evidence]
    return Audit(links, claims, [earned for _, earned in boards], evidence)


def audit(root: Path, originals: Path | None = None, signers_file: Path | None = None) -> Audit:
    """`originals` is a folder with the judged files, for an archive that does not ship them."""
    if was_interrupted(root):
        raise InputError(
            f"{root}: a publish was killed part-way; the next `kernelproof publish` in that same folder undoes it"
        )
    folders, signers = result_folders(root), Signers.read(signers_file, root) if signers_file else None
    is_ours = any(entry.run.exists() and entry.judged.exists() for entry in entries(root)) or any(
        "format_version" in read_json(require_inside(root, folder / "RESULT.json"))
        for folder in folders
        if folder != root
    )
    if folders and not is_ours:
        return _audit_foreign(root, folders, originals, signers)
    if originals:
        raise InputError(f"{root}: ships its own judged files, so --judged does not apply")
    return _audit_ours(root, signers)
