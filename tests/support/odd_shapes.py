"""The general paths at shapes that no board lists."""

import torch

from kernelproof.plugin.checks import compare
from kernelproof.plugin.problem import Draws
from kernelproof.shipped.challenge import nvfp4
from kernelproof.shipped.muse_attention_decode import inputs as attention_inputs
from kernelproof.shipped.muse_attention_decode import reference as attention_reference
from kernelproof.shipped.muse_moe_w4a16.reference import Experts
from muse_kernels.attention.general import general_attention
from muse_kernels.attention.heuristics import attention_tiling
from muse_kernels.attention.problem import attention_arguments
from muse_kernels.moe.general import general_experts, prepare_planar_experts
from muse_kernels.moe.heuristics import expert_tiling
from muse_kernels.moe.problem import PostNorm, Routes, expert_matrices
from muse_kernels.projections.general import LinearTiling, general_linear
from muse_kernels.projections.linear import prepare_linear


def assert_holds(checks):
    assert all(check.holds for check in checks), [str(check) for check in checks if not check.holds]


def draw_experts(device, experts, hidden, inner, scales="board"):
    """`scales` are the board's, "octaves" apart, or "any" that E4M3 has and that are not negative."""
    draws, weights = Draws(1, device), {}
    for name, shape in (("w13", (experts, 2 * inner, hidden)), ("w2", (experts, hidden, inner))):
        codes, block_scales, global_scales = nvfp4.random_weights(shape, draws.generator)
        if scales == "any":
            block_scales = draws.integers(0, 127, *block_scales.shape, dtype=torch.uint8).view(block_scales.dtype)
        if scales == "octaves":
            octaves = draws.integers(1, 16, *block_scales.shape, dtype=torch.uint8)
            block_scales = (8 * octaves + 3).view(block_scales.dtype)
        weights |= {name: codes, f"{name}_sf": block_scales, f"{name}_gs": global_scales * draws.normal(experts).exp()}
    post_norm = (0.1 * draws.normal(hidden)).bfloat16()
    matrices = (expert_matrices(weights, name, experts) for name in ("w13", "w2"))
    firsts = range(0, experts, 32)  # the board's reference takes that many
    banks = {first: Experts({name: own[first:] for name, own in weights.items()}, post_norm) for first in firsts}

    def reference(x, ids, route_weights):
        return sum(
            bank(x, torch.where((ids >= first) & (ids < experts), ids - first, 32), route_weights)
            for first, bank in banks.items()
        )

    return (*matrices, PostNorm(1 + post_norm.float(), hidden)), reference


def draw_routes(device, tokens, hidden, experts, among, top_k=8):
    """Ids from `experts` on are made another GPU's."""
    draws = Draws(tokens, device)
    weights, ids = draws.uniform(tokens, among).topk(top_k)
    ids = torch.where(ids < experts, ids, ids + 32)
    return draws.normal(tokens, hidden).bfloat16(), Routes(ids.int(), weights / weights.sum(dim=1, keepdim=True))


def projections(device):
    draws = Draws(0, device)
    for dtype, tolerance in ((torch.bfloat16, 3e-3), (torch.float32, 2e-5)):
        x, weight = draws.normal(19, 208).bfloat16(), draws.normal(75, 208).to(dtype)
        out = general_linear(x, prepare_linear(weight).rows, LinearTiling(54, 16, 32, stages=2))
        assert_holds(compare("output", out, (x.double() @ weight.double().T).to(dtype), tolerance))


def attention(device):
    params = {"batch": 2, "ctx": 150, "heads": "tp8", "layer": "sliding", "q_len": 11, "spread": "mixed", "page": 16}
    data = attention_inputs.make_inputs(device, 0, **params)
    data["config"]["window"] = 100
    context = attention_reference.Context.gather(data)
    out = general_attention(data["qkv"], *attention_arguments(data), attention_tiling(2, 11, 2, 100, 8, 64))
    assert_holds(attention_reference.check(data, context, data, out))


def experts(device):
    weights, reference = draw_experts(device, 3, 512, 1024, scales="any")
    x, routes = draw_routes(device, 21, 512, 3, among=9)
    out = general_experts(x, routes, prepare_planar_experts(*weights), expert_tiling(len(x)))
    assert_holds(compare("output", out, reference(x, *routes).bfloat16(), 0.008))
