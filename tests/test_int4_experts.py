"""INT4 experts, on each path that NVFP4's take."""

import pytest
import torch

from kernelproof.plugin.checks import compare
from kernelproof.plugin.problem import Draws
from muse_kernels import Int4Experts, Nvfp4Experts, path_of
from muse_kernels.api import checks
from muse_kernels.api.expert_weights import ExpertWeights, inner_slice
from muse_kernels.api.int4_weights import int4_matrices
from muse_kernels.hopper.memory import MOST_SHARED_BYTES
from muse_kernels.moe.formats.dispatch import format_for, pack_n_tiles
from muse_kernels.moe.padding import padded_experts
from muse_kernels.moe.problem import Widths
from support.int4_experts import BF16, FP16, draw_weight, draw_weights
from support.interpreted import run_interpreted
from support.modules import assert_same, draw_nvfp4, draw_routes
from support.odd_shapes import assert_holds
from support.other_experts import assert_batches_are_right, dense, expected_of
from support.sm90 import launches_of
from support.unpacking import unpack_int4

GPU = torch.device("cuda", 0)


def test_under_the_interpreter():
    run_interpreted("support.int4_experts:answers")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "top_k", "batches"),
    [
        ((48, 7168, 256, 32, False, BF16), 8, (1, 20, 200, 700)),
        ((128, 2048, 768, 128, True, FP16), 8, (1, 8, 64, 1500)),
        ((8, 2048, 192, 64, True, BF16, "swiglu", True), 4, (1, 5, 300, 900)),
        ((5, 4096, 4096, 0, False, FP16, "geglu"), 3, (1, 5, 30, 300)),
        ((5, 2080, 96, 32, True, FP16, "relu2"), 3, (1, 600)),
        ((20, 512, 128, 128, True, FP16), 17, (2, 300)),
    ],
)
def test_small_experts_of_each_kind(sizes, top_k, batches):
    assert_batches_are_right(draw_weights(GPU, *sizes), batches, top_k)


@pytest.mark.gpu
def test_small_experts_with_a_post_norm_in_fp16():
    weights, gain = draw_weights(GPU, 1, 2048, 2048, 64, True, FP16), Draws(0, GPU).normal(2048) / 4
    module = Int4Experts(**weights, post_norm=gain, top_k=1)
    for tokens in (1, 9, 600):
        x, ids, shares = draw_routes(GPU, tokens, 2048, 1, 1)
        y = expected_of(x.float(), ids, torch.ones_like(shares), **weights) * (1 + gain)
        expected = (shares * torch.nn.functional.rms_norm(y, (2048,), eps=1e-8)).half()
        assert_holds(compare("output", module(x.half(), ids, shares), expected, 0.001))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("group", [32, 64, 128])
def test_every_bit_is_stored(group, has_zero_points, dtype):
    draws = Draws(0, "cpu")
    weight = draw_weight(draws, 2, 64, 384, group, has_zero_points, dtype)
    weight = weight._replace(
        scales=(draws.normal(*weight.scales.shape) * 2 ** -draws.uniform(2, 64, 1).mul(24)).to(dtype)
    )
    (matrices,) = int4_matrices(weight)
    form, order = format_for(matrices, matrices, lead=0), draws.permutation(64)
    assert torch.equal(unpack_int4(pack_n_tiles(matrices, order, form), form), dense(weight, 0)[order].double())


def test_padding_adds_only_zeros_where_a_group_is_a_whole_row():
    weights = draw_weights("cpu", 1, 96, 160, 0, True, BF16)
    gate_up, down = padded_experts(*int4_matrices(weights["gate_up"], weights["down"]), Widths(128, 256, 256, 64), 32)
    expected_gate_up, expected_down = torch.zeros(2, 256, 128), torch.zeros(256, 256)
    expected_gate_up[:, 64:224, :96] = dense(weights["gate_up"], 0).view(2, 160, 96)
    expected_down[:96, 64:224] = dense(weights["down"], 0)
    for found, expected in ((gate_up, expected_gate_up.flatten(0, 1)), (down, expected_down)):
        assert torch.equal(dense(type(weights["down"])(found.codes, found.scales, found.zero_points), 0), expected)


def test_a_ranks_slice_may_cut_a_group():
    whole = ExpertWeights(**draw_weights("cpu", 1, 128, 384, 128, True, FP16))
    part = inner_slice(whole, range(192, 384))
    assert torch.equal(dense(part.down, 0), dense(whole.down, 0)[:, 192:])
    assert torch.equal(dense(part.gate_up, 0), dense(whole.gate_up, 0).view(2, 384, -1)[:, 192:].flatten(0, 1))


