"""Each probe finds a fault that it is meant for, and finds none in the starter."""

import runpy
import sys

import pytest
import torch

from kernelproof.judge.guards.inputs import Inputs
from kernelproof.judge.guards.memory import GuardBands, span
from kernelproof.judge.guards.violation import Violation
from kernelproof.judge.plan import Options, plan
from kernelproof.plugin.board import Case
from kernelproof.plugin.checks import compare_several
from kernelproof.plugin.problem import Draws, Setting
from kernelproof.shipped.challenge import nvfp4
from kernelproof.shipped.muse_attention_decode.problem import Attention
from kernelproof.shipped.muse_bf16_proj.problem import Projections
from support.suites import BOARDS

CPU = torch.device("cpu")
SHAPE = {"batch": 2, "ctx": 3000, "heads": "tp8", "layer": "full", "q_len": 8, "dist": "soft"}


@pytest.fixture
def starter(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvfp4", nvfp4)
    return runpy.run_path(str(BOARDS["muse_attention_decode"].starter))["kernel_fn"]


def failures(problem, kernel_fn, params, probe=None):
    def ask(data):
        own = Inputs(data).data
        return own, kernel_fn(own)

    trial = problem.draw(Case("", params), 1)
    checks = problem.probes[probe](trial, Draws(2, CPU), ask) if probe else trial.check(*ask(trial.data))
    return [check.name for check in checks if not check.holds]


def with_visibility(starter, change):
    visible = starter.__globals__["visible_keys"]
    starter.__globals__["visible_keys"] = lambda p, keys, window: change(
        visible(p, keys, window), p[:, :, None], keys[:, None]
    )
    return starter


def tinted(starter, by):
    """Right to within the tolerance, but not the same when `by(data)` changes."""

    def kernel_fn(data):
        tint = by(data).float().reshape(len(data["qkv"]), -1, 1)
        return (starter(data) * (1 + 0.03 * (1e4 * tint).sin())).bfloat16()

    return kernel_fn


FAULTS = {
    "needles": lambda s: with_visibility(s, lambda seen, _, keys: seen & (keys != 2999)),
    "later drafts": lambda s: tinted(s, lambda data: data["qkv"][:, -1, 0]),
    "page order": lambda s: tinted(s, lambda data: data["page_table"][:, 0]),
    "stale rows": lambda s: tinted(s, lambda data: (data["v_cache"].float().max() > 100).expand(2) * 1.5e-4),
}


@pytest.mark.parametrize("probe", FAULTS)
def test_a_probe_finds_what_the_tolerance_lets_through(starter, probe):
    problem = Attention(Setting(CPU, 0))
    assert not failures(problem, starter, SHAPE, probe)
    faulty = FAULTS[probe](starter)
    assert not failures(problem, faulty, SHAPE) and failures(problem, faulty, SHAPE, probe)


def test_a_needle_just_outside_the_window_must_not_count(starter):
    problem, shape = Attention(Setting(CPU, 0)), SHAPE | {"layer": "sliding", "q_len": 1}
    assert not failures(problem, starter, shape, "needles")
    faulty = lambda data: starter(data | {"config": data["config"] | {"window": 2049}})  # noqa: E731
    assert not failures(problem, faulty, shape) and failures(problem, faulty, shape, "needles")


def test_an_answer_that_depends_on_the_order_of_the_rows_is_found(starter):
    sign = torch.tensor([1.0, -1.0])
    attention = lambda data: (starter(data) * (1 + 0.06 * sign[:, None, None])).bfloat16()  # noqa: E731
    assert failures(Attention(Setting(CPU, 0)), attention, SHAPE, "request order") == [
        "change when the requests are reordered"
    ]
    problem = Projections(Setting(CPU, 0))
    product = lambda data: (data["x"].float() @ problem.weights["o"].float().T * (1 + 0.008 * sign[:, None])).bfloat16()  # noqa: E731
    assert failures(problem, product, {"m": 2, "layer": "o"}, "row order") == ["change when the rows are reordered"]


@pytest.mark.parametrize("board", BOARDS.values(), ids=BOARDS)
def test_hidden_cases_are_unlisted_and_follow_from_the_seed(board):
    first, again, other = (plan(board, Options(), seed).hidden for seed in (1, 1, 2))
    assert first == again != other and len(first) == 6
    listed = [case.params for case in board.tests + board.scored]
    assert not any(case.params in listed for seed in range(50) for case in plan(board, Options(), seed).hidden)


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[0].expand(3, -1), lambda x: x[0, 0], lambda x: x[:0]]
)
def test_a_guarded_copy_keeps_the_strides_and_the_values(view):
    tensor = view(torch.arange(24).view(4, 6))
    copy = GuardBands().copy(tensor, "it")
    assert copy.stride() == tensor.stride() and torch.equal(copy, tensor)


def test_a_write_into_the_gaps_of_a_strided_input_is_found():
    data = {"x": torch.ones(4, 6)[:, :3]}
    inputs = Inputs(data)
    inputs.require_unchanged(data, {})
    span(inputs.data["x"])[4 * 3 + 3] = 0
    with pytest.raises(Violation, match="changed its input `x`"):
        inputs.require_unchanged(data, {})


def test_integers_are_compared_exactly_beyond_the_reach_of_floats():
    expected = {"values": torch.ones(2), "counts": torch.tensor([2**53, 1])}
    checks = compare_several((torch.ones(2), torch.tensor([2**53 + 1, 1])), expected, 0.1)
    assert [check.name for check in checks if not check.holds] == ["counts wrong elements"]
    assert not compare_several(torch.ones(2), expected, 0.1)[0].holds
