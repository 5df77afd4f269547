"""MXFP4, biases and the clamped SwiGLU, on each path of the experts."""

import pytest
import torch

from kernelproof.plugin.problem import Draws
from kernelproof.shipped.challenge import nvfp4
from muse_kernels import Mxfp4Weight, Nvfp4Experts
from muse_kernels.moe.experts import routed_experts
from muse_kernels.moe.mxfp4 import nvfp4_from_mxfp4
from muse_kernels.moe.problem import Routes
from support import other_experts
from support.interpreted import run_interpreted
from support.modules import assert_same, draw_nvfp4
from support.sm90 import launches_of


def test_under_the_interpreter():
    run_interpreted("support.other_experts:answers")


@pytest.mark.gpu
@pytest.mark.parametrize("width", [None, 4096], ids=["padded", "whole units"])
def test_on_the_gpu(width):
    other_experts.answers(torch.device("cuda", 0), width)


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
    experts = biased[0]._parts()["experts"]._replace(scale_bytes=scale_bytes)

    def launch():
        for tokens in (256, 1000):  # those with the fewest registers to spare
            routes = Routes(torch.empty(tokens, 4, dtype=torch.int32), torch.empty(tokens, 4))
            routed_experts(torch.empty(tokens, 3072).bfloat16(), routes, experts)

    launches = launches_of(launch)
    assert len(launches) == 5
    for own in launches:
        assert own.registers_and_spills()[1] == 0 and own.overlaps_its_products(), own.compiled.name
        assert not own.overwritten_wgmma_operands(), own.compiled.name
