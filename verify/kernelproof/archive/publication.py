"""Writes runs and audits, and signatures of them, into an archive."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from kernelproof.archive import ledger
from kernelproof.archive.attestations import attestation_files, statement
from kernelproof.archive.boards import BoardComparison, BoardShelf, identity_faults
from kernelproof.archive.disputes import all_disputes, replaced_digests
from kernelproof.archive.evidence import Evidence, read_evidence, read_run
from kernelproof.archive.layout import Entry, answer_to, disputed_by, record_name, survey_folder
from kernelproof.archive.pages import Archive
from kernelproof.archive.signatures import sign
from kernelproof.archive.teams import chosen_team, entry_for, require_team_name
from kernelproof.archive.update import Changes, changing, result_bytes
from kernelproof.errors import InputError, Refusal
from kernelproof.plugin.registry import board_names, find_board
from kernelproof.records.board import BoardRecord
from kernelproof.records.files import SURROGATE, content_digest, read_bytes, read_record, to_json
from kernelproof.records.integration import Integration
from kernelproof.records.result import Result
from kernelproof.records.run import Run
from kernelproof.records.serving import Serving
from kernelproof.records.stored import Stored
from kernelproof.records.survey import SURVEY, Survey
from kernelproof.rules.board_differences import has_other_source, leniencies
from kernelproof.rules.contest import Contest
from kernelproof.rules.disputes import gave_wrong_output
from kernelproof.rules.disturbances import inconclusive
from kernelproof.rules.reruns import Reproduction, compare_with_record, shares_samples
from kernelproof.rules.result import derive_result
from kernelproof.rules.search import search_of
from kernelproof.rules.serving import SERVED_BOARD
from kernelproof.rules.survey import survey_faults
from kernelproof.rules.validity import baseline_fault, case_faults, rerun_faults, score_faults
from kernelproof.solution.core import core_digest
from kernelproof.solution.equivalence import equivalence_faults, program_digest
from kernelproof.solution.packed import extract, pack
from kernelproof.solution.sources import Solution

BOARD_NAME = re.compile(r"\w[\w-]*")


@dataclasses.dataclass(frozen=True)
class Arrival:
    """A run that is to be stored, and its board."""

    run: Run
    document: dict[str, Any]  # as the archive stores it
    board: Stored[BoardRecord]

    @property
    def digest(self) -> str:
        return content_digest(self.document)

    @property
    def board_change(self) -> Changes:
        """The board of a run from before format 3 is stored by the migration."""
        return {self.board.path: to_json(self.board.document)} if self.run.board_digest else {}


def _stored_form(run: Stored[Run]) -> dict[str, Any]:
    return {key: value for key, value in run.document.items() if key not in ("judged", "board")}


def _other_board_faults(board: BoardRecord, run: Run, is_rerun: bool) -> Iterator[str]:
    """Against the board of that name that is installed, if one is. A rerun may be of its earlier cases."""
    if run.format_version >= 3 and run.problem in board_names():
        against = BoardComparison.of(board, find_board(run.problem), run)
        yield from (f"it was judged under a looser board than this {run.problem}: {own}" for own in against.leniencies)
        for difference in () if is_rerun else against.differences:
            yield f"its board is not this {run.problem}, for it {difference}; judge it again"


def arrival(stored: Stored[Run], root: Path, is_rerun: bool) -> Arrival:
    run, path = stored.record, stored.path
    if not BOARD_NAME.fullmatch(run.problem) or run.problem.lower() == SURVEY:  # it becomes a part of paths
        raise InputError(f"{path}: problem is no board's name")
    record = (board := BoardShelf(root, run.problem).brought_by(stored)).record
    as_result = itertools.chain(case_faults(record, run), score_faults(record, run), filter(None, [inconclusive(run)]))
    faults = itertools.chain(
        identity_faults(board, run),
        rerun_faults(record, run) if is_rerun else as_result,
        _other_board_faults(record, run, is_rerun),
    )
    if fault := next(faults, None):
        raise Refusal(f"{path}: cannot be published: {fault}")
    return Arrival(run, _stored_form(stored), board)


def _judged_solution(run: Run, path: Path) -> Solution:
    if run.judged is None:
        raise InputError(f"{path}: holds no judged file; publish the record that `kernelproof judge` wrote")
    judged = extract(run.judged, run.judged_form, path)
    if judged.sha256 != run.submission_sha256:
        raise Refusal(f"{path}: cannot be published: the judged file does not hash to submission_sha256")
    if judged.board not in (None, run.problem):
        raise Refusal(f"{path}: cannot be published: the judged solution is for {judged.board}")
    return judged


def _retired(old: Evidence, judged: Solution, new: Arrival) -> Changes:
    """Takes the old bytes and their run to `earlier/`, with what was disputed about it."""
    entry, form = old.entry, old.judged.form
    changes: Changes = {entry.judged(form): None}
    if old.judged.sha256 != judged.sha256:
        changes[entry.earlier(old.judged.sha256, form)] = read_bytes(entry.judged(form))
    if old.published.digest != new.digest:
        changes[entry.record("earlier", old.run.finished_at, old.published.digest)] = to_json(old.published.document)
        for dispute in all_disputes(old):
            digests = dict.fromkeys([*replaced_digests(dispute.rerun), dispute.disputed.digest])
            changes[disputed_by(dispute.rerun.path)] = "".join(f"{digest}\n" for digest in digests).encode()
    if (returning := entry.record("earlier", new.run.finished_at, new.digest)).exists():
        changes[returning] = None
    return changes


def _shown(entry: Entry, judged: Solution, old: Evidence | None) -> Changes:
    """The solution that readers see. Comments that were edited by hand stay, or else are kept in `earlier/`."""
    changes: Changes = {}
    if old:
        is_edited = old.solution.files != old.judged.files
        if is_edited and old.publishes(judged) and not any(equivalence_faults(entry.board, old.solution, judged)):
            return {}
        changes = dict.fromkeys(map(old.solution.where, old.solution.files))
        if is_edited:
            changes[entry.earlier(old.solution.sha256, old.solution.form)] = pack(old.solution)
    shown = dataclasses.replace(judged, path=entry.solution(judged.form))
    return changes | {shown.where(name): content for name, content in judged.files.items()}


def _baseline_note(given: str | None, run: Run, old: Evidence | None) -> str | None:
    """An entry keeps its note while it keeps its baseline. An empty one removes it."""
    if given is None and old and old.result.baseline == run.baseline:
        return old.result.baseline_note
    return given or None


def publish(path: Path, archive: Archive, team: str | None, baseline_note: str | None) -> tuple[Entry, Result]:
    if team:
        require_team_name(team)
    if baseline_note and SURROGATE.search(baseline_note):
        raise InputError("--baseline-note is not valid UTF-8")
    new = arrival(read_run(path), archive.root, is_rerun=False)
    run, board = new.run, new.board.record
    if run.track is None:
        raise Refusal(f"{path}: cannot be published: it names no machine, so it has no track")
    program = program_digest(judged := _judged_solution(run, path))
    search = search_of(run, program, ledger.attempts_at(board.name, program))
    with changing(archive) as (evidence, changes):
        team = chosen_team(archive.root, team, judged, board, evidence)
        entry = entry_for(archive.root, board, run.track, team, evidence)
        old = next((e for e in evidence if e.entry == entry), None)
        note = _baseline_note(baseline_note, run, old)
        result = derive_result(new.board, run, new.digest, program, team, note, search)
        if not note and (fault := baseline_fault(Contest.of(board, run), result.measured_baseline_us)):
            raise Refusal(f"{path}: cannot be published: {fault}; find out why and say so with --baseline-note")
        changes |= (_retired(old, judged, new) if old else {}) | _shown(entry, judged, old) | new.board_change
        changes |= {
            entry.judged(judged.form): pack(judged),
            entry.run: to_json(new.document),
            entry.result: result_bytes(result),
        }
    return entry, result


def publish_answer(path: Path, archive: Archive, text: str) -> tuple[str, Reproduction]:
    """Answers a stored rerun, for every entry that it disputes."""
    if not text.strip() or SURROGATE.search(text):
        raise InputError("an answer must say, in valid UTF-8, why the rerun's result does not stand")
    digest = content_digest(_stored_form(read_run(path)))
    with changing(archive) as (evidence, changes):
        disputes = [(e, own) for e in evidence for own in all_disputes(e) if own.rerun.digest == digest]
        if not disputes:
            raise Refusal(f"{path}: is no stored rerun that disputes the result, so it needs no answer")
        for own in (own for _, own in disputes if own.has_later_support):
            answers = dict.fromkeys(filter(None, [own.answer, text.strip()]))  # a further one adds to the first
            changes[answer_to(own.rerun.path)] = "\n\n".join(answers).encode() + b"\n"
        if not changes:
            rerun = disputes[0][1].rerun.path
            raise Refusal(f"{rerun}: an answer needs a later rerun that reproduces the result; store one first")
    return reproduction_of(disputes[0][0], disputes[0][1].rerun.record)


def reproduction_of(e: Evidence, rerun: Run) -> tuple[str, Reproduction]:
    """After the entry's label."""
    return e.label, dataclasses.replace(compare_with_record(e.result, e.run, rerun), entry=e.entry.place)


