"""The figures that a README or a page of the docs can ask for by name, as in `<!-- figure: NAME -->`."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelproof.archive.evidence import Evidence
from kernelproof.archive.surveys import latest_of, read_surveys
from kernelproof.errors import InputError
from kernelproof.records.serving import MUSE_SPARK, Serving
from kernelproof.report.figure_checks import Subject, passage_faults, subjects_in_tables
from kernelproof.report.markdown import FIGURE, FIGURE_BEGIN, FIGURE_END, as_markdown, markdown_table, text_table
from kernelproof.report.readme import challenge_table, other_results
from kernelproof.report.rivals import rivals
from kernelproof.report.serving import answer_table, cost_table, gains_table, latest_servings, shown_servings
from kernelproof.report.survey import summary_table
from kernelproof.report.tables import Table
from kernelproof.report.view import EntryView
from kernelproof.rules.serving import describe_serving

MISSING = "(no record)"


@dataclass(frozen=True)
class Context:
    """What a page's figures are drawn from."""

    path: Path
    evidence: Sequence[Evidence]
    views: Callable[[], list[EntryView]]


def _latest_serving(context: Context, subject: str) -> Serving | None:
    """A version alone is SGLang's, with Muse Spark."""
    latest = latest_servings(context.evidence)
    return latest.get(subject) or latest.get(f"SGLang {subject}")


def _serving_speedup(context: Context, subject: str) -> str:
    if not (record := _latest_serving(context, subject)):
        return MISSING
    return f"**{record.summary.speedup:.2f}x**" + ("" if record.summary.passed else " (in an audit that failed)")


def _serving_passage(records: Iterable[Serving]) -> str:
    parts = []
    for record in records:
        parts += [text_table(cost_table(record)), text_table(answer_table(record))]
        parts.append(f"The audit {as_markdown(describe_serving(record))}.")
    return "\n\n".join(parts)


def _block(passage: str) -> str:
    return f"\n\n{passage or MISSING}\n\n"


def _serving_tables(context: Context, subject: str) -> str:
    records = [_latest_serving(context, subject)] if subject else shown_servings(context.evidence)
    return _block(_serving_passage(filter(None, records)))


def _serving_gains(context: Context, _: str) -> str:
    """Muse Spark on one rank is left out, since its audit has tables of its own."""
    records = [record for record in latest_servings(context.evidence).values() if record.model != MUSE_SPARK]
    return _block(text_table(gains_table(records)) if records else "")


def _survey_tables(context: Context, _: str) -> str:
    parts = []
    for survey in (own.record for own in latest_of(read_surveys(context.evidence[0].entry.root))):
        parts += [f"On {as_markdown(survey.machine.track.title)}, on {survey.finished_at[:10]}:"]
        parts += [text_table(summary_table(survey), text_columns=2)]
    return _block("\n\n".join(parts))


def _loop_table(context: Context, _: str) -> str:
    header = ["Board", "Verdict", "Step (us)", "SGLang's step (us)", "Speedup", "Drift", "SGLang's drift"]
    rows = []
    for e in (e for e in context.evidence if e.board.has_decode_loop and not e.entry.place):
        own = max(e.loops, key=lambda record: record.finished_at).summary if e.loops else None
        cells = ["-"] * 5
        if own and own.speedup and own.step_ns and own.baseline_step_ns:
            cells = [f"{own.step_ns / 1000:.1f}", f"{own.baseline_step_ns / 1000:.1f}", f"{own.speedup:.3f}x"]
            cells += [f"{own.drift or 0:.2%}", f"{own.baseline_drift or 0:.2%}"]
        rows.append([as_markdown(e.entry.board), ("passed" if own.passed else "failed") if own else "not run", *cells])
    return _block(markdown_table(Table(header, rows), text_columns=2))


def _node_cost(context: Context, _: str) -> str:
    costs = ([b.replay_overhead.node_ns for b in e.run.benchmarks] for e in context.evidence if not e.entry.place)
    medians = [statistics.median(known) / 1000 for own in costs if (known := list(filter(None, own)))]
    return f"{min(medians):.1f} to {max(medians):.1f} us" if medians else MISSING


ENTRY_TABLES: dict[str, Callable[[Context, str], str]] = {
    "challenge-table": lambda context, _: _block(challenge_table(context.views(), context.path)),
    "other-results": lambda context, _: _block(other_results(context.views(), context.path)),
}
FIGURES = ENTRY_TABLES | {
    "rivals": lambda _context, _: _block("\n".join(as_markdown(rival.credit) for rival in rivals())),
    "serving-gains": _serving_gains,
    "serving-speedup": _serving_speedup,
    "serving-tables": _serving_tables,
    "survey-tables": _survey_tables,
    "loop-table": _loop_table,
    "node-cost": _node_cost,
}


def _figure(request: str, context: Context) -> str:
    name, _, argument = request.partition(" ")
    if name not in FIGURES:
        raise InputError(f'{context.path}: there is no figure "{name}"; the figures are {", ".join(FIGURES)}')
    return FIGURES[name](context, argument)


def _require_paired_marks(text: str, path: Path) -> None:
    if not text.count(FIGURE_BEGIN) == text.count(FIGURE_END) == len(FIGURE.findall(text)):
        raise InputError(f"{path}: each `{FIGURE_BEGIN}NAME -->` needs one `{FIGURE_END}` after it")


def asks_for_entries(text: str) -> bool:
    return any(request in ENTRY_TABLES for _, request, _, _ in FIGURE.findall(text))


def with_named_figures(text: str, context: Context) -> str:
    _require_paired_marks(text, context.path)
    return FIGURE.sub(lambda found: found[1] + _figure(found[2], context) + found[4], text)


def unanswered_requests(text: str) -> list[str]:
    """Takes a renewed page. Each request either awaits its record or misspells the server that it names."""
    return [request for _, request, passage, _ in FIGURE.findall(text) if passage.strip() == MISSING]


def _faults(request: str, passage: str, context: Context) -> Iterator[str]:
    today = _figure(request, context)

    def subjects_of(line: str) -> list[Subject]:
        if request in ENTRY_TABLES:
            return subjects_in_tables(context.evidence, line)
        # A passage may still have the latest audit of a server for which the published kernels have none.
        servings = latest_servings(context.evidence).values() if request == "serving-tables" else ()
        return [Subject(texts=[today, _serving_passage(servings)])]

    return passage_faults(passage, today, subjects_of)


def named_figure_faults(text: str, context: Context) -> Iterator[str]:
    _require_paired_marks(text, context.path)
    for _, request, passage, _ in FIGURE.findall(text):
        yield from _faults(request, passage, context)
