"""The pipelines' kernels and public functions, on whichever device the caller has."""

from random import Random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import muse_kernels
from kernelproof.judge.guards.memory import tensors_in
from kernelproof.plugin.board import Case
from kernelproof.plugin.checks import compare
from kernelproof.plugin.problem import Draws
from kernelproof.plugin.registry import find_board
from muse_kernels.pipelines import heuristics, tiles
from muse_kernels.pipelines.int4_experts import launches as int4_launches
from support.odd_shapes import assert_holds
from support.solutions import problem_of
from support.suites import PIPELINES

# Past one step of each loop and one tile of each axis, and the smallest that there is.
ODD_SHAPES = {
    "int4_linear_silu": [{"m": 35, "k": 1100, "n": 17, "group": 96}, {"m": 1, "k": 1, "n": 33, "group": 32}],
    "rmsnorm_fp8_linear": [{"m": 2, "k": 4200, "n": 70}, {"m": 130, "k": 300, "n": 70}],
    "gated_causal_conv": [{"batch": 2, "steps": 1, "width": 5, "outputs": 70, "taps": 6}],
    "paged_sparse_gqa": [
        {"queries": 2, "entries": 9, "dim": 80, "q_heads": 18, "kv_heads": 1, "block": 3, "longest": 48}
    ],
    "vocab_loss_grad": [
        {"rows": 2, "width": 5, "vocabulary": 4300, "smoothing": 0.1, "logit_scale": 9, "z_scale": 0.1, "ignored": 0}
    ],
    "int4_swiglu_experts": [{"tokens": 1, "width": 32, "inner": 160, "experts": 7, "top_k": 1}],
    "variable_route_experts": [{"tokens": 35, "edges": 2100, "width": 3, "outputs": 9, "experts": 2}],
}


def call(name, data):
    return getattr(muse_kernels, name)(**{key: value for key, value in data.items() if key != "block"})


def column_major(value):
    if not isinstance(value, torch.Tensor):
        return value
    return value.mT.contiguous().mT if value.dim() > 1 else value.repeat_interleave(2)[::2]


def any_shape_and_stride(device):
    for name in PIPELINES:
        problem, hidden = problem_of(name, device), find_board(name).draw_hidden(Random(0), device.type == "cpu")
        for params in (*ODD_SHAPES[name], hidden):
            trial = problem.draw(Case("odd", params), seed=1)
            data = {key: column_major(value) for key, value in trial.data.items()}
            for _ in range(2 if device.type == "cuda" else 1):  # the second goes straight to the driver
                assert_holds(trial.check(data, outputs := call(name, data)))
                assert all(output.is_contiguous() for output in tensors_in(outputs))


def paths_of_large_batches(device):
    """Tokens are copied to aligned rows, and INT4 experts are decoded once, here from the smallest sizes on."""
    shapes = {
        "int4_swiglu_experts": {"tokens": 19, "width": 64, "inner": 32, "experts": 3, "top_k": 1},
        "variable_route_experts": {"tokens": 19, "edges": 50, "width": 21, "outputs": 9, "experts": 2},
        "vocab_loss_grad": ODD_SHAPES["vocab_loss_grad"][0] | {"rows": 19, "width": 24, "vocabulary": 130},
    }
    with (
        mock.patch.object(tiles, "LEAST_ALIGNED_ROWS", 1),
        mock.patch.multiple(int4_launches, LEAST_WIDENED_EDGES=1, LEAST_WIDENED_PRODUCTS=1),
    ):
        for name, params in shapes.items():
            trial = problem_of(name, device).draw(Case("odd", params | {"strided": True}), seed=1)
            assert_holds(trial.check(trial.data, call(name, trial.data)))


