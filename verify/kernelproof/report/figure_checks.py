"""Holds the figures in a generated passage to the records, whatever words stand round them.

A passage in today's words must have today's figures, each in its place. In any other words, be they an earlier
release's or an editor's, each figure must be one that the records give for what its line is about.
"""

import html
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote

from kernelproof.archive.evidence import Evidence
from kernelproof.records.run import Benchmark, Run
from kernelproof.report.rivals import rivals
from kernelproof.report.tables import peer_lead, peer_speedup, peer_time_ns
from kernelproof.rules.result import cautious_share

VARIABLE = re.compile(r"\d+(?:\.\d+)?[x%]?|\b(?:passed|failed)\b")
# A number with a decimal point or a unit, and no part of a version or a name.
FIGURE = re.compile(r"(?<![\w.])(\d+\.\d+|\d+(?=[x%]))([x%]?)(?!\w|\.\d)")
LINK_TARGET = re.compile(r"(?<=\])\([^)\s]*\)")
OTHER_TIMES = re.compile(r"(?<=\d) ?(?:\u00d7|times\b)")


def _plain(line: str) -> str:
    return OTHER_TIMES.sub("x", LINK_TARGET.sub("", line)).replace("95% interval", "")


@dataclass
class Subject:
    """An entry or a case, and what may be said of it."""

    ratios: list[float | None] = field(default_factory=list)  # written with an x
    shares: list[float | None] = field(default_factory=list)  # written in per cent
    numbers: list[float | None] = field(default_factory=list)
    texts: list[str | None] = field(default_factory=list)  # from its records, which may have figures of their own

    def has(self, figure: re.Match[str]) -> bool:
        digits, unit = figure.groups()
        decimals = len(digits.partition(".")[2])
        values = {"x": self.ratios if decimals else [], "%": self.shares, "": self.numbers}[unit]
        written = (f"{abs(value) * (100 if unit == '%' else 1):.{decimals}f}" for value in values if value is not None)
        quoted = (found[0] for text in filter(None, self.texts) for found in FIGURE.finditer(_plain(text)))
        return digits in written or figure[0] in quoted


def entry_subject(e: Evidence) -> Subject:
    result, run, kept = e.result, e.run, cautious_share(e.result)
    interval = [share * end for share in (1, kept) for end in result.speedup_ci95]
    search = [result.search.least, result.search.median, result.search.most] if result.search else []
    peers = [benchmark.peer.name for benchmark in run.benchmarks if benchmark.peer]
    lead = peer_lead(run)
    drift = result.measured_baseline_us / result.baseline_us - 1 if result.baseline_us else None
    return Subject(
        ratios=[result.speedup, kept * result.speedup, peer_speedup(run), lead and lead.ratio, *search],
        shares=[result.share_of_floor, run.summary.time_saved, drift],
        numbers=[*interval, result.score_us, result.baseline_us, result.measured_baseline_us],
        texts=[
            e.board.title,
            result.team,
            result.gpu,
            result.baseline_note,
            result.baseline.name,
            result.baseline.version,
            *peers,
        ],
    )


def case_subject(run: Run, case: Benchmark) -> Subject:
    times_ns = case.baseline_ns, case.median_ns, case.speed_of_light_ns, peer_time_ns(run, case)
    peaks_mib = [size and size / 2**20 for size in (case.baseline_peak_bytes, case.peak_bytes)]
    return Subject(
        ratios=[case.speedup],
        shares=[case.speed_of_light_ns and case.speed_of_light_ns / case.median_ns],
        numbers=[case.bytes / case.median_ns / 1000, *(ns and ns / 1000 for ns in times_ns), *peaks_mib],
        texts=[case.name],
    )


def _entries_named_in(evidence: Sequence[Evidence], line: str) -> list[Evidence]:
    """Those whose README it links to, or else those whose board it names."""
    targets = {unquote(target[1:-1]).removeprefix("../") for target in LINK_TARGET.findall(line)}
    linked = [e for e in evidence if e.entry.readme.relative_to(e.entry.root).as_posix() in targets]
    return linked or [e for e in evidence if e.entry.board in re.findall(r"[\w-]+", line)]


def subjects_in_chart(evidence: Sequence[Evidence], line: str) -> list[Subject]:
    return list(map(entry_subject, _entries_named_in(evidence, line)))


def subjects_in_tables(evidence: Sequence[Evidence], line: str) -> list[Subject]:
    """A row may have its board's rivals too. A caption names baselines, whose versions can look like figures."""
    if not (named := _entries_named_in(evidence, line)):
        return [Subject(texts=entry_subject(e).texts) for e in evidence]
    scores = [rival.speedups.get(e.entry.board) for rival in rivals() for e in named]
    return [*map(entry_subject, named), Subject(ratios=scores)]


def subjects_in_entry(e: Evidence, line: str) -> list[Subject]:
    cases = [case for case in e.run.benchmarks if line.lstrip("| ").startswith(f"{case.name} ") and "|" in line]
    return [case_subject(e.run, case) for case in cases] or [entry_subject(e)]


SubjectsOf = Callable[[str], Sequence[Subject]]  # what a line is about; none if it goes on from the line before


def _misplaced(found: str, today: str) -> Iterator[str]:
    for written, due in zip(VARIABLE.findall(found), VARIABLE.findall(today), strict=True):
        if written != due:
            yield f"it shows {written} where the records give {due}"


def unfounded_figures(text: str, subjects_of: SubjectsOf) -> Iterator[str]:
    subjects: Sequence[Subject] = ()
    for line in html.unescape(text).splitlines():
        subjects = subjects_of(line) or subjects
        for figure in FIGURE.finditer(_plain(line)):
            if not any(subject.has(figure) for subject in subjects):
                yield f"it shows {figure[0]}, which the records do not give"


def passage_faults(found: str, today: str, subjects_of: SubjectsOf) -> Iterator[str]:
    """`today` is the passage as it would be written now."""
    if VARIABLE.sub("\0", found).split() == VARIABLE.sub("\0", today).split() and "\0" not in found:
        return _misplaced(found, today)
    return unfounded_figures(found, subjects_of)
