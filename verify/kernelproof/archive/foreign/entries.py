"""Sorts what a search found into entries: for each board and team, the result that is claimed and its file."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernelproof.archive.foreign.git_history import History, search_history
from kernelproof.archive.foreign.results import OfficialResult
from kernelproof.archive.foreign.search import Found, Source
from kernelproof.archive.layout import place_of, require_inside
from kernelproof.errors import InputError
from kernelproof.plugin.board import CHALLENGE
from kernelproof.plugin.registry import shipped_board, shipped_boards
from kernelproof.records.files import read_bytes
from kernelproof.records.result import ChallengeResult
from kernelproof.records.tracks import H200
from kernelproof.solution.sources import LONE_FILE, Solution, solution_of_file

SAME_BASELINE = 1e-3  # a copied record may have rounded figures


class StatedResult(ChallengeResult):
    """Only a `RESULT.json` has all of these."""

    submitted_at: str = ""
    finished_at: str = ""
    submission_sha256: str = ""


@dataclass(frozen=True)
class Original:
    """The file that is said or found to be the judged one."""

    solution: Solution
    where: str


@dataclass(frozen=True)
class ForeignEntry:
    board: str
    team: str
    place: str | None  # only where several teams have results on the board
    claimed: OfficialResult
    others: list[OfficialResult]  # the team's further jobs on the board
    published: Solution | None  # the file that the record names or lies beside
    nearest: Solution | None  # failing that, the one with the board's header that lies closest to the record
    original: Original | None = None
    history_gap: str | None = None  # why the history may have the judged file, though it was not found there

    @property
    def judged(self) -> Solution | None:
        is_judged = self.original and self.original.solution.sha256 == self.claimed.job.judged_sha256
        return self.original.solution if self.original and is_judged else None

    @property
    def solution(self) -> Solution | None:
        """What a rerun would run."""
        return self.judged or self.published or self.nearest

    @property
    def result(self) -> ChallengeResult:
        job = self.claimed.job
        return self.claimed.declared or StatedResult(
            problem=self.board,
            team=self.team,
            official_job=job.id,
            gpu=H200.label,
            status="done",
            passed=job.passed,
            speedup=job.speedup,
            speedup_ci95=job.interval,
            score_us=job.score_us,
            baseline_us=job.baseline_us or job.score_us * job.speedup,
        )


def _read_file(path: Path) -> Solution:
    return solution_of_file(path, read_bytes(path))


def _board_of(result: OfficialResult, unknown: set[str]) -> str | None:
    """A record that names none is of the board with its baseline's total, or else of the only one that it can be of."""
    if result.job.board:
        return result.job.board
    total_us = result.job.score_us * result.job.speedup
    for board in shipped_boards(CHALLENGE):
        if math.isclose(total_us, board.baseline_us or 0, rel_tol=SAME_BASELINE):
            return board.name
    candidates = unknown.intersection(result.path.parts) or unknown
    return min(candidates) if len(candidates) == 1 else None


def _merged(copies: Sequence[OfficialResult]) -> OfficialResult:
    """Of one job. A `RESULT.json` gives the figures, and another copy may add the samples or the file's hash."""
    first, *rest = sorted(copies, key=lambda copy: (not copy.declared, not copy.benchmarks, -copy.job.speedup))
    for copy in rest:
        job = first.job.model_copy(update={"judged_sha256": first.job.judged_sha256 or copy.job.judged_sha256})
        first = replace(first, job=job)
        if copy.benchmarks and not first.benchmarks:
            first = replace(first, benchmarks=copy.benchmarks, samples_path=copy.path)
    return first


