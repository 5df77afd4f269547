"""Writes runs and audits, and signatures of them, into an archive."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernelproof.archive import ledger
from kernelproof.archive.attestations import statement
from kernelproof.archive.evidence import Evidence, read_run
from kernelproof.archive.layout import Entry, answer_to, disputed_by, signature_of
from kernelproof.archive.pages import Archive
from kernelproof.archive.signatures import sign
from kernelproof.archive.teams import chosen_team, entry_for
from kernelproof.archive.update import Changes, changing, result_bytes
from kernelproof.errors import InputError, Refusal
from kernelproof.plugin.board import Board
from kernelproof.plugin.registry import find_board
from kernelproof.records.files import content_digest, read_bytes, read_record, sha256, to_json
from kernelproof.records.integration import Integration
from kernelproof.records.result import Result
from kernelproof.records.run import Run
from kernelproof.records.serving import Serving
from kernelproof.rules.contest import Contest
from kernelproof.rules.disturbances import inconclusive
from kernelproof.rules.reruns import Reproduction, compare_with_record, shares_samples
from kernelproof.rules.result import derive_result
from kernelproof.rules.search import search_of
from kernelproof.rules.serving import SERVED_BOARD
from kernelproof.rules.validity import baseline_fault, case_faults, rerun_faults, score_faults
from kernelproof.solution.equivalence import program_digest
from kernelproof.solution.packed import extract, pack
from kernelproof.solution.sources import Solution


def _read_run(path: Path, is_rerun: bool) -> tuple[Board, Run, dict[str, Any]]:
    """The run, and its document as the archive stores it."""
    stored = read_run(path)
    run, board = stored.record, find_board(stored.record.problem)
    as_result = itertools.chain(case_faults(board, run), score_faults(board, run), filter(None, [inconclusive(run)]))
    if fault := next(rerun_faults(board, run) if is_rerun else as_result, None):
        raise Refusal(f"{path}: cannot be published: {fault}")
    return board, run, {key: value for key, value in stored.document.items() if key != "judged"}


def _judged_solution(run: Run, path: Path) -> Solution:
    if run.judged is None:
        raise InputError(f"{path}: holds no judged file; publish the record that `kernelproof judge` wrote")
    judged = extract(run.judged, run.judged_form, path)
    if judged.sha256 != run.submission_sha256:
        raise Refusal(f"{path}: cannot be published: the judged file does not hash to submission_sha256")
    if judged.board not in (None, run.problem):
        raise Refusal(f"{path}: cannot be published: the judged solution is for {judged.board}")
    return judged


def _retired(old: Evidence, judged: Solution, run_digest: str) -> Changes:
    """Takes the old solution away, and keeps its run, its bytes and what was disputed about it."""
    entry, form = old.entry, old.judged.form
    changes: Changes = dict.fromkeys([*map(old.solution.where, old.solution.files), entry.judged(form)])
    if old.judged.sha256 != judged.sha256:
        changes[entry.earlier(old.judged.sha256, form)] = read_bytes(entry.judged(form))
    if old.published.digest != run_digest:
        changes[entry.record("earlier", old.run.finished_at, old.published.digest)] = to_json(old.published.document)
        changes |= {disputed_by(own.rerun.path): f"{own.disputed.digest}\n".encode() for own in old.disputes}
    return changes | dict.fromkeys(own.path for own in old.earlier_runs if own.digest == run_digest)


def publish(path: Path, archive: Archive, team: str | None, baseline_note: str | None) -> tuple[Entry, Result]:
    board, run, document = _read_run(path, is_rerun=False)
    if run.track is None:
        raise Refusal(f"{path}: cannot be published: it names no machine, so it has no track")
    judged, digest = _judged_solution(run, path), content_digest(document)
    program = program_digest(judged)
    search = search_of(run, program, ledger.attempts_at(board.name, program))
    with changing(archive) as (evidence, changes):
        team = chosen_team(team, judged, board, evidence)
        result = derive_result(board, run, digest, program, team, baseline_note, search)
        if not baseline_note and (fault := baseline_fault(Contest.of(board, run), result.measured_baseline_us)):
            raise Refusal(f"{path}: cannot be published: {fault}; find out why and say so with --baseline-note")
        entry = entry_for(archive.root, board, run.track, team, evidence)
        for old in (e for e in evidence if e.entry == entry):
            changes |= _retired(old, judged, digest)
        shown = dataclasses.replace(judged, path=entry.solution(judged.form))
        changes |= {shown.where(name): content for name, content in judged.files.items()}
        changes |= {
            entry.judged(judged.form): pack(judged),
            entry.run: to_json(document),
            entry.result: result_bytes(result),
        }
    return entry, result


def _answer(evidence: Evidence, rerun: Path, text: str) -> Changes:
    if not (dispute := next((own for own in evidence.disputes if own.rerun.path == rerun), None)):
        return {}
    if not text.strip():
        raise InputError("an answer must say why the rerun's result does not stand")
    if not dispute.has_later_support:
        raise Refusal(f"{rerun}: an answer needs a later rerun that reproduces the result; store one first")
    return {answer_to(rerun): f"{text.strip()}\n".encode()}


def _entries_rerun_by(run: Run, evidence: Sequence[Evidence]) -> list[Evidence]:
    """All that publish its program: those on its track, or else the others, for which it is not comparable."""
    same = [e for e in evidence if e.board.name == run.problem and e.programs.get(run.submission_sha256)]
    return [e for e in same if e.track == run.track] or same


def publish_rerun(path: Path, archive: Archive, answer: str | None = None) -> Reproduction:
    """Stores a rerun of a published program, whatever it shows, or else an answer to one that is stored."""
    board, run, document = _read_run(path, is_rerun=True)
    digest = content_digest(document)
    with changing(archive) as (evidence, changes):
        if not (targets := _entries_rerun_by(run, evidence)):
            raise Refusal(f"{path}: is not a run of the code that is published for {board.name}")
        for e in targets:
            if digest == e.result.run_digest:
                raise Refusal(f"{path}: is the published run itself, not a rerun")
            if shares_samples(e.run, run):
                raise Refusal(f"{path}: has the published run's samples, so it is no rerun")
            target = e.entry.record("reruns", run.finished_at, digest)
            changes |= {target: to_json(document)} if answer is None else _answer(e, target, answer)
        if not changes:
            raise Refusal(f"{path}: is no stored rerun that disputes the result, so it needs no answer")
    first = targets[0]
    return dataclasses.replace(compare_with_record(first.result, first.run, run), entry=first.entry.place)


def publish_integration(record: Integration, archive: Archive, entry: Entry) -> Path:
    document = record.model_dump(mode="json")
    with changing(archive) as (_, changes):
        if record.submission_sha256 != read_record(Result, entry.result).submission_sha256:
            raise Refusal(f"{entry.result}: other code was published during the audit")
        changes[target := entry.record("integration", record.finished_at, content_digest(document))] = to_json(document)
    return target


def publish_serving(record: Serving, archive: Archive) -> Path:
    document = record.model_dump(mode="json")
    target = Entry(archive.root, SERVED_BOARD).record("serving", record.finished_at, content_digest(document))
    with changing(archive) as (_, changes):
        changes[target] = to_json(document)
    return target


def attest(path: Path, archive: Archive, key: Path) -> Path:
    """Signs a run wherever the archive holds it, and stores the statement and its signature beside it."""
    digest = content_digest(_read_run(path, is_rerun=True)[2])
    with changing(archive) as (evidence, changes):
        holders = [(e, own) for e in evidence for own in e.runs if own.digest == digest]
        for e, stored in holders:
            message = to_json(statement(e.entry, stored))
            target = e.entry.attestation(digest, sha256(signature := sign(message, key)))
            changes |= {target: message, signature_of(target): signature}
        if not changes:
            raise Refusal(f"{path}: is not in the archive; store it first with `publish` or `publish --rerun`")
    return next(iter(changes))
