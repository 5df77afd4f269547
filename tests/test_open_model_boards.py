"""The boards of open models' experts and attention: their floors, baselines, and the mistakes that they must refuse."""

import random
import sys
from pathlib import Path

import pytest
import torch

from kernelproof.judge.guards.memory import cloned
from kernelproof.plugin.board import Case
from kernelproof.plugin.problem import Setting
from kernelproof.plugin.registry import find_board
from kernelproof.shipped.challenge import nvfp4
from kernelproof.shipped.fp4_experts.cases import MODELS
from kernelproof.shipped.fp4_experts.inputs import make_inputs
from kernelproof.shipped.fp4_experts.problem import Fp4Experts
from support.interpreted import run_interpreted, run_on_the_cpu
from support.odd_shapes import assert_holds
from support.solutions import problem_of
from support.suites import OPEN_MODELS

CPU = torch.device("cpu")
# By board and name: a part of the starter, and what a wrong solution has in its place.
TRAPS = {
    "fp4_experts": {
        "no limit": ('limit := config["limit"]', "limit := 0"),
        "no floor under the up projection": ("up.clamp(-limit, limit)", "up.clamp_max(limit)"),
        "plain SiLU": ('config["alpha"] * gate', "gate"),
        "no offset": (' + config["up_offset"]', ""),
        "no first bias": ('state.get(f"{model}.w13_bias", 0)', "0"),
        "no second bias": ('state.get(f"{model}.w2_bias", 0)', "0"),
        "-1 as the last expert": ('data["topk_ids"] ==', 'data["topk_ids"] % len(y) =='),
    },
    "paged_gqa": {
        "no sinks": ('data["sinks"] is not None', "False"),
        "a wide window": ("age >= (window", "age > (window"),
        "a narrow window": ("age >= (window", "age + 1 >= (window"),
        "later drafts seen": ("(age < 0)", "(age < -1)"),
        "no first key": ("is_hidden = ", "is_hidden = (age == positions[:, :, None, None]) & (age > 200) | "),
        "one scale for both": ('data[f"{name}_scale"]', 'data["k_scale"]'),
        "no store": ('cache, scale = data[f"{name}_cache"]', 'cache, scale = data[f"{name}_cache"].clone()'),
    },
}


def checks_of(board, source, cases):
    exec(source, solution := {})
    problem = problem_of(board)
    state = [solution["prepare"](problem.weights)] if "prepare" in solution else []
    for case in cases:
        after = cloned((trial := problem.draw(case, seed=0)).data)
        yield case, trial.check(after, solution["kernel_fn"](after, *state))


@pytest.fixture(autouse=True)
def helper(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvfp4", nvfp4)


@pytest.mark.parametrize("name", OPEN_MODELS)
def test_the_starter_passes_with_the_checks_that_an_audit_expects(name):
    board, draws = find_board(name), random.Random(0)
    hidden = [Case("hidden", board.draw_hidden(draws, True)) for _ in range(20)]
    light = [case for case in board.tests if case.params.get("requests", 0) <= 5]
    for case, checks in checks_of(name, board.starter.read_text(), [*board.small, *light, *hidden]):
        bounds = board.bounds(case.identity)
        assert [own.name for own in checks] == list(bounds), case
        assert all(own.holds and own.bound <= bounds[own.name] for own in checks), case


@pytest.mark.parametrize(("name", "trap"), [(name, trap) for name in TRAPS for trap in TRAPS[name]])
def test_the_small_cases_refuse_each_trap(name, trap):
    starter, (right, wrong) = find_board(name).starter.read_text(), TRAPS[name][trap]
    found = checks_of(name, starter.replace(right, wrong), find_board(name).small)
    assert right in starter and not all(own.holds for _, checks in found for own in checks)


def test_the_scored_cases_work_lies_between_the_boards_bounds():
    experts, attention = map(find_board, OPEN_MODELS)
    works = [(attention, case, problem_of(attention.name).draw(case, 0).work) for case in attention.scored[1::5]]
    for case in experts.scored:
        model = MODELS[case.params["model"]]
        routes = (ids := make_inputs(CPU, model, 0, **case.params)["topk_ids"])[ids >= 0]
        works.append((experts, case, model.work(len(ids), len(routes.unique()), len(routes))))
    for board, case, work in works:
        least, most = board.least_work(case), board.most_work(case)
        assert least.bytes <= work.bytes <= most.bytes and least.flops <= work.flops <= most.flops


def test_the_experts_baseline_launches_what_sglangs_own_function_does():
    if not (sources := Path(sys.prefix, "sglang-0.5.23")).is_dir():
        pytest.skip("needs SGLang 0.5.23; `make test` installs it")
    assert "9 calls agree" in run_on_the_cpu("support.marlin_launches", sglang=(sources,))


def test_the_routes_of_the_experts_peer_are_sorted_into_blocks():
    run_interpreted("support.peer_routes:sorted_into_blocks")


@pytest.mark.gpu
def test_the_peer_of_the_experts_is_right_on_the_gpu():
    pytest.importorskip("humming")
    board = find_board("fp4_experts")
    problem = Fp4Experts(Setting(torch.device("cuda", 0), seed=0))
    peer = problem.peer()
    for case in board.scored[::4]:
        trial = problem.draw(case, seed=1)
        assert_holds(trial.check(trial.data, peer.call(trial.data)))
