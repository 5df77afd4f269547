"""Turns a board, which is code, into the record of it that runs carry and archives keep."""

import ast
import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from random import Random
from typing import Any

from pydantic import ValidationError

import check_equivalence
from kernelproof.errors import InputError
from kernelproof.plugin.board import Board, Case, unknown_work
from kernelproof.records.base import FORMAT_VERSION
from kernelproof.records.board import BoardRecord, HiddenCases
from kernelproof.records.files import read_bytes

Params = dict[str, Any]
SAMPLED_HIDDEN_CASES = 200


def bounds_of(board: Board, params: Params) -> dict[str, float]:
    return dict(board.bounds(params)) if board.bounds else {}


def _loosest(all_bounds: Iterable[Mapping[str, float]]) -> dict[str, float]:
    loosest: dict[str, float] = {}
    for bounds in all_bounds:
        loosest |= {name: max(bound, loosest.get(name, bound)) for name, bound in bounds.items()}
    return loosest


def _hidden(board: Board, on_cpu: bool, listed: Sequence[Case], samples: int, known: Sequence[Params]) -> HiddenCases:
    """Bounds are a function of a case, so those of all legal cases are estimated from a fixed sample of them."""
    random, draw = Random(0), board.draw_hidden
    drawn = [bounds_of(board, draw(random, on_cpu)) for _ in range(samples)] if draw and listed else []
    for params in known:
        with contextlib.suppress(Exception):  # they come from a record, and need not be the board's parameters
            drawn.append(bounds_of(board, params))
    return HiddenCases(
        bounds=_loosest([*drawn, *(bounds_of(board, case.identity) for case in listed)]),
        checks=[name for name in _loosest(drawn) if all(name in bounds for bounds in drawn)],
    )


def _case_set(board: Board, on_cpu: bool, samples: int, known: Sequence[Params]) -> dict[str, Any]:
    def checked(case: Case) -> dict[str, Any]:
        return {"name": case.name, "case": case.identity, "bounds": bounds_of(board, case.identity)}

    def timed(case: Case) -> dict[str, Any]:
        return checked(case) | {
            "repetitions": case.repetitions,
            "least_work": asdict(board.least_work(case)),
            "most_work": asdict(board.most_work(case)) if board.most_work else None,
        }

    (tests, probes, scored), varied = board.cases(on_cpu), board.varied_cases(on_cpu)
    return {
        "tests": list(map(checked, tests)),
        "probes": list(map(checked, probes)),
        "varied": list(map(checked, varied)),
        "scored": list(map(timed, scored)),
        "hidden": _hidden(board, on_cpu, [*tests, *probes, *varied, *scored], samples, known),
    }


def starter_of(board: Board) -> Path:
    if board.starter is None:
        raise InputError(f"{board.name} has no `starter`")
    return board.starter


def statement_of(board: Board) -> str:
    if not (board.starter and board.starter.is_file()):
        return board.statement
    return ast.get_docstring(check_equivalence.parse(read_bytes(board.starter), str(board.starter))) or ""


def describe(board: Board, samples: int = SAMPLED_HIDDEN_CASES, known: Sequence[Params] = ()) -> BoardRecord:
    """The hidden cases' bounds cover that many draws, and the `known` parameters. The judge adds the `sources`."""
    try:
        record = BoardRecord(
            format_version=FORMAT_VERSION,
            name=board.name,
            title=board.title,
            suite=board.suite,
            statement=statement_of(board),
            protocol=board.protocol,
            baseline_us=board.baseline_us,
            incompressible_share=board.incompressible_share,
            has_decode_loop=bool(board.decode_loop),
            has_bounds=bool(board.bounds),
            has_floors=board.least_work is not unknown_work,
            has_hidden_cases=bool(board.draw_hidden),
            probe_bounds=board.probe_bounds,
            gpu=_case_set(board, False, samples, known),  # type: ignore[arg-type]
            cpu=_case_set(board, True, samples, known),  # type: ignore[arg-type]
            sources={},
            origin=board.origin,
        )
        return BoardRecord.model_validate_json(record.model_dump_json())  # so that a tuple is a list, as in a run
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{board.name}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except Exception as error:
        raise InputError(f"{board.name} cannot describe its cases: {type(error).__name__}: {error}") from None
