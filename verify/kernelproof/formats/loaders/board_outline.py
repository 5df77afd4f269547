"""A board as literals: `python -m kernelproof.formats.loaders.board_outline FOLDER ENTRY_POINT MEMORY_BYTES`.

A board's folder is a stranger's code, so this process imports it, in the sandbox unless MEMORY_BYTES is 0. It tabulates
the board's functions and prints the outline, from which the judge makes a board that runs none of that code.
"""

import json
import os
import pkgutil
import sys
from pathlib import Path
from random import Random
from typing import Annotated, Any

from pydantic import BaseModel, Field

from kernelproof.plugin.board import Board, Case, Work, unknown_work
from kernelproof.plugin.description import Params, statement_of

HIDDEN_DRAWS = 1000  # for each kind of track; a run chooses its hidden cases among them
GROUPS = ("tests", "scored", "small", "small_scored", "probes", "small_probes", "varied", "small_varied")


class Settings(BaseModel):
    """The fields of a `Board` that are plain values."""

    name: Annotated[str, Field(pattern=r"^\w[\w-]{0,100}$")]
    title: str
    suite: str
    problem: str
    entry_points: tuple[str, ...]
    probe_bounds: dict[str, float]
    protocol: str
    baseline_us: float | None
    shared_modules: tuple[str, ...]
    compute_capability: tuple[int, int] | None
    time_limit_s: int
    incompressible_share: float


class Outline(BaseModel):
    settings: Settings
    statement: str
    cases: dict[str, tuple[Case, ...]]  # by their group
    hidden: dict[bool, list[Params]] | None  # by whether they are small
    # The rest are by the `key_of` a case's identity or parameters.
    bounds: dict[str, dict[str, float]] | None
    least_work: dict[str, Work] | None
    most_work: dict[str, Work] | None


def key_of(params: Params) -> str:
    return json.dumps(params, sort_keys=True)


def outline_of(board: Board) -> Outline:
    cases = {group: getattr(board, group) for group in GROUPS}
    scored, hidden, random = (*board.scored, *board.small_scored), None, Random(0)
    if draw := board.draw_hidden:
        tracks = [is_small for is_small in (False, True) if board.cases(is_small).tests]
        hidden = {is_small: [draw(random, is_small) for _ in range(HIDDEN_DRAWS)] for is_small in tracks}
    every = [case.identity for group in cases.values() for case in group]
    every += [params for drawn in (hidden or {}).values() for params in drawn]
    least_work = {key_of(case.identity): board.least_work(case) for case in scored}
    return Outline(
        settings=Settings.model_validate(board, from_attributes=True),
        statement=statement_of(board),
        cases=cases,
        hidden=hidden,
        bounds={key_of(params): board.bounds(params) for params in every} if board.bounds else None,
        least_work=None if board.least_work is unknown_work else least_work,
        most_work={key_of(case.identity): board.most_work(case) for case in scored} if board.most_work else None,
    )


def _answer(entry_point: str) -> dict[str, Any]:
    try:
        if not isinstance(board := pkgutil.resolve_name(entry_point), Board):
            return {"error": f"{entry_point} is not a Board"}
        return outline_of(board).model_dump()
    except (Exception, SystemExit) as error:
        return {"error": f"{type(error).__name__}: {' '.join(str(error).split())}"}


def main(folder: str, entry_point: str, memory_bytes: str) -> None:
    with os.fdopen(os.dup(1), "w", encoding="utf-8") as answers:
        os.dup2(2, 1)  # what the board prints is no part of the answer
        if limit := int(memory_bytes):
            from kernelproof.judge.sandbox.confinement import confine

            confine(writable=[], readable=[Path(folder)], imported_packages=[], uses_gpu=False, memory_bytes=limit)
        sys.path.insert(0, folder)
        answers.write(repr(_answer(entry_point)))  # not JSON, which would turn a parameter's tuples into lists


if __name__ == "__main__":
    main(*sys.argv[1:])
