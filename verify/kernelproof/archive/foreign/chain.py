"""The chain of evidence in another team's repository. Few have samples and judged files, so most links have none."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import check_equivalence
from kernelproof.archive import checksums
from kernelproof.archive.foreign.entries import ForeignEntry
from kernelproof.archive.foreign.floors import case_faults, least_score_us
from kernelproof.archive.foreign.results import OfficialResult
from kernelproof.archive.foreign.search import Found
from kernelproof.archive.layout import CHECKSUMS, require_inside
from kernelproof.archive.links import Link, first_of
from kernelproof.archive.scores import rescore_document
from kernelproof.errors import InputError
from kernelproof.plugin.registry import shipped_board
from kernelproof.records.files import read_bytes, sha256
from kernelproof.records.timings import CaseId
from kernelproof.solution.equivalence import equivalence_faults
from kernelproof.solution.sources import LONE_FILE

NO_SAMPLES = "no record of its job has raw samples"
UNKNOWN_BOARD = "kernelproof does not have this board, so it cannot check the cases or the floor, or rerun it"


@dataclass(frozen=True)
class Basis:
    """What stands behind a team's claim."""

    record: str  # its file, within the repository
    speedups: list[float]  # of all the entry's jobs, in rising order
    rescored: float | None  # the speedup that the claimed job's samples give
    most_speedup: float | None  # that the board's floor allows
    is_board_known: bool
    unproven_source: str | None  # the file that stands in for the judged bytes, where those are missing


@dataclass(frozen=True)
class _Rescoring:
    speedup: float | None = None
    score_faults: Sequence[str] = ()
    case_faults: Sequence[str] = ()


def _agrees(stated: float, exact: float) -> bool:
    """A team may have rounded a figure, to two decimals or more."""
    decimals = max(2, -int(Decimal(repr(stated)).as_tuple().exponent))
    return math.isclose(stated, exact, rel_tol=1e-6, abs_tol=0.5 * 10.0**-decimals)


def _of_record(result: OfficialResult, faults: Iterable[str]) -> list[str]:
    job = f" job {result.job.id}:" if not result.declared else ""
    return [f"{result.path}:{job} {fault}" for fault in faults]


def _rescore(name: str, result: OfficialResult) -> _Rescoring:
    if not result.benchmarks:
        return _Rescoring()
    try:
        rescored = rescore_document({"benchmarks": result.benchmarks}, result.samples_path or result.path)
    except InputError as error:
        return _Rescoring(score_faults=[str(error)])
    speedup, faults = rescored.scored.speedup, rescored.faults
    if not _agrees(result.job.speedup, speedup):
        faults = [f"it claims a speedup of {result.job.speedup}, but the samples give {speedup}", *faults]
    cases = [CaseId.model_validate(benchmark["case"]) for benchmark in result.benchmarks]
    times_ns = [case.median_ns for case in rescored.scored.cases]
    of_cases = list(case_faults(board, cases, times_ns)) if (board := shipped_board(name)) else []
    return _Rescoring(speedup, _of_record(result, faults), _of_record(result, of_cases))


def _arithmetic(name: str, result: OfficialResult) -> Iterator[str]:
    job, board, folder = result.job, shipped_board(name), result.path.parent.name
    official_us = board.baseline_us if board else None
    if result.declared and folder != name and shipped_board(folder):
        yield f"it is a record of {name}"
    if not job.passed:
        yield "it did not pass"
    if min(job.speedup, job.score_us) <= 0:
        yield "its speedup and score_us must be above zero"
    elif (total_us := official_us if job.baseline_us is None else job.baseline_us) is not None and not (
        _agrees(job.speedup, total_us / job.score_us) or _agrees(job.score_us, total_us / job.speedup)
    ):
        yield f"score_us times speedup is {job.score_us * job.speedup}, not the baseline's {total_us}"
    if not 0 < job.interval[0] <= job.speedup <= job.interval[1]:
        yield "the speedup lies outside its interval"
    if official_us and job.baseline_us not in (None, official_us):
        yield f"baseline_us is not the board's {official_us}"
    if result.declared and result.declared.finished_at < result.declared.submitted_at:
        yield "it finished before it was submitted"


def _most_speedup(entry: ForeignEntry) -> float | None:
    board, least_us = shipped_board(entry.board), least_score_us(entry.board)
    return (board.baseline_us or entry.result.baseline_us) / least_us if board and least_us else None


def _floor(entry: ForeignEntry) -> Link:
    if (most := _most_speedup(entry)) is None:
        return Link(entry.board, "floor", "no evidence", "the board has no floor on an H200")
    best = max((entry.claimed, *entry.others), key=lambda result: result.job.speedup)
    allowed = f"the board's floor, which allows {most:.2f}x on an H200"
    faults = [f"{best.job.speedup:.2f}x is beyond {allowed}"] if best.job.speedup > most else []
    return Link.from_faults(entry.board, "floor", _of_record(best, faults), f"it is within {allowed}")


