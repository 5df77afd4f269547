"""The whole layer on a GPU, where the board's own cases do not reach."""

import pytest
import torch

from kernelproof.judge.guards.memory import cloned
from kernelproof.judge.protocols.replay import Captured
from kernelproof.plugin.board import Case
from kernelproof.plugin.checks import compare
from kernelproof.plugin.problem import Draws, Setting
from kernelproof.shipped.muse_decode_layer.problem import DecoderLayer
from muse_kernels.api.serving.linear import ServedMatrix
from muse_kernels.boards.muse_decode_layer import kernel_fn, prepare
from muse_kernels.layer.routing import Routing
from muse_kernels.layer.split import after_experts_sum, after_unpooler, up_to_experts_sum
from muse_kernels.projections.linear import prepare_linear
from support.odd_shapes import assert_holds
from support.split import split_weights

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


@pytest.mark.parametrize(("batch", "q_len"), [(1, 1), (3, 1), (5, 8), (19, 8)])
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


def between_collectives(stream, attended, weights):
    mixed, stream = up_to_experts_sum(stream, attended, weights)
    return mixed, *after_experts_sum(stream, mixed, weights)


@pytest.mark.parametrize("tokens", [300, 1024, 2500], ids=["small", "1024", "2500"])
@pytest.mark.parametrize("local_bias", [0, -9, 9], ids=["some local", "none local", "all local"])
def test_a_prefill_gives_what_its_tokens_give_a_hundred_at_a_time_and_is_repeatable(layer, tokens, local_bias):
    """A token whose last route is nearly tied may go either way, so a few rows may differ."""
    weights, draws = split_weights(layer[1]), Draws(0, GPU)
    bias = weights.routing.bias + local_bias * (torch.arange(256, device=GPU) < 32)
    weights = weights._replace(routing=weights.routing._replace(bias=bias))
    stream, attended = draws.normal(tokens, 8192), draws.normal(tokens, 8192).bfloat16()
    whole = between_collectives(stream, attended, weights)
    parts = [between_collectives(*part, weights) for part in zip(stream.split(100), attended.split(100), strict=True)]
    expected = [torch.cat(own) for own in zip(*parts, strict=True)]
    is_alike = (whole[0] - expected[0]).float().norm(dim=1) <= 0.05 * expected[0].float().norm(dim=1)
    assert is_alike.float().mean() > 0.99 and bool(whole[0].any()) == (local_bias >= 0)
    for pair in zip(whole[1:], expected[1:], strict=True):
        assert_holds(compare("output", pair[0][is_alike], pair[1][is_alike], 0.008))
    assert all(map(torch.equal, between_collectives(stream, attended, weights), whole))


def by_slices(matrix, ranks):
    """Each rank's slice of the product in turn, and then all of them side by side."""
    slices = [ServedMatrix(rows) for rows in matrix.rows[:, 0].chunk(ranks)]
    return lambda x: torch.cat([own(x) for own in slices], dim=1)


@pytest.mark.parametrize(("ranks", "tokens"), [(8, 1), (8, 32), (8, 512), (4, 16), (4, 200), (1, 1024)])
def test_the_ranks_slices_of_the_pooler_and_the_unpooler_give_what_the_whole_matrices_do(layer, ranks, tokens):
    """A token whose last route is nearly tied may go either way, so a few rows may differ."""
    weights, draws = split_weights(layer[1]), Draws(0, GPU)
    all_local = weights.routing.bias + 9 * (torch.arange(256, device=GPU) < 32)
    weights = weights._replace(routing=weights.routing._replace(bias=all_local))
    stream, attended = draws.normal(tokens, 8192), draws.normal(tokens, 8192).bfloat16()
    expected_mixed, *expected = between_collectives(stream, attended, weights)
    mixed, stream = up_to_experts_sum(stream, attended, weights, by_slices(layer[1].pooler, ranks))
    found = after_unpooler(stream, by_slices(layer[1].unpooler, ranks)(mixed), weights)
    is_alike = (mixed - expected_mixed).float().norm(dim=1) <= 0.05 * expected_mixed.float().norm(dim=1)
    assert is_alike.float().mean() > 0.95
    for pair in zip(found, expected, strict=True):
        assert_holds(compare("output", pair[0][is_alike], pair[1][is_alike], 0.008))
