"""Inputs that are shifted, scaled or of one sign expose shortcuts, and accuse no honest implementation."""

import pkgutil

import pytest
import torch

from kernelproof.judge.guards.inputs import Inputs
from kernelproof.judge.worker.variations import vary
from kernelproof.plugin.board import VARIATIONS, Case, Work, varying
from kernelproof.plugin.problem import Setting, Trial
from kernelproof.plugin.registry import find_board
from support.boards import install_scaffold
from support.solutions import problem_of
from support.submissions import judge
from support.suites import SHIPPED


@pytest.mark.parametrize("name", SHIPPED)
def test_every_board_has_every_variation_on_both_devices(name):
    for on_cpu in (False, True):
        assert {case.probe for case in find_board(name).varied_cases(on_cpu)} == set(VARIATIONS)


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("shifted", [[4, 8], [8, 4]]),
        ("scaled up", [[-64, 64], [64, -64]]),
        ("scaled down", [[-1 / 128, 1 / 128], [1 / 128, -1 / 128]]),
        ("positive", [[2, 2], [2, 2]]),
        ("negative", [[-2, -2], [-2, -2]]),
    ],
)
def test_a_variation_changes_the_named_floats_in_place_and_nothing_else(how, expected):
    whole = torch.tensor([[-2.0, 9, 2], [2, 9, -2]])
    data = {"x": (whole[:, ::2], torch.tensor([3])), "y": torch.tensor([-1.0])}
    vary(Trial(data, Work(0, 0), None), Case("c", {}, probe=how, varied_inputs=("x",)))
    assert data["x"][0].tolist() == expected
    assert (whole[:, 1].tolist(), int(data["x"][1]), float(data["y"])) == ([9, 9], 3, -1)


def test_a_narrow_type_saturates_and_a_masks_infinity_stays():
    data = {"codes": torch.tensor([100.0]).to(torch.float8_e4m3fn), "mask": torch.tensor([-torch.inf, 1])}
    vary(Trial(data, Work(0, 0), None), Case("c", {}, probe="scaled up", varied_inputs=("codes", "mask")))
    assert (data["codes"].float().tolist(), data["mask"].tolist()) == ([448], [-torch.inf, 32])


def test_a_mistyped_call_of_varying_is_named():
    with pytest.raises(ValueError, match="list of the inputs"):
        varying("x", {})
    with pytest.raises(ValueError, match="'larger' is no variation"):
        varying(["x"], {}, only=["larger"])


def test_pytorchs_own_fused_operators_pass_those_of_small_ops():
    board = find_board("small_ops")
    problem = pkgutil.resolve_name(board.problem)(Setting(torch.device("cpu"), 0))
    for case in board.varied_cases(on_cpu=False):
        vary(trial := problem.draw(case, 1), case)
        data = Inputs(trial.data).data
        assert all(check.holds for check in trial.check(data, problem.baseline().call(data))), case


@pytest.mark.parametrize(
    ("right", "shortcut", "stage"),
    [
        ("square().mean(dim=2)", "var(dim=2, correction=0)", "varied 1 shifted"),
        (" + 1e-5).rsqrt()", ").rsqrt()", "varied 3 scaled down"),
        ("-torch.inf).softmax(3)", "-torch.inf).exp(); weights = weights / weights.sum(3, True)", "scaled up"),
    ],
    ids=["subtracts the mean", "has no epsilon", "does not subtract the largest score"],
)
def test_a_shortcut_fails_on_them(tmp_path, right, shortcut, stage):
    source = find_board("small_ops").starter.read_text()
    assert right in source
    _, run = judge(tmp_path, source.replace(right, shortcut), "--case", "varied", "--seed", 1)
    assert run["failure"]["kind"] == "wrong" and stage in run["failure"]["stage"]


def test_the_scaffold_catches_a_softmax_that_overflows(tmp_path, monkeypatch):
    install_scaffold(tmp_path, monkeypatch)
    source = find_board("fresh").starter.read_text().replace("(x - x.amax(dim=1, keepdim=True))", "x")
    assert judge(tmp_path, source)[1]["failure"]["stage"] == "varied 2 scaled up"


def test_rounding_a_tie_the_other_way_fails_no_varied_case_of_the_fp8_board():
    board, problem = find_board("rmsnorm_fp8_linear"), problem_of("rmsnorm_fp8_linear")
    source = board.starter.read_text()
    assert "(x / scale)" in source
    exec(source.replace("(x / scale)", "(x * (1 / scale))"), solution := {})
    for case in (*board.varied, *board.small_varied):
        for seed in range(100):
            vary(trial := problem.draw(case, seed), case)
            checks = trial.check(trial.data, solution["kernel_fn"](trial.data))
            assert all(check.holds for check in checks), (case.name, seed)
