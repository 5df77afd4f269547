"""Experts as other models have them: MXFP4, biases and a clamped SwiGLU."""

import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

from kernelproof.plugin.checks import compare
from kernelproof.plugin.problem import Draws
from kernelproof.shipped.challenge import nvfp4
from muse_kernels import Int4Experts, Int4Weight, Mxfp4Weight, Nvfp4Experts, Nvfp4Weight, Swiglu
from support.modules import assert_same, draw_nvfp4, draw_routes
from support.odd_shapes import assert_holds

CLAMPED = Swiglu(alpha=1.702, limit=1.5, up_offset=1.0)


def draw_mxfp4(draws, experts, n, k):
    least = 124 - round(k.bit_length() / 2) + draws.integers(-1, 1, experts, n, 1)
    scales = least + draws.integers(0, 4, experts, n, k // 32)
    return Mxfp4Weight(draws.integers(0, 256, experts, n, k // 2, dtype=torch.uint8), scales.to(torch.uint8))


def dense(weight, expert):
    if isinstance(weight, Int4Weight):
        codes = torch.stack([weight.codes[expert] % 16, weight.codes[expert] // 16], dim=2).float()
        zero_points = 8 if weight.zero_points is None else weight.zero_points[expert, ..., None]
        groups = codes.view(*weight.scales.shape[1:], -1)
        return ((groups - zero_points) * weight.scales[expert, ..., None].float()).flatten(1)
    if isinstance(weight, Mxfp4Weight):
        scales = weight.scales[expert].view(torch.float8_e8m0fnu).float()
        return nvfp4.unpack_e2m1(weight.codes[expert]) * scales.repeat_interleave(32, 1)
    halves = weight.global_scales[expert].reshape(-1)
    rows = halves.repeat_interleave(weight.codes.shape[1] // len(halves))
    return nvfp4.dequantize(weight.codes[expert], weight.scales[expert], rows[:, None])


def expected_of(
    x, ids, route_weights, gate_up, down, gate_up_bias=None, down_bias=None, swiglu=None, activation="swiglu"
):
    out, (alpha, limit, up_offset) = torch.zeros_like(x, dtype=torch.float32), swiglu or (1, torch.inf, 0)
    for expert in range(len(down.codes)):
        products = x.float() @ dense(gate_up, expert).T + (0 if gate_up_bias is None else gate_up_bias[expert])
        if activation == "relu2":
            h = products.relu().square()
        else:
            gate, up = products.chunk(2, dim=1)
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
            gelu = F.gelu(gate, approximate="tanh" if activation == "geglu_tanh" else "none")
            h = (gate * (alpha * gate).sigmoid() if activation == "swiglu" else gelu) * (up + up_offset)
        y = h @ dense(down, expert).T
        y += 0 if down_bias is None else down_bias[expert]
        out += ((ids == expert) * route_weights).sum(dim=1, keepdim=True) * y
    return out.to(x.dtype)


def answers(device, width=None):
    """On a GPU, through each tiling of the streaming kernel and through the grouped GEMM."""
    draws, is_gpu = Draws(0, device), device.type == "cuda"
    count, hidden, inner = (8, 2880, 1440) if is_gpu else (2, 96, 64)
    hidden, inner = width or hidden, width or inner
    mx = {"gate_up": draw_mxfp4(draws, count, 2 * inner, hidden), "down": draw_mxfp4(draws, count, hidden, inner)}
    nv = dict(zip(mx, draw_nvfp4(device, count, hidden, inner), strict=True))
    biases = {"gate_up_bias": draws.normal(count, 2 * inner).bfloat16(), "down_bias": draws.normal(count, hidden)}
    far_apart = mx["down"]._replace(scales=mx["down"].scales.clone())
    far_apart.scales[:, ::3, 0] -= 21  # further than E4M3 reaches
    mixed = nv | {"down": far_apart, "down_bias": biases["down_bias"]}
    for weights in (mx | biases | {"swiglu": CLAMPED}, nv | {"swiglu": CLAMPED}, mixed):
        module = Nvfp4Experts(**weights)
        for tokens in (1, 5, 20, 200, 700) if is_gpu else (3,):
            routes = draw_routes(device, tokens, hidden, count + 1, 2)
            assert_holds(compare("output", module(*routes), expected_of(*routes, **weights), 0.008))
        with tempfile.TemporaryDirectory() as folder:
            module.save(Path(folder, "experts"))
            assert_same(Nvfp4Experts.load(Path(folder, "experts"), device), module)


def draw_weights(device, count, hidden, inner, activation="swiglu", has_biases=False):
    gate_up, down = draw_nvfp4(device, count, hidden, inner)
    if activation == "relu2":
        gate_up = Nvfp4Weight(gate_up.codes[:, :inner], gate_up.scales[:, :inner], gate_up.global_scales[:, 0])
    weights, draws = {"gate_up": gate_up, "down": down, "activation": activation}, Draws(0, device)
    if has_biases:
        weights |= {"gate_up_bias": draws.normal(*gate_up.codes.shape[:2]), "down_bias": draws.normal(count, hidden)}
    return weights


def assert_batches_are_right(weights, batches, top_k, others=1):
    """`others` experts are another GPU's. The later calls are replays, and find the scratch memory as it was left."""
    down, is_int4 = weights["down"], isinstance(weights["down"], Int4Weight)
    module, (count, hidden, _) = (Int4Experts if is_int4 else Nvfp4Experts)(**weights, top_k=top_k), down.codes.shape
    for tokens in batches:
        x, *routes = draw_routes(down.codes.device, tokens, hidden, count + others, top_k)
        routes = x.to(down.scales.dtype) if is_int4 else x, *routes
        bound = 0.001 if routes[0].dtype == torch.float16 else 0.008
        assert_holds(compare("output", out := module(*routes), expected_of(*routes, **weights), bound))
        assert all(torch.equal(module(*routes), out) for _ in range(3 * out.is_cuda))


def activations(device):
    for activation in ("geglu", "geglu_tanh", "relu2"):
        assert_batches_are_right(draw_weights(device, 2, 96, 48, activation), [3], top_k=2)