@pytest.mark.parametrize(("inner", "group", "has_zero_points"), [(256, 32, False), (768, 128, True), (192, 64, True)])
def test_they_take_hardly_more_memory_than_was_given_and_are_saved(inner, group, has_zero_points, tmp_path):
    weights = draw_weights("cpu", 2, 2048, inner, group, has_zero_points, BF16)
    (module := Int4Experts(**weights)).save(tmp_path / "experts")
    given = sum(part.nbytes for name in ("gate_up", "down") for part in weights[name] if part is not None)
    assert sum(part.nbytes for part in module.buffers()) < 1.05 * given
    assert_same(Int4Experts.load(tmp_path / "experts", "cpu"), module)
    with pytest.raises(ValueError, match="holds the module Int4Experts, not Nvfp4Experts"):
        Nvfp4Experts.load(tmp_path / "experts", "cpu")


def test_zero_points_that_are_all_8_are_not_kept():
    weights = draw_weights("cpu", 1, 256, 128, 32, False, BF16)
    eights = {
        name: weights[name]._replace(zero_points=torch.full_like(weights[name].scales, 8).byte())
        for name in ("gate_up", "down")
    }
    assert_same(Int4Experts(**eights), Int4Experts(**weights))


def test_scales_too_large_to_raise_exactly_take_the_general_kernels(monkeypatch):
    monkeypatch.setattr(checks, "can_run_on", lambda _: True)
    weights, routes = draw_weights("cpu", 2, 256, 128, 32, False, BF16), draw_routes("cpu", 9, 256, 2, 2)
    assert "moe.stream" in path_of(Int4Experts(**weights), *routes)
    weights["down"].scales[0, 0, 0] = -256
    assert "moe.general" in path_of(Int4Experts(**weights), *routes)


@pytest.mark.parametrize(("group", "has_zero_points", "dtype"), [(32, True, FP16), (32, False, BF16)])
def test_the_tuned_kernels_compile_without_spills(group, has_zero_points, dtype, monkeypatch):
    monkeypatch.setattr(checks, "can_run_on", lambda _: True)
    module = Int4Experts(**draw_weights("cpu", 2, 2048, 768, group, has_zero_points, dtype))

    def launch():
        for tokens in (1, 256, 1000):
            module(torch.empty(tokens, 2048, dtype=dtype), torch.empty(tokens, 8).int(), torch.empty(tokens, 8))

    launches = launches_of(launch)
    assert len(launches) == 6
    for own in launches:
        assert own.registers_and_spills()[1] == 0 and own.overlaps_its_products(), own.compiled.name
        assert own.compiled.metadata.shared <= MOST_SHARED_BYTES and not own.overwritten_wgmma_operands()


def with_down(weights, **parts):
    return weights | {"down": weights["down"]._replace(**parts)}


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda w: w | {"down": draw_nvfp4("cpu", 2, 128, 64)[1]}, "down must be an Int4Weight, not a Nvfp4Weight"),
        (
            lambda w: with_down(w, scales=w["down"].scales.float()),
            "down.scales must be torch.bfloat16 or torch.float16",
        ),
        (lambda w: with_down(w, scales=w["down"].scales.half()), "gate_up.scales must be torch.float16"),
        (lambda w: with_down(w, scales=w["down"].scales.repeat(1, 1, 2)), "down.scales has 4 for a row of 64 codes"),
        (lambda w: with_down(w, scales=w["down"].scales * torch.nan), "down.scales has a NaN"),
        (lambda w: with_down(w, zero_points=w["down"].zero_points.int()), "down.zero_points must be torch.uint8"),
        (lambda w: with_down(w, zero_points=w["down"].zero_points + 1), "down.zero_points must count from 0 to 15"),
    ],
)
def test_a_wrong_weight_is_named(spoil, words):
    with pytest.raises((TypeError, ValueError), match=f"^{words}"):
        Int4Experts(**spoil(draw_weights("cpu", 2, 128, 64, 32, True, BF16)))


def test_activations_must_have_the_scales_dtype():
    with pytest.raises(TypeError, match=r"^x must be torch\.float16, not torch\.bfloat16"):
        Int4Experts(**draw_weights("cpu", 2, 256, 128, 32, True, FP16))(*draw_routes("cpu", 1, 256, 2, 2))
