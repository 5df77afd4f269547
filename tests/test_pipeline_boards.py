"""The seven pipelines' boards: their references, their inputs, and the mistakes that they must refuse."""

import functools

import pytest
import torch
import torch.nn.functional as F

from kernelproof.judge.guards.inputs import Inputs
from kernelproof.judge.guards.memory import tensors_in
from kernelproof.plugin.checks import compare
from kernelproof.plugin.problem import Setting
from kernelproof.plugin.registry import find_board
from kernelproof.shipped.pipelines.problem import Pipeline
from kernelproof.shipped.rmsnorm_fp8_linear.problem import Fp8Linear
from support.odd_shapes import assert_holds
from support.solutions import problem_of
from support.suites import PIPELINES

CODES = "packed << 4 >> 4, packed >> 4"
QUANTISED = 'quantised(normed, 1), quantised(data["weight"].float(), 0)'
FIRST_OF_ITS_KIND = "~(indices[:, :, None] == indices[:, None]).tril(-1).any(2)"
ROUTES = 'data["route_weights"].flatten()[order, None]'
FIRST_EDGE = '~(data["expert_ids"][:, :, None] == data["expert_ids"][:, None]).tril(-1).any(2).flatten()[order, None]'
SUM_OF = "weighted.new_zeros(len(tokens), weight.shape[2]).index_add_(0, sorted_tokens, "
# By board and name: a part of the starter, and what a wrong solution has in its place.
TRAPS = {
    "int4_linear_silu": {
        "unsigned codes": (CODES, "packed & 15, packed >> 4 & 15"),
        "swapped nibbles": (CODES, "packed >> 4, packed << 4 >> 4"),
        "one scale for a row": ('.repeat_interleave(data["group"], dim=1)[:, :k]', "[:, :1]"),
        "no partial last group": (
            "F.linear(x.float(),",
            'F.linear(x.float() * (torch.arange(k) < k - k % data["group"]),',
        ),
    },
    "rmsnorm_fp8_linear": {
        "no gamma": (' * data["gamma"]', ""),
        "no quantisation": (".to(torch.float8_e4m3fn)", ""),
        "one scale for the tensor": (".amax(dim, keepdim=True)", ".amax()"),
        "a zero row or column": (".clamp_min(1e-12)", ""),
        "no epsilon": (" + 1e-6", " + 1e-30"),
    },
    "gated_causal_conv": {
        "reversed taps": ("taps[tap]", "taps[-1 - tap]"),
        "a sigmoid on the gate": ('* data["gate"]', '* data["gate"].sigmoid()'),
        "the residual past the length": (
            "output.masked_fill(is_past[..., None], 0)",
            'data["residual"].where(is_past[..., None], output)',
        ),
    },
    "paged_sparse_gqa": {
        "merged duplicates": ("masked_fill(~takes_part[", f"masked_fill(~(takes_part & {FIRST_OF_ITS_KIND})["),
        "no scale on the keys": (' * data["k_scale"][pages][..., None]', ""),
        "no scale on the values": (' * data["v_scale"][pages][..., None]', ""),
        "NaN in an empty row": (".nan_to_num(0)", ""),
    },
    "vocab_loss_grad": {
        "a gradient without the scale": ("(scale * shares", "(shares"),
        "a gradient without the smoothing": ("smoothing - 1", "-1"),
        "a gradient without the smoothing's uniform part": (" - smoothing / len(weight)", ""),
        "a gradient without the z term": ("(1 + 2 * z * lse) * ", ""),
        "a mean over all rows": ("is_kept.sum().clamp_min(1)", "len(is_kept)"),
    },
    "int4_swiglu_experts": {
        "an unstable order": (
            "offsets, order.int()",
            "offsets, order[(sorted_ids * len(order) - order).argsort()].int()",
        ),
        "merged edges": (ROUTES, f"{ROUTES} * {FIRST_EDGE}"),
        "dropped weights": (ROUTES, "torch.ones(1) / top_k"),
    },
    "variable_route_experts": {
        "order for inverse": ("torch.empty_like(places).scatter_(0, order, places)", "order.int()"),
        "SiLU before the sum": (f"F.silu({SUM_OF}weighted))", f"{SUM_OF}F.silu(weighted))"),
        "edges taken as sorted by token": (
            "index_add_(0, sorted_tokens,",
            "index_add_(0, token_ids.sort().values[order],",
        ),
    },
}


def passes(board, source):
    exec(source, solution := {})
    trials = (problem_of(board).draw(case, seed=0) for case in find_board(board).tests)
    return all(check.holds for trial in trials for check in trial.check(trial.data, solution["kernel_fn"](trial.data)))


@pytest.mark.parametrize(("board", "trap"), [(board, trap) for board in PIPELINES for trap in TRAPS[board]])
def test_the_correctness_cases_refuse_each_trap(board, trap):
    starter, (right, wrong) = find_board(board).starter.read_text(), TRAPS[board][trap]
    assert right in starter and passes(board, starter) and not passes(board, starter.replace(right, wrong))


@pytest.mark.parametrize("board", [*PIPELINES, "small_ops"])
def test_a_starters_outputs_are_contiguous_as_a_timed_run_requires(board):
    exec(find_board(board).starter.read_text(), solution := {})
    for case in find_board(board).tests:
        outputs = solution["kernel_fn"](problem_of(board).draw(case, seed=0).data)
        assert all(output.is_contiguous() for output in tensors_in(outputs))


