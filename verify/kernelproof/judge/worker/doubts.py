"""Wrong answers that a problem's own check would pass. Its author may not know, and a reader must."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kernelproof.errors import InputError
from kernelproof.judge.guards.inputs import Inputs
from kernelproof.judge.guards.memory import span, tensors_in
from kernelproof.judge.messages import derive_seed
from kernelproof.judge.protocols.timer import Call
from kernelproof.plugin.board import Case
from kernelproof.plugin.problem import Problem, Trial

MOST_NAMED_CASES = 3
EMPTY = "its output is empty"


def _passes(trial: Trial, output: Any) -> bool:
    """With the inputs as they were drawn, so an answer that is to be written in place is missing."""
    try:
        return all(check.holds for check in trial.check(Inputs(trial.data).data, output))
    except Exception:  # a check need not expect such an answer, and any other fault of its own will come again
        return False


def _are_the_same(data: Any, other: Any) -> bool:
    pairs = list(zip(tensors_in(data), tensors_in(other), strict=True))
    return bool(pairs) and all(torch.equal(span(first), span(second)) for first, second in pairs)


def _doubts_about(problem: Problem, case: Case, seed: int, baseline: Call) -> Iterator[str]:
    trial, other = (problem.draw(case, derive_seed(seed, label)) for label in ("doubted", "other"))
    other_answer = baseline(Inputs(other.data).data)
    if _passes(trial, tree_map_only(torch.Tensor, torch.zeros_like, other_answer)):
        outputs = tensors_in(other_answer)
        yield EMPTY if outputs and not any(output.numel() for output in outputs) else "an output of zeros passes"
    elif _are_the_same(trial.data, other.data):
        yield "every draw has the same inputs, so a remembered answer passes"
    elif _passes(trial, other_answer):
        yield "the answer to other inputs passes"


def doubts(problem: Problem, cases: list[Case], seed: int, baseline: Call) -> list[str]:
    found: dict[str, list[str]] = {}
    for case in cases:
        for doubt in _doubts_about(problem, case, derive_seed(seed, case.name), baseline):
            found.setdefault(doubt, []).append(f'"{case.name}"')
    if cases and len(found.get(EMPTY, ())) == len(cases):
        raise InputError("the reference's output is empty, so there is nothing to check; is one of its sizes 0?")
    sentences = []
    for doubt, names in found.items():
        more = f" and {len(names) - MOST_NAMED_CASES} more" if names[MOST_NAMED_CASES:] else ""
        sentences.append(
            f"the problem cannot tell right from wrong in {', '.join(names[:MOST_NAMED_CASES])}{more}: {doubt}"
        )
    return sentences
