"""gpt-oss's experts by Triton's own `triton_kernels`, in the release that `sglang-kernel` ships.

A server sorts the routes as part of its router, in several launches. Here one launch does, so as not to slow it.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelproof.plugin.problem import Baseline, Data, Weights
from kernelproof.shipped.fp4_experts.cases import Model
from kernelproof.shipped.fp4_experts.inputs import E8M0_BIAS

PEER = Baseline(name="triton_kernels", version="3.6")
WARPS = 8  # as SGLang lays the scales out
STEP_SCALES = 4  # of a row, which the kernel loads unmasked


class PeerMatrix(NamedTuple):
    codes: Any
    precision: Any  # with the scales
    bias: torch.Tensor


def _swizzled(codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor) -> PeerMatrix:
    from triton_kernels.matmul_ogs import PrecisionConfig
    from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details.layout import HopperMXScaleLayout, HopperMXValueLayout

    scales = F.pad(scales, (0, -scales.shape[2] % STEP_SCALES), value=E8M0_BIAS)
    laid_codes = convert_layout(wrap_torch_tensor(codes.mT, dtype=FP4), HopperMXValueLayout, mx_axis=1)
    laid_scales = convert_layout(wrap_torch_tensor(scales.mT), HopperMXScaleLayout, mx_axis=1, num_warps=WARPS)
    return PeerMatrix(laid_codes, PrecisionConfig(weight_scale=laid_scales), bias.float())


def peer_matrices(weights: Weights, name: str) -> tuple[PeerMatrix, PeerMatrix]:
    """Its SwiGLU takes each channel's gate and up projection from adjacent rows."""
    gate_up, down = ([weights[f"{name}.{matrix}{part}"] for part in ("", "_sf", "_bias")] for matrix in ("w13", "w2"))
    return _swizzled(*(torch.stack(part.chunk(2, dim=1), dim=2).flatten(1, 2) for part in gate_up)), _swizzled(*down)


@triton.jit
def _sort_routes_kernel(
    ids: tl.tensor,
    route_weights: tl.tensor,
    by_expert: tl.tensor,
    places: tl.tensor,
    sorted_weights: tl.tensor,
    counts: tl.tensor,
    ROUTES: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    """Another GPU's routes come last, and have -1 in both `by_expert` and `places`."""
    SIZE: tl.constexpr = triton.next_power_of_2(ROUTES)
    place = tl.arange(0, SIZE)
    expert = tl.load(ids + place, place < ROUTES, -1)
    keys = tl.sort(tl.where(expert >= 0, expert, EXPERTS) * SIZE + place)
    route, is_local = keys % SIZE, keys < EXPERTS * SIZE
    tl.store(by_expert + place, tl.where(is_local, route, -1), place < ROUTES)
    tl.store(places + route, tl.where(is_local, place, -1), place < ROUTES)
    tl.store(sorted_weights + place, tl.load(route_weights + route, is_local, 0.0), place < ROUTES)
    tl.store(counts + tl.arange(0, EXPERTS), tl.sum((tl.arange(0, EXPERTS)[:, None] == expert).to(tl.int32), 1))


def peer_experts(gate_up: PeerMatrix, down: PeerMatrix, model: Model, data: Data) -> torch.Tensor:
    from triton_kernels import matmul_ogs as ogs
    from triton_kernels.swiglu import swiglu_fn
    from triton_kernels.tensor import make_ragged_tensor_metadata

    ids, config, experts = data["topk_ids"], data["config"], model.local_experts
    by_expert, places, counts = (ids.new_empty(size) for size in (ids.numel(), ids.numel(), experts))
    route_weights = ids.new_empty(ids.numel(), dtype=torch.float32)
    _sort_routes_kernel[(1,)](ids, data["topk_weights"], by_expert, places, route_weights, counts, ids.numel(), experts)
    tiles, usual = make_ragged_tensor_metadata(counts, ids.numel()), max(1, ids.numel() // model.experts)
    routing = ogs.RoutingData(route_weights, counts, experts, model.top_k, tiles, expected_tokens_per_expt=usual)

    swiglu = ogs.FnSpecs("swiglu", swiglu_fn, ("alpha", "limit"), reduction_n=2)
    activations = ogs.matmul_ogs(
        *(data["hidden_states"], gate_up.codes, gate_up.bias, routing),
        gather_indx=ogs.GatherIndx(src_indx=by_expert, dst_indx=places),
        precision_config=gate_up.precision,
        fused_activation=ogs.FusedActivation(swiglu, (config["alpha"], config["limit"])),
    )
    return ogs.matmul_ogs(
        *(activations, down.codes, down.bias, routing),
        scatter_indx=ogs.ScatterIndx(src_indx=places, dst_indx=by_expert),
        precision_config=down.precision,
        gammas=route_weights,
    )