def _entries_rerun_by(run: Run, evidence: Sequence[Evidence]) -> list[Evidence]:
    """All that hold its bytes and publish their core: those on its track, or else the others.

    A wrong output counts against whatever an entry has published since, so then it is enough to hold the bytes.
    """
    held = [(e, e.solution_of(run.submission_sha256)) for e in evidence if e.entry.board == run.problem]
    same = [e for e, own in held if own and (gave_wrong_output(run) or core_digest(own) == core_digest(e.judged))]
    return [e for e in same if e.track == run.track] or same


def rerun_places(new: Arrival, path: Path, evidence: Sequence[Evidence]) -> dict[Evidence, Stored[Run]]:
    """The entries that it is a rerun of, and how each would store it."""
    if not (targets := _entries_rerun_by(run := new.run, evidence)):
        raise Refusal(f"{path}: is not a run of the code that is published for {run.problem}")
    for e in targets:
        if new.digest == e.result.run_digest:
            raise Refusal(f"{path}: is the published run itself, not a rerun")
        if shares_samples(e.run, run):
            raise Refusal(f"{path}: has the published run's samples, so it is no rerun")
        if has_other_source(new.board.record, e.board):
            raise Refusal(f"{path}: was judged against other source of the problem than {e.label}")
        if run.board_digest and not run.failure and (leniency := next(leniencies(e.board, run), None)):
            raise Refusal(f"{path}: was judged under a looser board than {e.label}: {leniency}")
    return {e: Stored(e.entry.record("reruns", run.finished_at, new.digest), new.document, run) for e in targets}


