"""The board of a problem that is little more than a reference and a way to draw its inputs."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from kernelproof.formats.loaders.tolerance import NOT_VARIED, SENSITIVITY
from kernelproof.plugin.board import VARIATIONS, Board, Calling, Case, Variation, numbered
from kernelproof.records.origin import Origin

PROBLEMS = "kernelproof.formats.problems"
LONGEST_STEM = 60
Params = dict[str, Any]


def board_name(origin: Origin) -> str:
    """Other source or other sizes are another problem, so they give another name."""
    stem = "_".join(re.findall("[A-Za-z0-9]+", origin.label))[:LONGEST_STEM] or "problem"
    return f"{stem}-{origin.digest[:8]}"


def distinct(cases: Sequence[Params]) -> list[Params]:
    return [params for place, params in enumerate(cases) if params not in cases[:place]]


def reference_board(
    origin: Origin,
    *,
    problem: str,
    adapter: str,
    defines: str,
    statement: str,
    tests: Sequence[Params],
    timed: Sequence[Params],
    bounds: Callable[[Params], dict[str, float]],
    has_weights: bool = False,
    variations: Sequence[Variation] = VARIATIONS,
    private_modules: tuple[str, ...] = (),
) -> Board:
    """It has the same cases on a GPU and on a CPU, no floors and no hidden cases. Its first test is varied."""
    checked, scored = numbered("test", *tests), numbered("timed", *timed)
    varied = tuple(Case("", tests[0], probe=how) for how in variations)
    return Board(
        name=board_name(origin),
        title=origin.label,
        suite=origin.format,
        statement=statement,
        problem=f"{PROBLEMS}.{problem}",
        entry_points=("prepare", "kernel_fn") if has_weights else ("kernel_fn",),
        calling=Calling(f"{PROBLEMS}.adapters:{adapter}", (defines,)),
        protocol="eager",
        tests=checked,
        small=checked,
        scored=scored,
        small_scored=scored,
        varied=varied,
        small_varied=varied,
        bounds=bounds,
        probe_bounds={SENSITIVITY: 1, NOT_VARIED: 0},
        origin=origin,
        private_modules=private_modules,
        times_its_peer=True,
    )
