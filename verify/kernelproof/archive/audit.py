"""Audits an archive, ours or another team's, and says where each of its results stands."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelproof.archive import checksums
from kernelproof.archive.attestations import check_attestations
from kernelproof.archive.chain import entry_chain, figure_faults
from kernelproof.archive.disputes import disputes_of, is_disputed
from kernelproof.archive.evidence import Evidence, read_evidence
from kernelproof.archive.foreign.chain import Basis, check_entry, repository_links
from kernelproof.archive.foreign.entries import read_entries
from kernelproof.archive.foreign.search import search
from kernelproof.archive.history import index_faults
from kernelproof.archive.layout import (
    CHECKSUMS,
    Entry,
    covered_files,
    entry_label,
    has_our_layout,
    require_inside,
)
from kernelproof.archive.links import Link
from kernelproof.archive.pages import Archive, Page
from kernelproof.archive.signatures import Signers
from kernelproof.archive.surveys import latest_of, read_surveys, survey_links
from kernelproof.archive.teams import named_team
from kernelproof.archive.transaction import require_settled
from kernelproof.errors import InputError
from kernelproof.plugin.board import OTHER_SUITE
from kernelproof.plugin.registry import shipped_board
from kernelproof.records.result import ChallengeResult
from kernelproof.records.run import Run
from kernelproof.records.stored import Stored
from kernelproof.records.survey import Survey
from kernelproof.records.tracks import H200, Track
from kernelproof.rules.disputes import Dispute
from kernelproof.rules.status import Standing, run_status, standing
from kernelproof.solution.sources import LONE_FILE, Solution


@dataclass(frozen=True)
class Claim:
    """A published score, and the code that a rerun would test it with: the judged bytes wherever they are known."""

    board: str
    result: ChallengeResult
    path: Path
    solution: Solution | None
    standing: Standing = field(default_factory=Standing)
    run: Run | None = None
    track: Track = H200
    place: str | None = None
    evidence: Evidence | None = None  # only in our own layout
    signers: Mapping[Path, list[list[str]]] = field(default_factory=dict)  # the trusted signatures of each run
    basis: Basis | None = None  # only in another team's repository

    @property
    def label(self) -> str:
        return entry_label(self.board, self.place, self.result.team)

    @property
    def suite(self) -> str:
        board = self.evidence.board if self.evidence else shipped_board(self.board)
        return board.suite if board else OTHER_SUITE


@dataclass(frozen=True)
class Audit:
    links: list[Link]
    claims: list[Claim]
    evidence: list[Evidence]  # only archives in our own layout have any
    unblessed: dict[str, str] = field(default_factory=dict)  # by a file's name, why the checksums do not vouch for it
    surveys: list[Stored[Survey]] = field(default_factory=list)  # the latest of each track
    is_empty: bool = False  # `init` made it, and it has no entries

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
    def disputes(self) -> list[tuple[Entry, Dispute]]:
        """Those that are open."""
        return [(e.entry, dispute) for e in self.evidence for dispute in disputes_of(e) if dispute.is_open]


def _earned(e: Evidence, signers: dict[Path, list[list[str]]]) -> Standing:
    if is_disputed(e):
        return Standing(["disputed"])
    if e.against_shipped and e.against_shipped.leniencies:
        return Standing()
    return standing(e.result, e.published, e.reruns, e.loops, signers)


def claim_of(e: Evidence, signers: dict[Path, list[list[str]]] | None = None, is_whole: bool = True) -> Claim:
    earned = _earned(e, signers or {}) if is_whole else Standing(["local"] if run_status(e.run) == "local" else [])
    judged = dataclasses.replace(e.judged, path=e.solution.path)
    return Claim(e.entry.board, e.result, judged.path, judged, earned, e.run, e.track, e.entry.place, e, signers or {})


def _audit_foreign(root: Path, originals: Path | None, signers: Signers | None) -> Audit:
    found = search(root)
    if found.our_results and not found.results:
        raise InputError(f"{found.our_results[0]}: is part of a kernelproof archive; give the folder that has boards/")
    if not found.results and not any(source.board for source in found.sources):
        gap = f" ({found.gaps[0]})" if found.gaps else ""
        raise InputError(f"{root}: not an archive: it has no result and no file that starts with `# okc:`{gap}")
    entries = read_entries(root, found, originals)
    links, claims = list(repository_links(root, found, entries)), []
    for entry in entries:
        entry_links, basis = check_entry(root, entry)
        path = entry.solution.path if entry.solution else entry.claimed.path.with_name(LONE_FILE)
        links += entry_links
        claims.append(Claim(entry.board, entry.result, path, entry.solution, place=entry.place, basis=basis))
    if signers:
        links.append(Link(None, "signatures", "no evidence", "the archive has no runs that could be signed"))
    return Audit(links, claims, [])


def _audit_entry(e: Evidence, pages: list[Page], signers: Signers | None, is_intact: bool) -> tuple[list[Link], Claim]:
    vouching = check_attestations(e, signers) if signers else None
    links = [
        dataclasses.replace(link, entry=e.entry.place, team=e.result.team)
        for link in (*entry_chain(e, pages), *([vouching.link] if vouching else []))
    ]
    is_whole = is_intact and all(link.status != "broken" for link in links)
    return links, claim_of(e, vouching.principals if vouching else None, is_whole)


def _shared_pages(pages: list[Page]) -> Iterator[Link]:
    for link in dict.fromkeys(page.link for page in pages if not page.entry):
        stale = figure_faults(page for page in pages if page.link == link and not page.entry)
        yield Link.from_faults(None, link, stale, "its figures are the records'")


def _index_links(evidence: list[Evidence]) -> Iterator[Link]:
    for board, neighbours in {e.entry.board: e.neighbours for e in evidence}.items():
        yield Link.from_faults(board, "index", index_faults(neighbours), "it hides nothing that could change a status")


def audit_ours(archive: Archive, signers: Signers | None, with_history: bool) -> Audit:
    root = archive.root
    for name in (CHECKSUMS, "README.md"):
        require_inside(root, root / name)
    list(covered_files(root))  # which refuses a link that leads outside, before anything is read through it
    team = named_team(root)
    if not (evidence := read_evidence(root, with_history)) and not team:
        raise InputError(f"{root}: the archive has no boards")
    unblessed = checksums.faults(root)
    listed = Link.from_faults(None, "checksums", unblessed.values(), "every file is listed and matches")
    pages, links, claims = archive.pages(root, evidence), [listed], []
    for e in evidence:
        own, claim = _audit_entry(e, pages, signers, listed.status == "holds")
        links += own
        claims.append(claim)
    links += _index_links(evidence) if with_history else ()
    links += survey_links(root, surveys := read_surveys(root, with_history))
    return Audit([*links, *_shared_pages(pages)], claims, evidence, unblessed, latest_of(surveys), not evidence)


def audit(
    archive: Archive, originals: Path | None = None, signers_file: Path | None = None, with_history: bool = False
) -> Audit:
    """`originals` is a folder with the judged files, for an archive that does not ship them.

    Signatures are checked with the history, since a replaced run keeps its own.
    """
    require_settled(root := archive.root)
    signers = Signers.read(signers_file, root) if signers_file else None
    if not has_our_layout(root):
        return _audit_foreign(root, originals, signers)
    if originals:
        raise InputError(f"{root}: ships its own judged files, so --judged does not apply")
    return audit_ours(archive, signers, with_history or signers is not None)


def chosen_claims(
    root: Path, claims: Sequence[Claim], boards: Sequence[str], suite: str | None, track: str | None, team: str | None
) -> list[Claim]:
    """Those of any of the boards or of the suite, on that track and of that team."""
    if not claims and (boards or suite or track or team):
        raise InputError(f"{root}: has no entries yet")
    for kind, wanted, there in (
        ("result for", boards, {claim.result.problem for claim in claims}),
        ("suite", [suite] if suite else [], {claim.suite for claim in claims}),
    ):
        if missing := sorted(set(wanted) - there):
            raise InputError(f"{root}: has no {kind} {', '.join(missing)}; it has {', '.join(sorted(there))}")
    chosen = [
        claim
        for claim in claims
        if (not (boards or suite) or claim.result.problem in boards or claim.suite == suite)
        and (track is None or track.lower() == claim.track.name)
        and team in (None, claim.result.team)
    ]
    if claims and not chosen:
        entries_there = ", ".join(dict.fromkeys(f"{claim.result.team} on {claim.track.name}" for claim in claims))
        raise InputError(f"{root}: has no such entry; it has {entries_there}")
    return chosen
