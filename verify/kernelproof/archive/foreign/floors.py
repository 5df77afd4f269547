"""What the hardware allows on a board, for results that do not say how much work their cases had."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence

from kernelproof.plugin.board import Board, Case
from kernelproof.plugin.registry import shipped_board
from kernelproof.records.timings import CaseId, Samples
from kernelproof.records.tracks import H200
from kernelproof.rules.protocols.table import present_protocol


def _floor_ns(board: Board, case: Case) -> float:
    """Whatever inputs are drawn, and however well they are compressed."""
    work = board.least_work(case)
    return H200.floor_ns(work.bytes * board.incompressible_share, work.flops) or 0


@functools.cache
def least_score_us(name: str) -> float | None:
    """The score of a kernel that ran every case at its floor."""
    if not (board := shipped_board(name)) or not board.scored:
        return None
    floors = [(case, [_floor_ns(board, case)] * 2) for case in board.scored]
    samples = [Samples(case.load or case.name, case.weight, times, times, 0) for case, times in floors]
    return present_protocol(board).score(samples, 0).baseline_total_us


def _alike(board: Board, case: CaseId) -> list[Case]:
    """The challenge's records add a seed, and leave out the parameters that have their default."""
    given = case.model_dump()
    return [known for known in board.scored if all(given.get(key, to) == to for key, to in known.identity.items())]


def case_faults(board: Board, cases: Sequence[CaseId], times_ns: Sequence[float]) -> Iterator[str]:
    """A run must have the board's scored cases, each once, and none of them below its floor."""
    if Counter((case.load, case.weight) for case in cases) != Counter((c.load, c.weight) for c in board.scored):
        yield f"its {len(cases)} cases are not the board's {len(board.scored)} scored ones, with their weights"
        return
    matches = [_alike(board, case) for case in cases]
    for missing in (known for known in board.scored if not any(known in alike for alike in matches)):
        yield f'it lacks the case "{missing.name}"'
    for alike, time_ns in zip(matches, times_ns, strict=True):
        if alike and time_ns < (least_ns := min(_floor_ns(board, known) for known in alike)):
            times = f"{time_ns / 1000:.2f} us is faster than the hardware allows ({least_ns / 1000:.2f} us)"
            yield f'case "{alike[0].name}": {times}'