def paths_of_wide_layers(device):
    """The least sizes that take a model's paths, with partial tiles. Only a GPU runs the INT4 product in Gluon."""
    shapes = [
        ("gated_causal_conv", {"batch": 3, "steps": 18, "width": 515, "outputs": 130, "taps": 2}),
        ("paged_sparse_gqa", ODD_SHAPES["paged_sparse_gqa"][0] | {"entries": 270, "q_heads": 2}),
        ("rmsnorm_fp8_linear", {"m": 17, "k": 300, "n": 72}),
        ("variable_route_experts", {"tokens": 9, "edges": 2100, "width": 3, "outputs": 9, "experts": 32}),
    ]
    if device.type == "cuda":
        shapes += [("int4_linear_silu", {"m": m, "k": 1184, "n": 8522, "group": 96}) for m in (3, 37, 700)]
        shapes += [("int4_swiglu_experts", {"tokens": 77, "width": 2080, "inner": 96, "experts": 5, "top_k": 3})]
    with mock.patch.object(heuristics, "LEAST_STREAMED_WEIGHTS", 1):
        for name, params in shapes:
            trial = problem_of(name, device).draw(Case("wide", params), seed=1)
            for _ in range(2 if device.type == "cuda" else 1):
                assert_holds(trial.check(trial.data, call(name, trial.data)))


def each_path_of_wide_logits(device):
    """In plain tiles, from cuBLAS, and in persistent programs, for which `hidden` has to be copied."""
    draws, paths = Draws(0, device), []
    with mock.patch.object(heuristics, "MOST_STORED_LOGITS", 20 * 300):
        for rows in (5, 20, 21):
            paths.append(heuristics.logit_path(rows, 520, 300, is_aligned=True)[0])
            inputs = draws.normal(520, rows).T, draws.normal(300, 520) / 23, draws.normal(300)
            ours = [tensor.bfloat16().requires_grad_() for tensor in inputs]
            theirs, targets = [own.detach().float().requires_grad_() for own in ours], draws.integers(0, 300, rows)
            loss = muse_kernels.vocab_loss(*ours, targets, smoothing=0.1)
            expected = F.cross_entropy(F.linear(*theirs), targets, label_smoothing=0.1)
            torch.autograd.backward([loss, expected])
            torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)
            assert_same_gradients(ours, theirs)
            with torch.no_grad():
                torch.testing.assert_close(muse_kernels.vocab_loss(*ours, targets, smoothing=0.1), loss)
    assert set(paths) == set(heuristics.LogitPath)


def autograd(device):
    draws, terms = Draws(0, device), {"smoothing": 0.3, "logit_scale": 0.5, "z_scale": 0.05, "ignore_index": 3}
    ours = [draws.normal(*shape).bfloat16().requires_grad_() for shape in ((9, 24), (150, 24), (150,))]
    theirs = [own.detach().float().requires_grad_() for own in ours]
    targets = draws.integers(0, 150, 9).index_fill_(0, torch.tensor([1, 4], device=device), 3)
    logits = 0.5 * F.linear(*theirs)
    expected = F.cross_entropy(logits, targets, ignore_index=3, label_smoothing=0.3)
    expected = expected + 0.05 * logits.logsumexp(1)[targets != 3].square().mean()
    loss = muse_kernels.vocab_loss(*ours, targets, **terms)
    (3 * loss + 3 * expected).backward()
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)
    for own, due in zip(ours, theirs, strict=True):
        assert_holds(compare("gradient", own.grad, due.grad.bfloat16(), 0.01))

    loss, gradient = muse_kernels.vocab_loss_grad(*(own.detach() for own in ours), torch.full_like(targets, -100))
    assert loss == 0 and not gradient.any()


def wrong_arguments(device):
    """Each tensor in turn has the wrong type, and then one axis too many."""
    for name in PIPELINES:
        data = problem_of(name, device).draw(find_board(name).small[0], seed=0).data
        for key in (key for key, value in data.items() if isinstance(value, torch.Tensor)):
            for wrong, error in ((data[key].double(), TypeError), (data[key][None], ValueError)):
                with pytest.raises(error, match=f"^{key} must"):
                    call(name, data | {key: wrong})


