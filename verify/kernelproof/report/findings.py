"""What a reader must not miss in an audit, and its verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernelproof.archive.audit import Audit
from kernelproof.archive.disputes import disputes_of
from kernelproof.archive.evidence import Evidence
from kernelproof.archive.links import Link
from kernelproof.report.tables import counted
from kernelproof.rules.integration import describe_loop
from kernelproof.rules.protocols.table import is_superseded
from kernelproof.rules.reruns import compare_with_record
from kernelproof.rules.serving import describe_serving

FATAL = ("BROKEN", "DISPUTED")  # these decide the verdict


@dataclass(frozen=True)
class Finding:
    kind: str
    labels: tuple[str, ...]  # of the entries that it is about
    text: str

    def __str__(self) -> str:
        is_named = len(self.labels) == 1 or self.kind in FATAL
        about = ", ".join(self.labels) if is_named else counted(len(self.labels), "entry", "entries")
        return f"{self.kind}: {about}: {self.text}"


def _of_links(links: Sequence[Link]) -> Iterator[tuple[str, str, str]]:
    kinds = {"broken": "BROKEN", "no evidence": "No evidence"}
    return ((kinds[link.status], f"{link.link}: {link.detail}", link.label) for link in links if link.status in kinds)


def _of_entry(e: Evidence) -> Iterator[tuple[str, str]]:
    for dispute in (disputes := disputes_of(e)):
        if dispute.is_open:
            yield "DISPUTED", f"{dispute.rerun.path}: {dispute.detail}"
        else:
            yield "Answered", f"{dispute.detail}: {dispute.answer}"
    for rerun in (own for own in e.reruns if all(own.digest != dispute.rerun.digest for dispute in disputes)):
        if (found := compare_with_record(e.result, e.run, rerun.record)).outcome == "not reproduced":
            yield "Not reproduced", f"a rerun on {rerun.record.finished_at[:10]} gave {found.detail}"
    yield from (("Failed audit", f"its decode loop {describe_loop(own)}") for own in e.loops if not own.summary.passed)
    for serving in (own.record for own in e.servings):
        if serving.ast_digest == e.result.ast_digest and not serving.summary.passed:
            yield "Failed audit", f"its server {describe_serving(serving)}"
    if is_superseded(e.run.protocol):
        yield "Old protocol (^)", "a new rerun checks the outputs, but its time is not comparable"
    yield from (("Weak problem", doubt) for doubt in e.run.doubts)
    if not e.board.has_hidden_cases:
        yield "No hidden shapes", "a kernel that is right only at the listed shapes passes"
    if e.other_board:
        yield "Other board", f"its board {e.other_board}"


def findings_of(found: Audit) -> list[Finding]:
    """The worst first. Records are interpreted only where no link is broken, since they may be made up."""
    broken = {link.label for link in found.links if link.status == "broken"}
    sound = [e for e in found.evidence if e.label not in broken]
    of_entries = ((kind, text, e.label) for e in sound for kind, text in _of_entry(e))
    labels: dict[tuple[str, str], list[str]] = {}  # what is said alike of several entries is one finding
    for kind, text, label in (*_of_links(found.links), *of_entries):
        labels.setdefault((kind, text), []).append(label)
    findings = (Finding(kind, tuple(dict.fromkeys(about)), text) for (kind, text), about in labels.items())
    return sorted(findings, key=lambda finding: finding.kind not in FATAL)


def _signatures(found: Audit) -> str:
    if not found.evidence:
        return "Nothing shows that its records came from the challenge's judge."
    signers = {name for claim in found.claims for keys in claim.signers.values() for names in keys for name in names}
    if signers:
        return f"Self-judged, with runs signed by {', '.join(sorted(signers))}."
    if any(e.entry.records("attestations") for e in found.evidence):
        return "Self-judged; --signers checks its signatures."
    return "Self-judged, and signed by nobody."


def verdict_of(found: Audit) -> tuple[str, str]:
    """A word and a sentence. An audit can know that an archive agrees with itself, and not that it is true."""
    if not found.holds:
        return "BROKEN", "the evidence does not support these figures."
    if found.is_empty:
        return "EMPTY", "nothing is published here yet. `kernelproof publish RUN.json` adds the first entry."
    if found.disputes:
        return "CONTRADICTED", "nothing is broken, but a stored rerun disputes a result."
    if lacking := sum(link.status == "no evidence" for link in found.links):
        return "INCOMPLETE", f"nothing is broken, but {lacking} of {len(found.links)} links have no evidence."
    return "CONSISTENT", f"every figure follows from its samples. {_signatures(found)}"