def rerun_files(new: Arrival, places: Mapping[Evidence, Stored[Run]]) -> Changes:
    return new.board_change | {stored.path: to_json(stored.document) for stored in places.values()}


def publish_rerun(path: Path, archive: Archive) -> tuple[str, Reproduction]:
    """Stores a rerun of a published program, whatever it shows."""
    new = arrival(read_run(path), archive.root, is_rerun=True)
    with changing(archive) as (evidence, changes):
        changes |= rerun_files(new, places := rerun_places(new, path, evidence))
    return reproduction_of(next(iter(places)), new.run)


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


def publish_survey(survey: Stored[Survey], archive: Archive) -> Path:
    if fault := next(survey_faults(survey.record), None):
        raise Refusal(f"{survey.path}: cannot be published: {fault}")
    target = survey_folder(archive.root) / record_name(survey.record.finished_at, survey.digest)
    with changing(archive) as (evidence, changes):
        if not evidence:
            raise InputError(f"{archive.root}: not an archive with runs; give --archive")
        changes[target] = to_json(survey.document)
    return target


def attest(path: Path, archive: Archive, key: Path) -> Path:
    """Signs a run wherever the archive holds it, and stores the statement and its signature beside it."""
    digest = content_digest(_stored_form(run := read_run(path)))
    with changing(archive) as (_, changes):
        evidence = read_evidence(archive.root, with_history=True, board=run.record.problem)
        holders = [(e, own) for e in evidence for own in e.runs if own.digest == digest]
        for e, stored in holders:
            message = to_json(statement(e.entry, stored))
            changes |= attestation_files(e.entry, digest, message, sign(message, key))
        if not changes:
            raise Refusal(f"{path}: is not in the archive; store it first with `publish` or `publish --rerun`")
    return next(iter(changes))
