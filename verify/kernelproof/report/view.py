"""One view of an entry, from which the terminal, the Markdown, the chart and the page are all drawn."""

import functools
import itertools
import re
import shlex
import string
from collections.abc import Sequence
from dataclasses import dataclass

from kernelproof.archive.audit import Claim
from kernelproof.plugin.board import CHALLENGE, OTHER_SUITE
from kernelproof.records.files import content_digest
from kernelproof.records.run import Run
from kernelproof.records.stored import Stored
from kernelproof.records.tracks import H200
from kernelproof.report.rivals import rivals
from kernelproof.report.tables import counted, peer_lead
from kernelproof.rules.protocols.table import is_superseded
from kernelproof.rules.ranking import rank_label, ranks_of
from kernelproof.rules.reruns import bears_out
from kernelproof.rules.result import cautious_share

NO_PEER = "none timed"
CAUTIOUS_NOTE = (
    "* Cautious: less than was measured, as the baseline ran slower here than officially. Reruns compare as measured."
)


def _without_build(name: str) -> str:
    return re.sub(r"(?<=\d)\+\w+$", "", name)


@dataclass(frozen=True)
class Lead:
    """How many times quicker an entry is than somebody else's implementation."""

    ratio: float
    over: str

    def __str__(self) -> str:
        return f"{self.ratio:.2f}x {self.over}"


@dataclass(frozen=True)
class EntryView:
    claim: Claim
    rank: str = ""  # empty for an entry that is alone on its board and track

    @property
    def label(self) -> str:
        return self.claim.label

    @property
    def title(self) -> str:
        return self.claim.evidence.board.title if self.claim.evidence else self.claim.board

    @property
    def is_cautious(self) -> bool:
        """The baseline was slower here than officially, and the figure that leads leaves that gain out."""
        return cautious_share(self.claim.result) < 1

    @property
    def marks(self) -> str:
        """The marks after its figure: a star if that is cautious, and a caret if its protocol has a later version."""
        return "*" * self.is_cautious + "^" * bool(self.claim.run and is_superseded(self.claim.run.protocol))

    @property
    def lead(self) -> Lead:
        """The claim. This figure comes first wherever the entry is shown."""
        baseline = self.claim.run and self.claim.run.baseline
        unnamed = "SGLang" if self.claim.suite == CHALLENGE else "its baseline"
        over = _without_build(f"{baseline.name} {baseline.version}") if baseline else unnamed
        return Lead(cautious_share(self.claim.result) * self.claim.result.speedup, over)

    @property
    def interval(self) -> tuple[float, float]:
        (low, high), share = self.claim.result.speedup_ci95, cautious_share(self.claim.result)
        return share * low, share * high

    @functools.cached_property
    def peer(self) -> Lead | None:
        """In the same run, and over the cases that the peer serves."""
        if not (run := self.claim.run) or not (found := peer_lead(run)):
            return None
        some = f" ({found.cases}/{len(run.benchmarks)} cases)" if found.cases < len(run.benchmarks) else ""
        return Lead(found.ratio, _without_build(found.name) + some)

    @property
    def strongest(self) -> Lead:
        """Of the peer and the baseline, whichever the entry gains less on."""
        return self.peer if self.peer and self.peer.ratio < self.claim.result.speedup else self.lead

    @property
    def rivals(self) -> list[tuple[str, float]]:
        known = [rival for rival in rivals() if self.claim.board in rival.speedups and self.claim.track == H200]
        return [(rival.name, rival.speedups[self.claim.board]) for rival in known]

    @functools.cached_property
    def reproductions(self) -> list[Stored[Run]]:
        e = self.claim.evidence
        return [rerun for rerun in e.reruns if bears_out(e.result, e.run, rerun.record)] if e else []

    @property
    def reruns(self) -> str:
        """Those that reproduced it, where they ran, and who on the reader's list signed them."""
        if not self.reproductions:
            return "none"
        first = self.claim.run and self.claim.run.machine and self.claim.run.machine.gpu_uuid
        gpus = {own.record.machine and own.record.machine.gpu_uuid for own in self.reproductions} - {None}
        signatures = [self.claim.signers.get(own.path, []) for own in self.reproductions]
        signers = sorted({name for of_a_rerun in signatures for names in of_a_rerun for name in names})
        signed = sum(map(any, signatures))
        how_many = "" if signed == len(signatures) else f"{signed} of them "
        where = f", on {counted(len(gpus - {first}), 'other GPU')}" if first and gpus - {first} else ""
        where = ", on the same GPU" if first and gpus == {first} else where
        return f"{len(self.reproductions)}{where}" + (f", {how_many}signed by {', '.join(signers)}" if signers else "")

    @property
    def status(self) -> str:
        return self.claim.standing.status or "none"

    @property
    def rerun_command(self) -> str:
        claim = self.claim
        team = [f"--team={claim.result.team}"] if claim.place else []
        return shlex.join(
            ["kernelproof", "verify", "--rerun", "--board", claim.board, "--track", claim.track.name, *team]
        )


def _terms(claim: Claim) -> str:
    """Scores compare only under the same timed cases and bounds and, where the record has it, the same source."""
    scored = claim.evidence.board.cases_on(claim.track).scored if claim.evidence else []
    origin = claim.evidence.board.origin if claim.evidence else None
    cases = {case.name: [case.case, case.bounds] for case in scored}
    return content_digest({"cases": cases, "source": origin and origin.digest})


def _ranked(claims: Sequence[Claim]) -> list[EntryView]:
    """Of one board on one track, best first. One that is disputed or broken has no rank, and comes last."""
    if len(claims) == 1:
        return [EntryView(claims[0])]
    versions = list(dict.fromkeys(map(_terms, sorted(claims, key=lambda claim: claim.result.finished_at))))
    views = []
    for letter, version in zip(itertools.cycle(string.ascii_uppercase), versions, strict=False):
        alike = sorted((own for own in claims if _terms(own) == version), key=lambda own: -own.result.speedup)
        ranks = ranks_of(
            {i: own.result.speedup_ci95 for i, own in enumerate(alike) if "candidate" in own.standing.earned}
        )
        of_version = f" in version {letter}" if versions[1:] else ""
        views += [EntryView(own, rank_label(ranks.get(i), ranks.values()) + of_version) for i, own in enumerate(alike)]
    return sorted(views, key=lambda view: view.rank.startswith("-"))


def views_of(claims: Sequence[Claim]) -> list[EntryView]:
    """The challenge's boards first, then each other suite, and within a suite each track."""
    groups: dict[tuple[bool, str, bool, str, str], list[Claim]] = {}
    for own in claims:
        key = own.suite != CHALLENGE, own.suite, own.track != H200, own.track.name, own.board
        groups.setdefault(key, []).append(own)
    return [view for key in sorted(groups) for view in _ranked(groups[key])]


def has_teams(views: Sequence[EntryView]) -> bool:
    """Where all entries are one team's, no row needs to name it."""
    return len({view.claim.result.team for view in views}) > 1


def by_suite_and_track(views: Sequence[EntryView]) -> dict[str, list[EntryView]]:
    """Under a heading for each."""
    groups: dict[str, list[EntryView]] = {}
    for view in views:
        suite = {CHALLENGE: "The Open Kernel Challenge", OTHER_SUITE: "Other boards"}.get(view.claim.suite)
        title = suite or view.claim.suite[:1].upper() + view.claim.suite[1:]  # which keeps "GPU MODE" as it is
        groups.setdefault(f"{title}, on {view.claim.track.title}", []).append(view)
    return groups
