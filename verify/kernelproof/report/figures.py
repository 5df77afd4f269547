"""The figures that a README or a page of the docs can ask for by name, as in `<!-- figure: NAME -->`."""

import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelproof.archive.evidence import Evidence
from kernelproof.errors import InputError
from kernelproof.records.serving import Serving
from kernelproof.report.figure_checks import Subject, passage_faults
from kernelproof.report.markdown import FIGURE, FIGURE_BEGIN, FIGURE_END, as_markdown, markdown_table, text_table
from kernelproof.report.serving import answer_table, cost_table
from kernelproof.report.tables import Table
from kernelproof.rules.serving import describe_serving

MISSING = "(no record)"


def _latest_servings(evidence: Sequence[Evidence]) -> dict[str, Serving]:
    """By the server's version, the newest first."""
    records = sorted((own.record for e in evidence for own in e.servings), key=lambda record: record.finished_at)
    return dict(sorted({record.engine.version: record for record in records}.items(), reverse=True))


def _serving_speedup(evidence: Sequence[Evidence], version: str) -> str:
    if not (record := _latest_servings(evidence).get(version)):
        return MISSING
    return f"**{record.summary.speedup:.2f}x**" + ("" if record.summary.passed else " (in an audit that failed)")


def _serving_tables(evidence: Sequence[Evidence], _: str) -> str:
    parts = []
    for record in _latest_servings(evidence).values():
        parts += [
            text_table(cost_table(record)),
            text_table(answer_table(record)),
            f"The audit {as_markdown(describe_serving(record))}.",
        ]
    return "\n\n{}\n\n".format("\n\n".join(parts) or MISSING)


def _loop_table(evidence: Sequence[Evidence], _: str) -> str:
    header = ["Board", "Verdict", "Step (us)", "SGLang's step (us)", "Speedup", "Drift", "SGLang's drift"]
    rows = []
    for e in (e for e in evidence if e.board.has_decode_loop and not e.entry.place):
        own = max(e.loops, key=lambda record: record.finished_at).summary if e.loops else None
        cells = ["-"] * 5
        if own and own.speedup and own.step_ns and own.baseline_step_ns:
            cells = [f"{own.step_ns / 1000:.1f}", f"{own.baseline_step_ns / 1000:.1f}", f"{own.speedup:.3f}x"]
            cells += [f"{own.drift or 0:.2%}", f"{own.baseline_drift or 0:.2%}"]
        rows.append([as_markdown(e.entry.board), ("passed" if own.passed else "failed") if own else "not run", *cells])
    return f"\n\n{markdown_table(Table(header, rows), text_columns=2)}\n\n"


def _node_cost(evidence: Sequence[Evidence], _: str) -> str:
    costs = ([b.replay_overhead.node_ns for b in e.run.benchmarks] for e in evidence if not e.entry.place)
    medians = [statistics.median(known) / 1000 for own in costs if (known := list(filter(None, own)))]
    return f"{min(medians):.1f} to {max(medians):.1f} us" if medians else MISSING


FIGURES = {
    "serving-speedup": _serving_speedup,
    "serving-tables": _serving_tables,
    "loop-table": _loop_table,
    "node-cost": _node_cost,
}


def _figure(request: str, path: Path, evidence: Sequence[Evidence]) -> str:
    name, _, argument = request.partition(" ")
    if name not in FIGURES:
        raise InputError(f'{path}: there is no figure "{name}"; the figures are {", ".join(FIGURES)}')
    return FIGURES[name](evidence, argument)


def _require_paired_marks(text: str, path: Path) -> None:
    if not text.count(FIGURE_BEGIN) == text.count(FIGURE_END) == len(FIGURE.findall(text)):
        raise InputError(f"{path}: each `{FIGURE_BEGIN}NAME -->` needs one `{FIGURE_END}` after it")


def with_named_figures(text: str, path: Path, evidence: Sequence[Evidence]) -> str:
    _require_paired_marks(text, path)
    return FIGURE.sub(lambda found: found[1] + _figure(found[2], path, evidence) + found[4], text)


def _faults(passage: str, today: str) -> Iterator[str]:
    return passage_faults(passage, today, lambda _: [Subject(texts=[today])])


def named_figure_faults(text: str, path: Path, evidence: Sequence[Evidence]) -> Iterator[str]:
    _require_paired_marks(text, path)
    for _, request, passage, _ in FIGURE.findall(text):
        yield from _faults(passage, _figure(request, path, evidence))
