"""An archive as one self-contained page: an overview, in which each entry opens to all that is known of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from markdown_it import MarkdownIt

from kernelproof.archive.audit import Audit
from kernelproof.archive.disputes import disputes_of
from kernelproof.archive.evidence import Evidence
from kernelproof.records.run import Benchmark, Run
from kernelproof.report.chart import chart
from kernelproof.report.claims import claims_table
from kernelproof.report.findings import findings_of, verdict_of
from kernelproof.report.problem_notes import problem_notes
from kernelproof.report.render import render
from kernelproof.report.rivals import rivals
from kernelproof.report.serving import answer_table, cost_table, shown_servings
from kernelproof.report.survey import case_table, summary_table
from kernelproof.report.tables import Table, peer_time_ns
from kernelproof.report.view import CAUTIOUS_NOTE, NO_PEER, by_suite_and_track, has_teams, views_of
from kernelproof.rules.protocols.table import protocol_of
from kernelproof.rules.serving import describe_serving


class Spread(NamedTuple):
    """Of one side's samples, in microseconds and less the replay's fixed cost."""

    least: float
    lower_quartile: float
    upper_quartile: float
    most: float


def _spread(samples: Sequence[float], benchmark: Benchmark) -> Spread | None:
    if not samples:
        return None
    microseconds = (np.array(samples, dtype=float) - benchmark.replay_overhead.overhead_ns) / 1000
    return Spread(*np.percentile(microseconds, [0, 25, 75, 100]).tolist())


@dataclass(frozen=True)
class CaseView:
    name: str
    speedup: float | None
    bars: list[tuple[str, float, Spread | None]]  # whose time, how many microseconds, and its samples

    @classmethod
    def of(cls, run: Run, b: Benchmark) -> "CaseView":
        bars = [
            ("baseline", b.baseline_ns, _spread(b.baseline_runs_ns, b)),
            ("peer", peer_time_ns(run, b), None),
            ("kernel", b.median_ns, _spread(b.runs_ns, b)),
            ("floor", b.speed_of_light_ns, None),
        ]
        return cls(b.name, b.speedup, [(side, ns / 1000, spread) for side, ns, spread in bars if ns])

    @property
    def longest(self) -> float:
        """The end of the scale, which one slow sample must not stretch."""
        return 1.2 * max(max(time, spread.upper_quartile if spread else 0) for _, time, spread in self.bars)


def tolerance_table(e: Evidence) -> Table:
    """For each check, the bounds that the run's cases had, and the error that came closest to its own."""
    checks = [check for case in e.run.checked for check in case.checks]
    rows = []
    for name in dict.fromkeys(check.name for check in checks):
        named = [check for check in checks if check.name == name]
        bounds = dict.fromkeys(f"{pick(check.bound for check in named):.3g}" for pick in (min, max))
        closest = max(named, key=lambda check: (check.error or 0) / (check.bound or 1))
        rows.append([name, " to ".join(bounds), "-" if closest.error is None else f"{closest.error:.3g}"])
    return Table(["Check", "Bound", "Worst error"], rows)


def statement_html(statement: str) -> str:
    """Paragraphs, lists and code. Any other markup stays text, since a board may be a stranger's."""
    return MarkdownIt("zero").enable(["backticks", "code", "fence", "list"]).render(statement)


def machine_facts(run: Run) -> Iterator[tuple[str, object]]:
    for name, value in run.machine or ():
        if value:
            yield name, " ".join([value.model, *value.instructions]) if name == "processor" else value
    yield "protocol", f"{protocol_of(run.protocol).title}, version {run.protocol.version}"
    yield "finished", run.finished_at
    if run.baseline_modules_used:
        yield "the solution uses", ", ".join(run.baseline_modules_used)


def web_page(found: Audit) -> bytes:
    views = views_of(found.claims)
    return render(
        "page.html",
        audit=found,
        problem_notes=problem_notes,
        verdict=verdict_of(found),
        findings=findings_of(found),
        claims=claims_table(views),
        groups=by_suite_and_track(views),
        with_teams=has_teams(views),
        is_cautious=any(view.is_cautious for view in views),
        chart=chart(views).decode(),
        rivals=rivals() if any(view.rivals for view in views) else [],
        servers=[
            (describe_serving(own) + e.serving_note(own), cost_table(own), answer_table(own))
            for e in found.evidence
            for own in shown_servings([e])
        ],
        surveys=[(own.record, summary_table(own.record), case_table(own.record)) for own in found.surveys],
        cautious_note=CAUTIOUS_NOTE,
        no_peer=NO_PEER,
        case_view=CaseView.of,
        disputes_of=disputes_of,
        statement_html=statement_html,
        machine_facts=machine_facts,
        tolerance_table=tolerance_table,
    )
