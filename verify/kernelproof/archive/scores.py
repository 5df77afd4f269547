"""Reads any run with raw samples, ours or the challenge's, and holds what it claims against them."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kernelproof.errors import InputError
from kernelproof.plugin.registry import shipped_board
from kernelproof.records.files import read_json, validate
from kernelproof.records.timings import Timings
from kernelproof.records.tracks import H200, track_of
from kernelproof.rules.protocols.protocol import Score
from kernelproof.rules.protocols.table import protocol_of

LONGEST_NAME = 1000  # every row of a table is as wide as its widest


@dataclass(frozen=True)
class Rescored:
    problem: str | None
    names: list[str]
    scored: Score
    faults: list[str]
    score_us: float | None  # of a whole run of one of the challenge's boards


def require_short_names(names: Iterable[str], path: Path) -> None:
    if any(len(name) > LONGEST_NAME for name in names):
        raise InputError(f"{path}: a case's name is longer than the limit of {LONGEST_NAME:,} characters")


def _case_names(timings: Timings) -> Iterator[str]:
    """The challenge's cases have none, so they get ours: the load, and the layer if there is one."""
    counts: Counter[str] = Counter()
    for timing in timings.benchmarks:
        name = timing.name or f"{timing.case.load} {getattr(timing.case, 'layer', '')}".strip()
        counts[name] += 1
        yield f"{name} ({counts[name]})" if counts[name] > 1 else name


def _differs(claimed: Any, found: float) -> bool:
    is_number = type(claimed) in (int, float)
    return claimed is not None and not (is_number and math.isclose(claimed, found, rel_tol=1e-6))


def _faults(document: dict[str, Any], names: list[str], scored: Score) -> Iterator[str]:
    summary = document["summary"] if isinstance(document.get("summary"), dict) else document
    if failure := document.get("failure"):
        yield f"the run failed: {failure.get('message') if isinstance(failure, dict) else failure}"
    elif summary.get("passed") is False:
        yield "the run did not pass"
    if _differs(summary.get("speedup"), scored.speedup):
        yield f"it claims a speedup of {summary['speedup']}, but the samples give {scored.speedup}"
    for name, case, found in zip(names, document["benchmarks"], scored.cases, strict=True):
        if _differs(case.get("speedup"), found.speedup):
            yield f'case "{name}" claims a speedup of {case["speedup"]}, but the samples give {found.speedup}'


def _score_us(document: dict[str, Any], scored: Score) -> float | None:
    board, machine = shipped_board(str(document.get("problem"))), document.get("machine")
    if not (board and board.baseline_us and len(scored.cases) == len(board.scored)):
        return None
    is_elsewhere = (
        "format_version" in document and isinstance(machine, dict) and track_of(str(machine.get("gpu"))) != H200
    )
    return (scored.baseline_total_us if is_elsewhere else board.baseline_us) / scored.speedup


def _score(timings: Timings, path: Path) -> Score:
    protocol = protocol_of(timings.protocol, path)
    try:
        with np.errstate(all="raise"):
            scored = protocol.score([timing.samples() for timing in timings.benchmarks], timings.bootstrap_seed)
        if all(math.isfinite(speedup) for speedup in (scored.speedup, *(case.speedup for case in scored.cases))):
            return scored
    except ArithmeticError:
        pass
    raise InputError(f"{path}: a sample or a weight is too close to zero for a score to be computed")


def rescore(path: Path) -> Rescored:
    return rescore_document(read_json(path), path)


def rescore_document(document: dict[str, Any], path: Path) -> Rescored:
    timings = validate(Timings, document, path)
    names, problem = list(_case_names(timings)), document.get("problem")
    require_short_names(names, path)
    scored = _score(timings, path)
    faults = list(_faults(document, names, scored))
    return Rescored(problem if isinstance(problem, str) else None, names, scored, faults, _score_us(document, scored))
