"""A survey's figures as tables."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kernelproof.records.survey import OURS, Mode, Survey, SurveyCase, Untimed
from kernelproof.report.tables import Table, microseconds, percent, times
from kernelproof.rules.survey import ALLOWED_LOSS, speedup


class Group(NamedTuple):
    title: str
    operators: tuple[str, ...]
    least_tokens: int = 1
    most_tokens: float = math.inf
    peer: str | None = None  # that has a row of its own, beside the one for the fastest

    def has(self, case: SurveyCase) -> bool:
        return case.operator in self.operators and self.least_tokens <= case.tokens <= self.most_tokens


GROUPS = (
    Group("Experts, up to 256 tokens", ("Nvfp4Experts",), most_tokens=256, peer="Humming"),
    Group("Experts, above 256 tokens", ("Nvfp4Experts",), least_tokens=257, peer="Humming"),
    Group("INT4 experts, up to 256 tokens", ("Int4Experts",), most_tokens=256),
    Group("INT4 experts, above 256 tokens", ("Int4Experts",), least_tokens=257),
    Group("Attention", ("paged_gqa", "PagedAttention")),
    Group("Linear, up to 32 tokens", ("Linear",), most_tokens=32),
    Group("Linear, above 32 tokens", ("Linear",), least_tokens=33),
)


def _groups(survey: Survey) -> list[Group]:
    """Every other operator is a group by itself."""
    grouped = {operator for group in GROUPS for operator in group.operators}
    return [*GROUPS, *(Group(name, (name,)) for name in sorted({case.operator for case in survey.cases} - grouped))]


def _in_mode(cases: Iterable[SurveyCase], mode: Mode) -> list[SurveyCase]:
    return [case for case in cases if case.mode == mode]


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return statistics.geometric_mean(known) if known else None


def _share_of_floor(case: SurveyCase) -> float | None:
    return case.floor_ns and case.floor_ns / case.median_ns


def _summary_row(title: str, cases: Sequence[SurveyCase], peer: str | None) -> list[str]:
    in_graph, eager = _in_mode(cases, "graph"), _in_mode(cases, "eager")
    speedups = [ratio for case in in_graph if (ratio := speedup(case, peer))]
    fastest = Counter(case.peer.name for case in in_graph if case.peer)
    host = [case.host_ns for case in eager if case.host_ns]
    return [
        title,
        peer or ", ".join(name for name, _ in fastest.most_common()) or "-",
        f"{len(speedups)} of {len(in_graph)}",
        times(_mean(speedups)),
        times(min(speedups, default=None)),
        str(sum(ratio * ALLOWED_LOSS < 1 for ratio in speedups)),
        percent(_mean(map(_share_of_floor, in_graph))),
        times(_mean(speedup(case, peer) for case in eager)),
        microseconds(statistics.median(host) if host else None),
    ]


def summary_table(survey: Survey) -> Table:
    """Geometric means over each case's fastest peer, and the host's median time. Two columns are text."""
    losses = f"Over {ALLOWED_LOSS - 1:.0%} slower"
    header = ["Group", "Peer", "Cases with a peer", "In a graph", "Worst", losses, "Share of the floor"]
    rows = []
    for group in _groups(survey):
        if cases := list(filter(group.has, survey.cases)):
            rows.append(_summary_row(group.title, cases, None))
        if group.peer and {case.peer.name for case in cases if case.peer} - {group.peer}:
            rows.append(_summary_row(f"{group.title}, {group.peer} alone", cases, group.peer))
    return Table([*header, "Eagerly", "Host (us)"], rows)


def worst_first(survey: Survey, mode: Mode = "graph") -> list[SurveyCase]:
    """Those with no peer come last, the furthest from its floor first."""
    return sorted(_in_mode(survey.cases, mode), key=lambda own: (speedup(own) or math.inf, _share_of_floor(own) or 0))


def case_table(survey: Survey, mode: Mode = "graph", most: int | None = None) -> Table:
    """Three columns are text."""
    header = ["Operator", "Case", "Peer", "Time (us)", "Peer (us)", "Speedup", "Floor (us)", "Share of the floor"]
    rows = [
        [
            case.operator,
            case.name,
            case.peer.name if case.peer else "-",
            microseconds(case.median_ns),
            microseconds(case.peer.median_ns if case.peer else None),
            times(speedup(case)),
            microseconds(case.floor_ns),
            percent(_share_of_floor(case)),
        ]
        for case in worst_first(survey, mode)[:most]
    ]
    return Table(header, rows)


def untimed_table(survey: Survey) -> Table:
    """A row for each operator, side and cause, with its first case. Ours come first. All columns are text."""
    alike: dict[tuple[str, str, str], list[Untimed]] = {}
    for own in sorted(survey.untimed, key=lambda own: own.side != OURS):
        alike.setdefault((own.operator, own.side, own.kind), []).append(own)
    rows = [[*key, str(len(found)), f"{found[0].name}: {found[0].message}"] for key, found in alike.items()]
    return Table(["Operator", "Side", "Not timed", "Cases", "The first"], rows)