def _jobs_by_entry(root: Path, found: Found) -> dict[tuple[str, str], list[OfficialResult]]:
    """By board and team. Most records name no team, and are taken for those of the team that most others name."""
    unknown = {name for name in {source.board for source in found.sources} if name and not shipped_board(name)}
    copies: dict[tuple[str, str | Path], list[OfficialResult]] = {}
    for result in found.results:
        if board := _board_of(result, unknown):
            copies.setdefault((board, result.job.id or result.path), []).append(result)
        else:
            found.gaps.append(f"{result.path}: job {result.job.id} does not say which board it is of")
    teams = Counter(result.job.team for result in found.results if result.job.team)
    usual_team = teams.most_common(1)[0][0] if teams else root.resolve().name
    jobs: dict[tuple[str, str], list[OfficialResult]] = {}
    for (board, _), alike in copies.items():
        team = next((copy.job.team for copy in alike if copy.job.team), usual_team)
        merged = _merged(alike)
        # Two `RESULT.json` files are two claims, and both are checked, even if they name one job.
        further_claims = [copy for copy in alike if copy.declared and copy.path != merged.path]
        jobs.setdefault((board, team), []).extend([merged, *further_claims])
    return dict(sorted(jobs.items()))


def _published(root: Path, claimed: OfficialResult, sources: Sequence[Source]) -> Path | None:
    if claimed.declared and (beside := require_inside(root, claimed.path.with_name(LONE_FILE))).exists():
        return beside
    named = claimed.job.source
    return next((source.path for source in sources if isinstance(named, str) and source.path == root / named), None)


def _nearest(record: Path, sources: Sequence[Source]) -> Path | None:
    """In the record's folder or the closest above it that has any, or else anywhere. None if that leaves a choice."""
    paths = [source.path for source in sources]
    above = ([path for path in paths if path.parent == folder] for folder in record.parents)
    candidates = next(filter(None, above), paths)
    candidates = [path for path in candidates if path.name == LONE_FILE] or candidates
    return candidates[0] if len(candidates) == 1 else None


def _original(entry: ForeignEntry, by_digest: dict[str, Path], originals: Path | None) -> Original | None:
    """What the user supplies comes first, so that a wrong file there is reported."""
    if not (digest := entry.claimed.job.judged_sha256):
        return None
    names = (f"{entry.board}.py", f"{entry.board}/{LONE_FILE}", f"boards/{entry.board}/{LONE_FILE}")
    path = next((originals / name for name in names if originals and (originals / name).exists()), None)
    if path is None and entry.published and entry.published.sha256 == digest:
        path = entry.published.path
    path = path or by_digest.get(digest)
    return Original(_read_file(path), str(path)) if path else None


def _with_history(root: Path, entry: ForeignEntry, history: History) -> ForeignEntry:
    if entry.original:
        return entry
    if version := history.versions.get(entry.claimed.job.judged_sha256 or ""):
        solution = solution_of_file(root / version.name, version.content)
        return replace(entry, original=Original(solution, f"{version.name} in commit {version.commit[:12]}"))
    return replace(entry, history_gap=history.gap)


def read_entries(root: Path, found: Found, originals: Path | None) -> list[ForeignEntry]:
    """An entry's claim is its `RESULT.json`, or else its best job."""
    if originals and not originals.is_dir():
        raise InputError(f"{originals}: no such folder")
    jobs_by_entry = _jobs_by_entry(root, found)
    teams_on = Counter(board for board, _ in jobs_by_entry)
    by_digest = {source.sha256: source.path for source in reversed(found.sources)}
    by_board: dict[str | None, list[Source]] = {}
    for source in found.sources:
        by_board.setdefault(source.board, []).append(source)
    entries = []
    for (board, team), jobs in jobs_by_entry.items():
        claimed, *others = sorted(jobs, key=lambda result: (not result.declared, -result.job.speedup))
        sources = by_board.get(board, [])
        published = _published(root, claimed, sources)
        nearest = None if published else _nearest(claimed.path, sources)
        place = place_of(H200.name, team) if teams_on[board] > 1 else None
        files = [_read_file(path) if path else None for path in (published, nearest)]
        entry = ForeignEntry(board, team, place, claimed, others, files[0], files[1])
        entries.append(replace(entry, original=_original(entry, by_digest, originals)))
    wanted = {digest for entry in entries if not entry.original and (digest := entry.claimed.job.judged_sha256)}
    history = search_history(root, wanted) if wanted else History()
    return [_with_history(root, entry, history) for entry in entries]
