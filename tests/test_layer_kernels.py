"""The whole layer on a GPU, where the board's own cases do not reach."""

import pytest
import torch

from kernelproof.judge.contestant import cloned
from kernelproof.judge.timing import Captured
from kernelproof.problems.board import Case
from kernelproof.problems.muse_decode_layer.problem import DecoderLayer
from kernelproof.problems.problem import Setting
from muse_kernels.boards.muse_decode_layer import kernel_fn, prepare
from muse_kernels.layer.routing import Routing
from muse_kernels.projections.linear import prepare_linear
from support.odd_shapes import assert_holds

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


@pytest.fixture(scope="module")
def layer():
    problem = DecoderLayer(Setting(GPU, seed=1, rehearsal=True))
    return problem, prepare(problem.weights)


def short_case(batch, q_len, kind):
    return Case("short", {"batch": batch, "q_len": q_len, "ctx": 1500, "layer": kind, "spread": "mixed", "page": 1})


@pytest.mark.parametrize(
    ("batch", "q_len", "kind"),
    [(1, 1, "sliding"), (1, 8, "full"), (16, 1, "sliding"), (13, 8, "full"), (19, 8, "sliding")],
)
def test_a_thousand_replays_with_changing_inputs_pass_the_boards_checks(layer, batch, q_len, kind):
    """Two hundred replays of each of five graphs."""
    (problem, state), case = layer, short_case(batch, q_len, kind)
    buffers = cloned(problem.draw(case, 0).data)
    captured = Captured(lambda: kernel_fn(buffers, state))
    for seed in range(1, 201):
        trial = problem.draw(case, seed)
        for name, value in trial.data.items():
            if isinstance(value, torch.Tensor):
                buffers[name].copy_(value)
        captured.graph.replay()
        assert_holds(trial.check(buffers, captured.output))


@pytest.mark.parametrize(("batch", "q_len"), [(3, 1), (5, 8), (19, 8)])
def test_small_layers_give_the_same_bits_on_every_replay(layer, batch, q_len):
    problem, state = layer
    trial = problem.draw(short_case(batch, q_len, "sliding"), 0)
    data = cloned(trial.data)
    first = kernel_fn(data, state)
    assert_holds(trial.check(data, first))
    assert all(all(map(torch.equal, kernel_fn(data, state), first)) for _ in range(2))


@pytest.mark.parametrize(("batch", "q_len"), [(3, 1), (33, 8)], ids=["in the epilogue", "in a launch of its own"])
def test_tied_experts_are_chosen_from_the_lowest_and_the_nearest_lead_wins(layer, batch, q_len):
    problem, state = layer
    bias = torch.zeros(256, device=GPU)
    bias[[200, 9, 8, 77]], bias[255] = 0.25, 2**-24  # a score of one half keeps that last bit
    state = state._replace(
        router=prepare_linear(torch.zeros(256, 8192, device=GPU)), routing=Routing(bias, state.routing.input_gain)
    )
    _, _, ids = kernel_fn(cloned(problem.draw(short_case(batch, q_len, "sliding"), 0).data), state)
    assert ids.tolist() == [[8, 9, 77, 200, 255, 0, 1, 2]] * (batch * q_len)
