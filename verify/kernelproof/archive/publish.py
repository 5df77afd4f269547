"""Writes passed runs, and signatures of them, into an archive."""

from pathlib import Path
from typing import Any

from kernelproof.archive import checksums, ledger, rules, transaction
from kernelproof.archive.attestations import StoredRun, statement
from kernelproof.archive.files import (
    compress,
    content_digest,
    extract,
    read_json,
    read_record,
    read_text,
    sha256,
    to_json,
)
from kernelproof.archive.layout import CHECKSUMS, Entry, entries, signature_of
from kernelproof.archive.records import Integration, Result, Run
from kernelproof.archive.reruns import Reproduction, compare_with_record
from kernelproof.archive.result import derive_result
from kernelproof.archive.serving import SERVED_BOARD
from kernelproof.archive.serving_records import Serving
from kernelproof.archive.signatures import sign
from kernelproof.archive.submission import ast_digest
from kernelproof.errors import InputError, Refusal
from kernelproof.problems.board import Board
from kernelproof.problems.registry import find_board
from kernelproof.report import readme

Changes = dict[Path, bytes | None]


def _read_passed_run(path: Path) -> tuple[Board, Run, dict[str, Any]]:
    """The run, and its document as the archive stores it."""
    _, document, run = StoredRun.read(path)
    board = find_board(run.problem)
    if fault := next(rules.case_faults(board, run), None) or next(rules.score_faults(board, run), None):
        raise Refusal(f"{path}: cannot be published: {fault}")
    return board, run, {key: value for key, value in document.items() if key != "judged"}


def _readme_with(path: Path, title: str, figures: str) -> bytes:
    return readme.with_figures(read_text(path) if path.exists() else f"# {title}\n", figures).encode()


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


def publish(path: Path, root: Path, team: str, baseline_note: str | None) -> Result:
    board, run, document = _read_passed_run(path)
    if fault := rules.gpu_fault(run):
        raise Refusal(f"{path}: cannot be published: {fault}")
    if run.judged is None:
        raise InputError(f"{path}: holds no judged file; publish the record that `kernelproof judge` wrote")
    judged = extract(run.judged, path)
    if sha256(judged) != run.submission_sha256:
        raise Refusal(f"{path}: cannot be published: the judged file does not hash to submission_sha256")
    code = ast_digest(judged)
    search = ledger.search_of(run, code, ledger.attempts_at(board.name, code))
    result = derive_result(board, run, content_digest(document), judged, team, baseline_note, search)
    if not baseline_note and (fault := rules.baseline_fault(board, result.measured_baseline_us)):
        raise Refusal(f"{path}: cannot be published: {fault}; find out why and say so with --baseline-note")

    entry = Entry(root, board.name)
    with transaction.exclusive(root):
        others = [
            read_record(Result, other.result) for other in entries(root) if other != entry and other.result.exists()
        ]
        reruns = {file: read_json(file) for file in entry.reruns}
        outdated = [file for file, rerun in reruns.items() if rerun.get("submission_sha256") != run.submission_sha256]
        kept = [document, *(rerun for file, rerun in reruns.items() if file not in outdated)]
        outdated += [
            file for file in entry.integrations if read_json(file).get("submission_sha256") != run.submission_sha256
        ]
        outdated += _attestations_of_others(entry, kept)
        changes: Changes = {
            entry.submission: judged,
            entry.judged: compress(judged),
            entry.run: to_json(document),
            entry.result: to_json(result.model_dump(mode="json")),
            entry.readme: _readme_with(entry.readme, board.name, readme.board_figures(result, run)),
            root / "README.md": _readme_with(root / "README.md", team, readme.archive_figures([*others, result])),
        }
        _commit(root, changes | dict.fromkeys(outdated))
    return result


def publish_rerun(path: Path, root: Path) -> Reproduction:
    """Stores a rerun of the published code, whether or not it bears the score out."""
    board, run, document = _read_passed_run(path)
    entry, digest = Entry(root, board.name), content_digest(document)
    with transaction.exclusive(root):
        result = read_record(Result, entry.result)
        if run.submission_sha256 != result.submission_sha256:
            raise Refusal(f"{path}: is not a run of the code that is published for {board.name}")
        if digest == result.run_digest:
            raise Refusal(f"{path}: is the published run itself, not a rerun")
        published = read_record(Run, entry.run)
        _commit(root, {entry.rerun(run.finished_at, digest): to_json(document)})
    return compare_with_record(result, published, run)


def publish_integration(record: Integration, root: Path) -> Path:
    entry, document = Entry(root, record.problem), record.model_dump(mode="json")
    with transaction.exclusive(root):
        if record.submission_sha256 != read_record(Result, entry.result).submission_sha256:
            raise Refusal(f"{entry.result}: other code was published during the audit")
        _commit(root, {(target := entry.integration(record.finished_at, content_digest(document))): to_json(document)})
    return target


def publish_serving(record: Serving, root: Path) -> Path:
    document = record.model_dump(mode="json")
    target = Entry(root, SERVED_BOARD).serving(record.finished_at, content_digest(document))
    with transaction.exclusive(root):
        _commit(root, {target: to_json(document)})
    return target


def attest(path: Path, root: Path, key: Path) -> Path:
    """Signs a run that the archive holds, and stores the statement and its signature beside it."""
    board, _, document = _read_passed_run(path)
    entry, digest = Entry(root, board.name), content_digest(document)
    with transaction.exclusive(root):
        runs = (StoredRun.read(file) for file in (entry.run, *entry.reruns) if file.exists())
        if not (stored := next((run for run in runs if run.digest == digest), None)):
            raise Refusal(f"{path}: is not in the archive; store it first with `publish` or `publish --rerun`")
        message = to_json(statement(entry, stored))
        signature = sign(message, key)
        target = entry.attestation(digest, sha256(signature))
        _commit(root, {target: message, signature_of(target): signature})
    return target
