"""Repacked weights come back bit for bit."""

import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelproof.plugin.problem import Draws
from muse_kernels.moe.experts import prepare_experts
from muse_kernels.moe.formats.dispatch import pack_n_tiles
from muse_kernels.moe.formats.fp4 import scale_bytes_for
from muse_kernels.moe.layout import WeightFormat
from muse_kernels.moe.mxfp4 import nvfp4_from_mxfp4
from muse_kernels.moe.problem import unpack_nibbles
from muse_kernels.moe.stream.weights import StreamExperts, prepare_stream_experts, stream_widths
from muse_kernels.projections.blocks import packed_blocks, plain_blocks, rows_of
from support.odd_shapes import draw_experts
from support.other_experts import draw_mxfp4
from support.unpacking import unpack_blocks, unpack_n_tiles


def same_bits(a, b):
    return torch.equal(a.view(torch.int16), b.view(torch.int16))


def normal_weights(seed=0, scale=2**-6):
    return (Draws(seed, "cpu").normal(64, 128) * scale).bfloat16()


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 2**31),
    exponent=st.integers(-140, 120),
    planted=st.dictionaries(st.integers(0, 64 * 128 - 1), st.integers(-(2**15), 2**15 - 1), max_size=40),
)
def test_any_bf16_weights_are_stored_exactly(seed, exponent, planted):
    weights = normal_weights(seed, 2.0**exponent)
    for place, bits in planted.items():
        weights.view(torch.int16).view(-1)[place] = bits
    blocks = packed_blocks(weights) or plain_blocks(weights)
    is_number = ~weights.isnan()  # multiplying by the factor may change a NaN's payload
    for unpacked in (unpack_blocks(blocks), rows_of(blocks)):
        assert torch.equal(unpacked.isnan(), ~is_number) and same_bits(unpacked[is_number], weights[is_number])


@pytest.mark.parametrize(("escapes", "slots"), [(0, 4), (4, 4), (5, 8), (8, 8)])
def test_a_matrix_gets_the_fewest_escape_slots_that_will_do(escapes, slots):
    weights = (Draws(0, "cpu").uniform(64, 128) + 1).bfloat16()
    weights[20, :escapes] = 0
    assert packed_blocks(weights).words.shape[2] == 1536 + 4 * slots


def test_zeros_subnormals_outliers_and_infinities_are_escapes():
    weights = normal_weights()
    weights[3, 60:67] = torch.tensor([0.0, -0.0, 1e-40, -1e20, 300, torch.inf, -torch.inf])
    blocks = packed_blocks(weights)
    assert blocks.words.nbytes == weights.nbytes * 97 // 128 and same_bits(unpack_blocks(blocks), weights)


def test_a_matrix_that_compresses_badly_stays_plain():
    weights = normal_weights()
    weights[:, ::2] = 0
    assert packed_blocks(weights) is None


def test_a_real_language_models_weights_are_packed_exactly():
    if not (model := os.environ.get("KERNELPROOF_TEST_MODEL")):
        pytest.skip("set KERNELPROOF_TEST_MODEL to a BF16 model on huggingface.co, which is then downloaded")
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    try:
        tensors = load_file(hf_hub_download(model, "model.safetensors"))
    except OSError as error:
        pytest.skip(f"{model} cannot be downloaded: {error}")
    matrices = [weight for name, weight in tensors.items() if name.endswith("proj.weight")]
    packed = [(weight, blocks) for weight in matrices if (blocks := packed_blocks(weight))]
    print(f"{len(packed)} of {len(matrices)} matrices are packed")
    assert len(packed) > 0.9 * len(matrices)
    assert all(same_bits(unpack_blocks(blocks), weight) for weight, blocks in packed)


@pytest.mark.parametrize(("scales", "scale_bytes"), [("octaves", 4), ("board", 5), ("any", 8)])
def test_nvfp4_codes_and_scales_are_stored_exactly(scales, scale_bytes):
    (matrices, _, _), _ = draw_experts("cpu", 1, 512, 64, scales)
    assert scale_bytes_for(matrices.scales) == scale_bytes
    order = Draws(0, "cpu").permutation(128)
    nibbles, block_scales = unpack_n_tiles(
        pack_n_tiles(matrices, order, WeightFormat(scale_bytes)).packed[0], scale_bytes
    )
    assert torch.equal(nibbles, unpack_nibbles(matrices.codes[0, order]).long())
    assert torch.equal(block_scales, matrices.scales.view(torch.uint8)[0, order].repeat_interleave(16, dim=1).long())


@pytest.mark.parametrize(
    ("rows", "scale_bytes"),
    [
        ([[9, 121]], 4),
        ([[40, 71]], 5),
        ([[40, 64], [40, 41]], 5),
        ([[40, 72], [40, 41]], 8),
        ([[40, 73]], 8),
        ([[7, 9]], 8),
        ([[0, 0]], 8),
        ([[9, 17], [9, 200]], None),
    ],
)
def test_scales_take_fewer_bytes_only_if_every_matrixs_are_normal_and_close_or_octaves_apart(rows, scale_bytes):
    assert scale_bytes_for(*torch.tensor(rows, dtype=torch.uint8).view(torch.float8_e4m3fn)) == scale_bytes


@pytest.mark.parametrize(
    ("hidden", "inner", "padded"),
    [(2880, 2880, (2944, 2944, 2880, 0)), (512, 768, (512, 768, 512, 0)), (96, 16, (256, 128, 256, 64))],
)
def test_only_the_side_that_is_summed_over_is_padded_to_whole_units(hidden, inner, padded):
    assert stream_widths(hidden, inner) == padded


@pytest.mark.parametrize(("experts", "top_k", "is_tuned"), [(1024, 16, True), (1025, 1, False), (1, 17, False)])
def test_the_tuned_path_takes_up_to_1024_experts_and_top_16(experts, top_k, is_tuned, monkeypatch):
    monkeypatch.setattr("muse_kernels.moe.experts.prepare_planar_experts", lambda *_: None)
    gate_up, down, _ = draw_experts("cpu", experts, 16, 16)[0]
    assert isinstance(prepare_experts(gate_up, down, None, top_k), StreamExperts) == is_tuned


def test_rows_of_zeros_and_of_other_sizes_and_a_ragged_last_tile_are_packed_exactly():
    weights = torch.cat([normal_weights(scale=2**-4), normal_weights(scale=2**-18)[:38]])
    weights[[3, 70]] *= 0  # of both signs
    blocks = packed_blocks(weights)
    assert blocks.words.shape[2] < 1600 and same_bits(rows_of(blocks)[:102], weights)


def test_packing_in_chunks_gives_the_same_bytes(monkeypatch):
    def packed():
        experts = prepare_stream_experts(*draw_experts("cpu", 3, 256, 192)[0])
        converted = nvfp4_from_mxfp4("down", *draw_mxfp4(Draws(0, "cpu"), 2, 40, 256))
        blocks = packed_blocks(torch.cat([normal_weights(seed) for seed in range(3)])[:150])
        return experts.gate_up, experts.down, converted.scales.view(torch.uint8), converted.row_terms, blocks

    at_once = packed()
    monkeypatch.setattr("muse_kernels.hopper.chunks.CHUNK_BYTES", 5000)
    torch.testing.assert_close(packed(), at_once, atol=0, rtol=0)
