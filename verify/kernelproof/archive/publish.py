"""Writes runs and audits, and signatures of them, into an archive."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelproof.archive import checksums, ledger, transaction
from kernelproof.archive.attestations import StoredRun, statement
from kernelproof.archive.audit import Evidence, audit
from kernelproof.archive.layout import CHECKSUMS, Entry, answer_to, entries, signature_of
from kernelproof.archive.signatures import sign
from kernelproof.boards.board import Board
from kernelproof.boards.registry import find_board
from kernelproof.errors import InputError, Refusal
from kernelproof.records.files import (
    compress,
    content_digest,
    extract,
    read_bytes,
    read_json,
    read_record,
    read_text,
    sha256,
    to_json,
)
from kernelproof.records.integration import Integration
from kernelproof.records.result import Result
from kernelproof.records.run import Run
from kernelproof.records.serving import Serving
from kernelproof.report import readme
from kernelproof.rules.reruns import Reproduction, compare_with_record, shares_samples
from kernelproof.rules.result import derive_result
from kernelproof.rules.serving import SERVED_BOARD
from kernelproof.rules.validity import baseline_fault, case_faults, gpu_fault, rerun_faults, score_faults
from kernelproof.solution.equivalence import ast_digest

Changes = dict[Path, bytes | None]
DEFAULT_TEAM = "kernelproof"


def _read_run(path: Path, is_rerun: bool) -> tuple[Board, Run, dict[str, Any]]:
    """The run, and its document as the archive stores it."""
    _, document, run = StoredRun.read(path)
    board = find_board(run.problem)
    as_result = itertools.chain(case_faults(board, run), score_faults(board, run))
    if fault := next(rerun_faults(board, run) if is_rerun else as_result, None):
        raise Refusal(f"{path}: cannot be published: {fault}")
    return board, run, {key: value for key, value in document.items() if key != "judged"}


def _readme_with(path: Path, title: str, figures: str) -> bytes:
    text = read_text(path) if path.exists() else f"# {readme.as_markdown(title)}\n"
    if not readme.has_sound_markers(text):
        raise InputError(f"{path}: needs one `{readme.BEGIN}` and then one `{readme.END}`, or neither")
    return readme.with_figures(text, figures).encode()


@contextlib.contextmanager
def _changing(root: Path) -> Iterator[None]:
    """Writing renews the checksums, which would bless whatever was wrong before."""
    with transaction.exclusive(root):
        if (root / CHECKSUMS).exists() or any(entry.result.exists() for entry in entries(root)):
            for link in audit(root).links:
                if link.status == "broken":
                    raise Refusal(
                        f"{root}: is already broken, at {link.board or 'archive'}: {link.link}: {link.detail}"
                    )
        yield


def _commit(root: Path, changes: Changes) -> None:
    digests = checksums.on_disk(root)
    for path, content in changes.items():
        name = path.relative_to(root).as_posix()
        digests.pop(name, None)
        if content is not None and checksums.is_covered(name):
            digests[name] = sha256(content)
    transaction.commit(root, {**changes, root / CHECKSUMS: checksums.render(digests)})


def _attestations_of_others(entry: Entry, runs: list[dict[str, Any]]) -> list[Path]:
    prefixes = tuple(entry.attestation(content_digest(run), "").stem for run in runs)
    statements = [path for path in entry.attestations if not path.name.startswith(prefixes)]
    return statements + [signature_of(path) for path in statements if signature_of(path).exists()]


def _kept_bytes(entry: Entry, run: Run) -> Changes:
    """The bytes that are replaced, if some evidence is about them."""
    if not entry.run.exists() or (old := read_record(Run, entry.run).submission_sha256) == run.submission_sha256:
        return {}
    is_needed = any(read_json(file)["submission_sha256"] == old for file in (*entry.reruns, *entry.integrations))
    return {entry.earlier(old): read_bytes(entry.judged)} if is_needed else {}


def publish(path: Path, root: Path, team: str | None, baseline_note: str | None) -> Result:
    """With no `team`, the board keeps the one that it has."""
    board, run, document = _read_run(path, is_rerun=False)
    if fault := gpu_fault(run):
        raise Refusal(f"{path}: cannot be published: {fault}")
    if run.judged is None:
        raise InputError(f"{path}: holds no judged file; publish the record that `kernelproof judge` wrote")
    judged = extract(run.judged, path)
    if sha256(judged) != run.submission_sha256:
        raise Refusal(f"{path}: cannot be published: the judged file does not hash to submission_sha256")
    code = ast_digest(judged)
    search = ledger.search_of(run, code, ledger.attempts_at(board.name, code))
    entry = Entry(root, board.name)
    team = team or (read_record(Result, entry.result).team if entry.result.exists() else DEFAULT_TEAM)
    result = derive_result(board, run, content_digest(document), judged, team, baseline_note, search)
    if not baseline_note and (fault := baseline_fault(board, result.measured_baseline_us)):
        raise Refusal(f"{path}: cannot be published: {fault}; find out why and say so with --baseline-note")

    with _changing(root):
        others = [
            read_record(Result, other.result) for other in entries(root) if other != entry and other.result.exists()
        ]
        outdated = _attestations_of_others(entry, [document, *map(read_json, entry.reruns)])
        changes: Changes = {
            entry.submission: judged,
            entry.judged: compress(judged),
            entry.run: to_json(document),
            entry.result: to_json(result.model_dump(mode="json")),
            entry.readme: _readme_with(entry.readme, board.name, readme.board_figures(result, run)),
            root / "README.md": _readme_with(root / "README.md", team, readme.archive_figures([*others, result])),
        }
        _commit(root, changes | _kept_bytes(entry, run) | dict.fromkeys(outdated))
    return result


def _answer(evidence: Evidence, rerun: Path, text: str) -> Changes:
    if not (dispute := next((own for own in evidence.disputes if own.rerun.path == rerun), None)):
        raise Refusal(f"{rerun}: is no stored rerun that disputes the result, so it needs no answer")
    if not text.strip():
        raise InputError("an answer must say why the rerun's result does not stand")
    if not dispute.has_later_support:
        raise Refusal(f"{rerun}: an answer needs a later rerun that reproduces the result; store one first")
    return {answer_to(rerun): f"{text.strip()}\n".encode()}


def publish_rerun(path: Path, root: Path, answer: str | None = None) -> Reproduction:
    """Stores a rerun of the published program, whatever it shows, or else an answer to one that is stored."""
    board, run, document = _read_run(path, is_rerun=True)
    entry, digest = Entry(root, board.name), content_digest(document)
    with _changing(root):
        evidence, target = Evidence.read(entry), entry.rerun(run.finished_at, digest)
        if not evidence.programs.get(run.submission_sha256):
            raise Refusal(f"{path}: is not a run of the code that is published for {board.name}")
        if digest == evidence.result.run_digest:
            raise Refusal(f"{path}: is the published run itself, not a rerun")
        if shares_samples(evidence.run, run):
            raise Refusal(f"{path}: has the published run's samples, so it is no rerun")
        _commit(root, {target: to_json(document)} if answer is None else _answer(evidence, target, answer))
    return compare_with_record(evidence.result, evidence.run, run)


def publish_integration(record: Integration, root: Path) -> Path:
    entry, document = Entry(root, record.problem), record.model_dump(mode="json")
    with _changing(root):
        if record.submission_sha256 != read_record(Result, entry.result).submission_sha256:
            raise Refusal(f"{entry.result}: other code was published during the audit")
        _commit(root, {(target := entry.integration(record.finished_at, content_digest(document))): to_json(document)})
    return target


def publish_serving(record: Serving, root: Path) -> Path:
    document = record.model_dump(mode="json")
    target = Entry(root, SERVED_BOARD).serving(record.finished_at, content_digest(document))
    with _changing(root):
        _commit(root, {target: to_json(document)})
    return target


def attest(path: Path, root: Path, key: Path) -> Path:
    """Signs a run that the archive holds, and stores the statement and its signature beside it."""
    board, _, document = _read_run(path, is_rerun=True)
    entry, digest = Entry(root, board.name), content_digest(document)
    with _changing(root):
        runs = (StoredRun.read(file) for file in (entry.run, *entry.reruns) if file.exists())
        if not (stored := next((run for run in runs if run.digest == digest), None)):
            raise Refusal(f"{path}: is not in the archive; store it first with `publish` or `publish --rerun`")
        message = to_json(statement(entry, stored))
        signature = sign(message, key)
        target = entry.attestation(digest, sha256(signature))
        _commit(root, {target: message, signature_of(target): signature})
    return target
