"""MXFP4, biases and the clamped SwiGLU, on each path of the experts."""

import pytest
import torch

from kernelproof.plugin.checks import compare
from kernelproof.plugin.problem import Draws
from kernelproof.shipped.challenge import nvfp4
from muse_kernels import Mxfp4Weight, Nvfp4Experts
from muse_kernels.moe.experts import routed_experts
from muse_kernels.moe.layout import WeightFormat
from muse_kernels.moe.mxfp4 import nvfp4_from_mxfp4
from muse_kernels.moe.problem import Routes
from support import other_experts
from support.interpreted import run_interpreted
from support.modules import assert_same, draw_nvfp4, draw_routes
from support.odd_shapes import assert_holds
from support.sm90 import launches_of


@pytest.mark.parametrize("check", ["answers", "activations"])
def test_under_the_interpreter(check):
    run_interpreted(f"support.other_experts:{check}")


@pytest.mark.gpu
@pytest.mark.parametrize("width", [None, 4096], ids=["padded", "whole units"])
def test_on_the_gpu(width):
    other_experts.answers(torch.device("cuda", 0), width)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("count", "hidden", "inner", "top_k", "activation", "has_biases", "batches"),
    [
        (128, 2048, 192, 8, "swiglu", False, (1, 16, 64, 700)),
        (6, 2880, 320, 4, "swiglu", True, (1, 5, 300, 900)),
        (384, 1024, 256, 8, "swiglu", False, (1, 256, 2000)),
        (1024, 576, 64, 16, "swiglu", False, (1, 30, 300)),
        (3, 512, 14336, 2, "swiglu", False, (1, 20, 600)),
        (3, 1024, 10240, 2, "swiglu", False, (5,)),
        (3, 32768, 128, 2, "swiglu", False, (1, 5, 600)),
        (5, 2048, 1536, 3, "geglu", False, (1, 5)),
        (5, 512, 704, 3, "geglu_tanh", True, (1, 600)),
        (5, 2688, 1856, 3, "relu2", False, (1, 5, 200, 600)),
        (5, 512, 448, 3, "relu2", True, (1, 30, 600)),
    ],
)
def test_small_experts_of_other_shapes_and_activations(count, hidden, inner, top_k, activation, has_biases, batches):
    weights = other_experts.draw_weights(torch.device("cuda", 0), count, hidden, inner, activation, has_biases)
    other_experts.assert_batches_are_right(weights, batches, top_k)


@pytest.mark.gpu
def test_small_single_token_with_no_post_norm_and_any_number_of_local_routes():
    module = Nvfp4Experts(**(weights := other_experts.draw_weights(torch.device("cuda", 0), 9, 7168, 256)))
    x, ids, route_weights = draw_routes("cuda", 1, 7168, 9, 8)
    assert not module(x, ids.fill_(-1), route_weights).any()
    for slot, expert in (*enumerate((4, 0, 8, 2, 7, 1, 3, 6)), (5, 8)):
        ids[0, slot] = expert
        expected = other_experts.expected_of(x, ids, route_weights, **weights)
        assert_holds(compare("output", module(x, ids, route_weights), expected, 0.008))


@pytest.mark.parametrize("inner", [192, 256])
def test_narrow_experts_are_held_with_under_5_percent_of_padding_and_are_saved(inner, tmp_path):
    weights = other_experts.draw_weights("cpu", 2, 2048, inner, "geglu")
    (module := Nvfp4Experts(**weights)).save(tmp_path / "experts")
    experts, given = module._parts()["experts"], [*weights["gate_up"], *weights["down"]]
    assert experts.gate_up.packed.nbytes + experts.down.packed.nbytes < 1.05 * sum(part.nbytes for part in given)
    assert_same(Nvfp4Experts.load(tmp_path / "experts", "cpu"), module)


def test_mxfp4_converts_exactly_over_17_octaves_and_a_nan_is_refused():
    draws = Draws(0, "cpu")
    codes = draws.integers(0, 256, 2, 200, 18 * 16, dtype=torch.uint8)
    scales = (torch.arange(20, 220)[:, None] + draws.permutation(18)).expand(2, -1, -1).to(torch.uint8)
    codes[1, 5], scales[1, 5] = 0x88, 0  # a row of negative zeros
    codes[1, 6, :16], scales[1, 6, 0] = 0, 0
    converted = nvfp4_from_mxfp4("down", codes, scales)
    found = nvfp4.dequantize(*converted[:2], converted.row_terms[..., :1])
    assert torch.equal(found, torch.stack([other_experts.dense(Mxfp4Weight(codes, scales), own) for own in (0, 1)]))
    with pytest.raises(ValueError, match=r"^down\.scales has a NaN"):
        nvfp4_from_mxfp4("down", codes, torch.full_like(scales, 255))


def test_mxfp4_blocks_further_below_their_rows_largest_go_to_the_nearest_value_that_fits():
    below = torch.tensor([0, 17, 18, 19, 20, 21, 22, 23, 127])
    codes = (torch.arange(16) * 16 + torch.arange(16).flip(0)).repeat(1, 1, len(below)).to(torch.uint8)  # every code
    weight, given = Mxfp4Weight(codes, (127 - below).view(1, 1, -1).to(torch.uint8)), codes.clone()
    converted = nvfp4_from_mxfp4("down", *weight)
    found = nvfp4.dequantize(*converted[:2], converted.row_terms[..., :1]).flatten().double()
    exact = other_experts.dense(weight, 0).flatten().double()
    magnitudes = 2.0**-17 * torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()
    least_errors = (exact.abs()[:, None] - magnitudes).abs().amin(1)
    assert torch.equal(found[:64], exact[:64])
    assert torch.equal((found - exact).abs()[64:], least_errors[64:])
    assert torch.equal(codes, given)


@pytest.fixture(scope="module")
def biased():
    gate_up, down = draw_nvfp4("cpu", 2, 3072, 1024)
    biases = {"gate_up_bias": torch.arange(4096.0).view(2, -1), "down_bias": torch.arange(6144.0).view(2, -1)}
    return Nvfp4Experts(gate_up=gate_up, down=down, **biases, swiglu=other_experts.CLAMPED), biases


def test_the_tuned_packing_keeps_a_quads_biases_together_and_is_saved(biased, tmp_path):
    module, biases = biased
    experts = module._parts()["experts"]
    assert torch.equal(experts.gate_up.row_terms[..., 1], biases["gate_up_bias"].view(2, 2, -1).mT.flatten(1))
    assert torch.equal(experts.down.row_terms[..., 1], biases["down_bias"])
    module.save(tmp_path / "experts")
    assert_same(Nvfp4Experts.load(tmp_path / "experts", "cpu"), module)


@pytest.mark.parametrize("scale_bytes", [4, 8])
def test_the_tuned_kernels_compile_with_biases_and_without_spills(biased, scale_bytes):
    experts = biased[0]._parts()["experts"]._replace(form=WeightFormat(scale_bytes))

    def launch():
        for tokens in (256, 1000):  # those with the fewest registers to spare
            routes = Routes(torch.empty(tokens, 4, dtype=torch.int32), torch.empty(tokens, 4))
            routed_experts(torch.empty(tokens, 3072).bfloat16(), routes, experts)

    launches = launches_of(launch)
    assert len(launches) == 5
    for own in launches:
        assert own.registers_and_spills()[1] == 0 and own.overlaps_its_products(), own.compiled.name
        assert not own.overwritten_wgmma_operands(), own.compiled.name
