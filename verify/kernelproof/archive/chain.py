"""An entry's chain of evidence, one function for each link. No code from the archive is run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from kernelproof.archive.boards import changed_sources, identity_faults
from kernelproof.archive.disputes import disputes_of
from kernelproof.archive.evidence import Evidence
from kernelproof.archive.layout import ENTRIES, Kind, place_of
from kernelproof.archive.links import Link, first_of
from kernelproof.archive.pages import Page
from kernelproof.records.board import BoardRecord
from kernelproof.records.run import Run
from kernelproof.records.stored import Stored
from kernelproof.rules.contest import Contest
from kernelproof.rules.integration import describe_loop, integration_faults
from kernelproof.rules.reruns import compare_with_record, shares_samples
from kernelproof.rules.result import derive_result
from kernelproof.rules.search import covers, search_of
from kernelproof.rules.serving import describe_serving, serving_faults
from kernelproof.rules.validity import (
    baseline_fault,
    case_faults,
    predates_hidden_cases,
    rerun_faults,
    score_faults,
    track_fault,
)
from kernelproof.solution.equivalence import equivalence_faults
from kernelproof.solution.packed import SUFFIXES
from kernelproof.solution.sources import MANIFEST


def _link(e: Evidence, name: str, faults: Iterable[str], claim: str) -> Link:
    return Link.from_faults(e.entry.board, name, faults, claim)


def _judged_bytes(e: Evidence) -> Iterator[str]:
    for path, record in ((e.entry.result, e.result), (e.entry.run, e.run)):
        if record.submission_sha256 != e.judged.sha256:
            yield f"{e.judged.path} does not hash to submission_sha256 in {path}"


def _equivalence(e: Evidence) -> Iterator[str]:
    yield from equivalence_faults(e.entry.board, e.solution, e.judged)
    for form in SUFFIXES.keys() - {e.judged.form}:
        if (other := e.entry.solution(form)).is_file() or any(other.rglob("*.py")):
            yield f"{other}: is not what was judged"
    for solution in (e.solution, e.judged):
        if solution.team not in (None, e.result.team):
            yield f"{solution.where(MANIFEST)}: names the team {solution.team}, and the result {e.result.team}"


def _board(e: Evidence) -> Link:
    """A board may have changed since a run, which is only said. But a looser one leaves no evidence for this one."""
    path, against = e.stored_board.path, e.against_shipped
    faults = [f"{e.entry.run}: {fault}" for fault in identity_faults(e.stored_board, e.run)]
    is_migrated = e.result.format_version >= 3 or e.run.format_version >= 3
    if e.result.board_digest != (e.stored_board.digest if is_migrated else None):
        faults.append(f"{path} does not match board_digest in {e.entry.result}")
    claim = "it is stored with the run" if path.exists() else "the run is from before boards were stored"
    if faults:
        return _link(e, "board", faults, claim)
    if against and against.leniencies:
        detail = f"it is looser than the shipped board of that name: {first_of(against.leniencies)}"
        return Link(e.entry.board, "board", "no evidence", detail)
    if not e.board.has_bounds:
        return Link(e.entry.board, "board", "no evidence", "it states no bounds, so nothing limits the run's own")
    if e.other_board:
        claim += f", and {e.other_board}"
    elif against and (changed := changed_sources(e.board)):
        claim += f", and has the shipped board's cases and bounds, but other source: {first_of(changed)}"
    return _link(e, "board", [], claim)


def _cases(e: Evidence) -> Iterator[str]:
    if e.run.problem != e.entry.board:
        yield f"{e.entry.run} is a run of {e.run.problem}"
    yield from (f"{e.entry.run}: {fault}" for fault in case_faults(e.board, e.run))
    if fault := track_fault(e.run.machine, e.track if e.entry.place else e.board.first_track):
        yield f"{e.entry.run}: {fault}"
    if e.entry.place not in (None, place := place_of(e.result.track, e.result.team)):
        yield f"{e.entry.result}: belongs in {ENTRIES}/{place}"


def _result_faults(e: Evidence) -> Iterator[str]:
    result, program = e.result, e.program_of(e.judged)
    expected = derive_result(
        e.stored_board, e.run, result.run_digest, program, result.team, result.baseline_note, result.search
    )
    for field, value in expected:
        is_older = field == "judge_digest" and e.run.earlier_attempts is None  # its RESULT.json had no such field
        is_excused = (is_older and result.judge_digest is None) or field in ("format_version", "board_digest")
        if (recorded := getattr(result, field)) != value and not is_excused:
            yield f"{field} is {recorded}, but the evidence gives {value}"
    if result.format_version < e.run.format_version:
        yield f"format_version is {result.format_version}, which is older than that of {e.entry.run}"
    if not covers(result.search, search_of(e.run, result.ast_digest, [])):
        yield f"search leaves out runs that {e.entry.run} knows of"
    if not result.baseline_note and (
        fault := baseline_fault(Contest.of(e.board, e.run), expected.measured_baseline_us)
    ):
        yield f"{fault}, and baseline_note does not say why"


def _score(e: Evidence) -> Iterator[str]:
    faults = [f"{e.entry.run}: {fault}" for fault in score_faults(e.board, e.run)]
    yield from faults
    # A median hides most changes to a single sample; the digest does not.
    if e.published.digest != e.result.run_digest:
        yield f"{e.entry.run} does not match run_digest in {e.entry.result}: a sample or another value has changed"
    elif not faults and e.run.baseline:
        yield from (f"{e.entry.result}: {fault}" for fault in _result_faults(e))


def _stored_faults(
    e: Evidence, kind: Kind, records: Sequence[Stored[Any]], faults: Callable[[Any], Iterable[str]]
) -> Iterator[str]:
    for stored in records:
        record = stored.record
        yield from (f"{stored.path}: {fault}" for fault in faults(record))
        if stored.path != e.entry.record(kind, record.finished_at, stored.digest):
            yield f"{stored.path}: its content does not match the digest in its name"
        if kind != "serving" and (record.problem != e.entry.board or record.submission_sha256 not in e.programs):
            yield f"{stored.path}: it is about other code"


def _rerun_outcome(e: Evidence, stored: Stored[Run]) -> str:
    if not e.programs.get(stored.record.submission_sha256):
        return stored.record.verdict.lower()
    if shares_samples(e.run, stored.record):
        return "not counted: it has the published run's samples"
    reproduction = compare_with_record(e.result, e.run, stored.record)
    answers = [f" (answered: {own.answer})" for own in disputes_of(e) if own.rerun is stored and own.answer]
    return f"{reproduction.outcome}: {reproduction.detail}" + "".join(answers)


def _under_its_board(
    e: Evidence, faults: Callable[[BoardRecord, Run], Iterable[str]]
) -> Callable[[Run], Iterable[str]]:
    def of_run(run: Run) -> Iterator[str]:
        yield from identity_faults(board := e.shelf.of(run), run)
        yield from faults(board.record, run)

    return of_run


def _reruns(e: Evidence) -> Link:
    faults = _stored_faults(e, "reruns", e.all_reruns, _under_its_board(e, rerun_faults))
    outcomes = (_rerun_outcome(e, own) + e.bytes_note(own.record.submission_sha256) for own in e.all_reruns)
    return Link.of_records(e.entry.board, "reruns", faults, outcomes)


def _earlier(e: Evidence) -> Link:
    faults = _stored_faults(e, "earlier", e.earlier_runs, _under_its_board(e, score_faults))
    runs = sorted((own.record for own in e.earlier_runs), key=lambda run: run.finished_at)
    scores = (
        f"published before: {run.summary.speedup or 0:.3f}x on {run.finished_at[:10]}"
        + e.bytes_note(run.submission_sha256)
        for run in runs
    )
    return Link.of_records(e.entry.board, "earlier", faults, scores)


def _integration(e: Evidence) -> Link:
    faults = _stored_faults(e, "integration", e.integrations, lambda record: integration_faults(record, e.track))
    claims = (describe_loop(own.record) + e.bytes_note(own.record.submission_sha256) for own in e.integrations)
    return Link.of_records(e.entry.board, "integration", faults, claims)


def _serving(e: Evidence) -> Link:
    records = sorted((own.record for own in e.servings), key=lambda record: record.finished_at)
    claims = (describe_serving(record) + e.serving_note(record) for record in records)
    return Link.of_records(e.entry.board, "serving", _stored_faults(e, "serving", e.servings, serving_faults), claims)


def figure_faults(pages: Iterable[Page]) -> Iterator[str]:
    return (f"{page.path}: {fault}" for page in pages for fault in page.faults())


def entry_chain(e: Evidence, pages: Sequence[Page]) -> Iterator[Link]:
    yield _link(e, "judged bytes", _judged_bytes(e), "they hash to what both records say")
    yield _link(e, "equivalence", _equivalence(e), f"{e.solution.path.name} is the judged program")
    yield _board(e)
    hidden = ", from before there were hidden ones" if predates_hidden_cases(e.run) else ""
    hidden = hidden if e.board.has_hidden_cases else ", and none hidden"
    floors = "none below its floor" if e.board.has_floors else "none with a floor"
    yield _link(e, "cases", _cases(e), f"all present, all passed, {floors}{hidden}")
    yield _link(e, "score", _score(e), f"{e.result.speedup:.3f}x, as measured, follows from the raw samples")
    yield _link(
        e, "readme", figure_faults(page for page in pages if page.entry == e.entry), "its figures are the record's"
    )
    further = (
        (e.all_reruns, _reruns),
        (e.earlier_runs, _earlier),
        (e.integrations, _integration),
        (e.servings, _serving),
    )
    yield from (link(e) for records, link in further if records)
    if e.unread:
        yield _link(e, "history", [], f"{len(e.unread)} records are kept and hashed; --history reads them too")