def _judged_bytes(entry: ForeignEntry) -> Link:
    if entry.original:
        faults = [] if entry.judged else [f"{entry.original.where} does not hash to what the record says"]
        return Link.from_faults(entry.board, "judged bytes", faults, f"{entry.original.where} has the record's hash")
    if not entry.claimed.job.judged_sha256:
        detail = "its record has no hash of them"
    elif entry.history_gap:
        detail = f"no file has their hash; --judged can supply them (git history: {entry.history_gap})"
    else:
        detail = "no file has their hash, now or in the git history; --judged can supply them"
    return Link(entry.board, "judged bytes", "no evidence", detail)


def _equivalence(entry: ForeignEntry) -> Link:
    """A file that merely lies near a record is not said to be its program, so it breaks nothing by differing."""
    if entry.judged is None:
        return Link(entry.board, "equivalence", "no evidence", "the judged bytes are missing")
    if (published := entry.published or entry.nearest) is None:
        return Link(entry.board, "equivalence", "no evidence", "no published file belongs to its record")
    try:
        faults = list(equivalence_faults(entry.board, published, entry.judged))
    except check_equivalence.SourceError as error:
        if entry.published:
            raise
        return Link(entry.board, "equivalence", "no evidence", str(error))
    if faults and not entry.published:
        return Link(entry.board, "equivalence", "no evidence", f"{published.path} is another program than was judged")
    return Link.from_faults(entry.board, "equivalence", faults, f"{published.path} is the judged program")


def _other_jobs(entry: ForeignEntry) -> Link:
    """Their cases are not checked, since a team also times a few of them alone."""
    faults = [fault for result in entry.others for fault in _rescore(entry.board, result).score_faults]
    for result in (result for result in entry.others if result.declared):
        faults += _of_record(result, _arithmetic(entry.board, result))
    if sampled := sum(bool(result.benchmarks) for result in entry.others):
        detail = f"{sampled} of {len(entry.others)} have raw samples, and their scores follow from them"
    else:
        detail = f"the claim does not rest on these {len(entry.others)}, which have no raw samples"
    return Link.from_faults(entry.board, "other jobs", faults, detail)


def _entry_links(entry: ForeignEntry, rescoring: _Rescoring) -> Iterator[Link]:
    board, claimed = entry.board, entry.claimed
    yield _judged_bytes(entry)
    yield _equivalence(entry)
    faults = _of_record(claimed, _arithmetic(board, claimed))
    yield Link.from_faults(board, "arithmetic", faults, "the record's figures agree with one another")
    if not shipped_board(board):
        yield Link(board, "board", "no evidence", UNKNOWN_BOARD)
    else:
        yield _floor(entry)
        if rescoring.speedup is None:
            yield Link(
                board, "cases", "no evidence", "its samples cannot be read" if claimed.benchmarks else NO_SAMPLES
            )
        else:
            yield Link.from_faults(board, "cases", rescoring.case_faults, "every scored one, and none below its floor")
    if claimed.benchmarks:
        yield Link.from_faults(board, "score", rescoring.score_faults, "the speedup follows from the raw samples")
    else:
        yield Link(board, "score", "no evidence", NO_SAMPLES)
    if entry.others:
        yield _other_jobs(entry)


def check_entry(root: Path, entry: ForeignEntry) -> tuple[list[Link], Basis]:
    rescoring = _rescore(entry.board, entry.claimed)
    stand_in = None if entry.judged else entry.solution
    basis = Basis(
        record=entry.claimed.path.relative_to(root).as_posix(),
        speedups=sorted(result.job.speedup for result in (entry.claimed, *entry.others)),
        rescored=rescoring.speedup,
        most_speedup=_most_speedup(entry),
        is_board_known=shipped_board(entry.board) is not None,
        unproven_source=stand_in.path.relative_to(root).as_posix() if stand_in else None,
    )
    return [
        dataclasses.replace(link, entry=entry.place, team=entry.team) for link in _entry_links(entry, rescoring)
    ], basis


def _file_name(root: Path, result: OfficialResult) -> str:
    """Of the submission that a record names or lies beside, as a list of checksums would give it."""
    named = result.job.source
    return named if isinstance(named, str) else result.path.with_name(LONE_FILE).relative_to(root).as_posix()


def _checksums(root: Path, entries: list[ForeignEntry]) -> Link:
    if not require_inside(root, root / CHECKSUMS).exists() or not (listed := checksums.listed(root)):
        return Link(None, "checksums", "no evidence", f"there is nothing in {CHECKSUMS}")
    results = (result for entry in entries for result in (entry.claimed, *entry.others))
    judged = {_file_name(root, result): result.job.judged_sha256 for result in results}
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


def _unclaimed(found: Found, entries: list[ForeignEntry]) -> Iterator[Link]:
    claimed = {entry.board for entry in entries}
    files: dict[str, list[str]] = {}
    for source in found.sources:
        if source.board and source.board not in claimed:
            files.setdefault(source.board, []).append(str(source.path))
    for board, paths in sorted(files.items()):
        unknown = "" if shipped_board(board) else ", a board that kernelproof does not have,"
        yield Link(None, "submission", "no evidence", f"{board}{unknown} has no official result: {first_of(paths)}")


def repository_links(root: Path, found: Found, entries: list[ForeignEntry]) -> Iterator[Link]:
    yield _checksums(root, entries)
    yield from _unclaimed(found, entries)
    if found.gaps:
        yield Link(None, "search", "no evidence", first_of(found.gaps))