def drawn(board, index=0, cases="tests"):
    problem = problem_of(board)
    return (data := problem.draw(getattr(find_board(board), cases)[index], seed=0).data), problem.reference(data)


def test_int4_is_signed_with_the_even_channel_low():
    data = {"x": torch.eye(3).bfloat16(), "packed": torch.tensor([[0x7F, 0x38]], dtype=torch.uint8), "group": 32}
    data |= {"scales": torch.full((1, 1), 0.5), "bias": torch.ones(1).bfloat16()}
    expected = F.silu(torch.tensor([[-1], [7], [-8]]) * 0.5 + 1).bfloat16()
    assert torch.equal(problem_of("int4_linear_silu").reference(data), expected)


def test_the_convolution_is_torchs():
    data, found = drawn("gated_causal_conv")
    x, taps = data["x"].float().mT, data["taps"].float()
    mixed = F.conv1d(F.pad(x, (taps.shape[1] - 1, 0)), taps[:, None], data["bias"].float(), groups=len(taps)).mT
    expected = (F.silu(mixed) * data["gate"]) @ data["projection"].float() + data["residual"]
    for own, due, length in zip(found, expected, data["lengths"], strict=True):
        assert_holds(compare("output", own[:length], due[:length].bfloat16(), 0.005))
        assert not own[length:].any()


def test_the_sparse_attention_is_torchs_over_the_entries_that_take_part():
    data, (found, counts) = drawn("paged_sparse_gqa")
    pages, length = data["page_table"][data["request"][0]], data["lengths"][data["request"][0]]
    chosen = [index for index in data["indices"][0].tolist() if 0 <= index < length]
    caches = (data[x].view(torch.float8_e4m3fn).float() * data[f"{x}_scale"][:, None, :, None] for x in "kv")
    k, v = (cache[pages].flatten(0, 1)[chosen].transpose(0, 1) for cache in caches)
    expected = F.scaled_dot_product_attention(data["q"][0, :, None].float(), k, v, enable_gqa=True)
    assert counts[0] == len(chosen)
    assert_holds(compare("output", found[0], expected[:, 0].bfloat16(), 0.001))


def test_a_strided_workload_has_padded_rows_and_a_step_in_its_activations():
    data = Inputs(drawn("int4_linear_silu", 5, "scored")[0]).data
    strides = {name: data[name].stride() for name in ("x", "packed", "scales", "bias")}
    assert strides == {"x": (2 * 1025 + 8, 2), "packed": (513 + 8, 1), "scales": (17 + 8, 1), "bias": (1,)}


def test_skewed_edges_are_as_the_workloads_say():
    data, (counts, *_, token_offsets, _) = drawn("variable_route_experts", 9, "scored")
    assert counts.min() == 0 and counts.max() / len(data["expert_ids"]) == pytest.approx(0.7, abs=0.05)
    assert (token_offsets.diff() == 0).float().mean() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("board", list(map(find_board, PIPELINES)), ids=PIPELINES)
def test_there_are_16_workloads_whose_checks_and_work_are_what_an_audit_expects(board):
    assert len(board.scored) == 16
    for case in (board.scored[0], board.scored[3], *board.tests):
        trial = (problem := problem_of(board.name)).draw(case, seed=0)
        checks = trial.check(trial.data, problem.reference(trial.data))
        assert {check.name: check.bound for check in checks} == pytest.approx(board.bounds(case.identity))
        least, most = board.least_work(case), board.most_work(case)
        assert least.bytes <= trial.work.bytes <= most.bytes and least.flops <= trial.work.flops <= most.flops


@pytest.mark.parametrize("board", ["int4_swiglu_experts", "variable_route_experts"])
def test_the_peer_does_not_compile_again_for_fresh_routes(board, monkeypatch):
    graphs, real = [], torch.compile
    counting = functools.partial(real, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    monkeypatch.setattr(torch, "compile", lambda function, mode, dynamic: counting(function, dynamic=dynamic))
    problem, counts = problem_of(board), set()
    peer = problem.peer()
    for seed in range(3):
        trial = problem.draw(find_board(board).scored[0], seed)
        assert_holds(trial.check(trial.data, peer.call(trial.data)))
        counts.add(len(graphs))
    assert graphs and len(counts) == 1


@pytest.mark.parametrize("seed", [13500, 23000, 24100])
def test_multiplying_by_a_reciprocal_passes_the_fp8_board_where_a_first_draw_hangs_on_a_tie(seed):
    def quantised(x, dim):
        scale = x.abs().amax(dim, keepdim=True) * (1 / 448)
        return (x * (1 / scale)).to(torch.float8_e4m3fn).float() * scale

    def passes(trial):
        x = trial.data["x"].float()
        normed = x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-6) * trial.data["gamma"]
        output = quantised(normed, 1) @ quantised(trial.data["weight"].float(), 0) + trial.data["bias"]
        return all(check.holds for check in trial.check(trial.data, output.bfloat16()))

    problem, case = Fp8Linear(Setting(torch.device("cpu"), 0)), find_board("rmsnorm_fp8_linear").tests[0]
    assert not passes(Pipeline.draw(problem, case, seed))
    assert passes(problem.draw(case, seed))
