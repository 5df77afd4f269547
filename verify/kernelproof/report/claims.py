"""Another team's claims, each beside what its samples give and what the board's floor allows."""

from collections.abc import Sequence

from kernelproof.archive.foreign.chain import Basis
from kernelproof.report.tables import Table
from kernelproof.report.view import EntryView


def _floor(basis: Basis) -> str:
    if not basis.is_board_known:
        return "unknown board"
    return f"{basis.most_speedup:.2f}x" if basis.most_speedup else "no floor"


def _jobs(speedups: Sequence[float]) -> str:
    return f"{len(speedups)}, from {speedups[0]:.2f}x to {speedups[-1]:.2f}x" if speedups[1:] else "1"


def claims_table(views: Sequence[EntryView]) -> Table | None:
    """None for an archive in our own layout."""
    rows = [
        [
            view.label,
            f"{view.lead.ratio:5.2f}x",
            view.lead.over,
            "no samples" if basis.rescored is None else f"{basis.rescored:.2f}x",
            _floor(basis),
            _jobs(basis.speedups),
        ]
        for view in views
        if (basis := view.claim.basis)
    ]
    return Table(["Entry", "Claimed", "Over", "Samples give", "Floor allows", "Official jobs"], rows) if rows else None