def draw_vocabulary(device, words):
    draws = Draws(0, device)
    hidden, weight, bias = draws.normal(5, 32), draws.normal(words, 32) / 6, draws.normal(words)
    return [tensor.bfloat16() for tensor in (hidden, weight, bias)]


def assert_same_gradients(ours, theirs):
    for found, due in zip(ours, theirs, strict=True):
        assert_holds(compare("gradient", found.grad, due.grad.bfloat16(), 0.01))


def masked_words(device):
    """The first and the last tile of words are ruled out whole, and the one between them in part."""
    targets = torch.tensor([150, 199, -100, 160, 170], device=device)
    for mask, smoothing in ((-torch.inf, 0.0), (torch.finfo(torch.bfloat16).min, 0.0), (-torch.inf, 0.1)):
        ours = draw_vocabulary(device, 300)
        ours[2][:150] = ours[2][200:] = mask
        theirs = [tensor.requires_grad_().detach().float().requires_grad_() for tensor in ours]
        loss = muse_kernels.vocab_loss(*ours, targets, smoothing=smoothing)
        expected = F.cross_entropy(F.linear(*theirs), targets, label_smoothing=smoothing)
        torch.autograd.backward([loss, expected])
        torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)
        assert_same_gradients(ours, theirs)


def second_order(device):
    """A penalty on all three gradients. `hidden` derives from `weight`, as it does with a tied embedding."""
    targets, terms = torch.tensor([7, 3, 149, 0, 3], device=device), {"smoothing": 0.3, "logit_scale": 0.5}

    def plain(hidden, weight, bias):
        logits = 0.5 * F.linear(hidden, weight, bias)
        z_loss = logits.logsumexp(1)[targets != 3].square().mean()
        return F.cross_entropy(logits, targets, ignore_index=3, label_smoothing=0.3) + 0.05 * z_loss

    def fused(*inputs):
        return muse_kernels.vocab_loss(*inputs, targets, **terms, z_scale=0.05, ignore_index=3)

    ours = [tensor.requires_grad_() for tensor in draw_vocabulary(device, 150)]
    theirs = [tensor.detach().float().requires_grad_() for tensor in ours]
    for loss_of, leaves in ((fused, ours), (plain, theirs)):
        hidden, weight, bias = leaves
        gradients = torch.autograd.grad(3 * loss_of(hidden + weight[:5], weight, bias), leaves, create_graph=True)
        sum(gradient.float().square().sum() for gradient in gradients).backward()
    assert_same_gradients(ours, theirs)


def no_bias(device):
    for name in PIPELINES:
        trial = problem_of(name, device).draw(find_board(name).small[0], seed=0)
        if "bias" in trial.data:
            trial.data["bias"].zero_()
            expected = problem_of(name, device).reference(trial.data)
            found = call(name, trial.data | {"bias": None})
            for output, due in zip(tensors_in(found), tensors_in(expected), strict=True):
                assert_holds(compare("output", output.float(), due.float(), 0.01))

    hidden, weight, _ = draw_vocabulary(device, 150)
    targets, theirs = torch.arange(5, device=device), weight.float().requires_grad_()
    muse_kernels.vocab_loss(hidden, weight.requires_grad_(), None, targets).backward()
    F.cross_entropy(F.linear(hidden.float(), theirs), targets).backward()
    assert_same_gradients([weight], [theirs])


def no_gradient(device):
    """A function that has no gradient says so, where the rest of a model would go on without its share."""
    for name in ("int4_linear_silu", "vocab_loss_grad"):
        data = problem_of(name, device).draw(find_board(name).small[0], seed=0).data
        output, *_ = tensors_in(call(name, data | {"bias": data["bias"].requires_grad_()}))
        with pytest.raises(NotImplementedError, match=f"^{name} has no gradient"):
            (output.sum() + data["bias"].sum()).backward()
