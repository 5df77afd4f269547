"""A serving audit's figures as tables."""

from collections.abc import Iterable, Sequence

from kernelproof.archive.evidence import Evidence
from kernelproof.records.serving import Serving
from kernelproof.report.tables import Table
from kernelproof.rules.serving import Pair, distances, memory, prefill_times, step_times


def latest_servings(evidence: Sequence[Evidence], of_published_kernels: bool = False) -> dict[str, Serving]:
    """By the server and the model, with each server's newest version first."""
    records = [
        own.record
        for e in evidence
        for own in e.servings
        if not of_published_kernels or own.record.ast_digest == e.result.ast_digest
    ]
    latest = {record.subject: record for record in sorted(records, key=lambda record: record.finished_at)}
    return dict(sorted(latest.items(), reverse=True))


def shown_servings(evidence: Sequence[Evidence]) -> list[Serving]:
    """Those of the published kernels. While the kernels are ahead of every audit, the latest stand in."""
    return list((latest_servings(evidence, of_published_kernels=True) or latest_servings(evidence)).values())


def gains_table(records: Iterable[Serving]) -> Table:
    """A row for each audit. Its gains are the stock server's times or memory over ours."""

    def span(pairs: list[Pair]) -> str:
        gains = [pair.stock / pair.ours for pair in pairs]
        return f"{min(gains):.2f}x to {max(gains):.2f}x"

    rows = [
        [
            record.subject,
            f"{record.summary.speedup:.2f}x",
            *(span(pairs(record.samples)) for pairs in (step_times, prefill_times, memory)),
            "passed" if record.summary.passed else "failed",
        ]
        for record in records
    ]
    return Table(["Server and model", "Decode step", "By load", "Prefill", "Memory", "Audit"], rows)


def cost_table(record: Serving) -> Table:
    kinds = (
        ("Decode step, {} (ms)", step_times, 1e6),
        ("Prefill, {} (ms)", prefill_times, 1e6),
        ("Memory {} (GB)", memory, 1e9),
    )
    rows = [
        [
            label.format(pair.name),
            f"{pair.stock / unit:.2f}",
            f"{pair.ours / unit:.2f}",
            f"{pair.stock / pair.ours:.2f}x",
        ]
        for label, pairs, unit in kinds
        for pair in pairs(record.samples)
    ]
    return Table([record.subject, "Stock", "With the plug-in", "Gain"], rows)


def answer_table(record: Serving) -> Table:
    header = [f"Distance from stock {record.engine.version}", "Other stock", "Bound", "With the plug-in", "Broken"]
    rows = [
        [own.group.capitalize(), *(f"{value:.4f}" for value in (own.other_stock, own.bound, own.ours, own.broken))]
        for own in distances(record.samples)
    ]
    return Table(header, rows)
