"""Any model's NVFP4 or MXFP4 experts that SGLang would give to Marlin. Our layout takes the place of Marlin's."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from muse_kernels.api.checks import BF16
from muse_kernels.api.expert_weights import E8M0, ExpertWeights, Mxfp4Weight, Nvfp4Weight, Swiglu
from muse_kernels.api.serving.experts import ServedExperts, shape_obstacle
from muse_kernels.servers.modules import keep_in, modules_named, ours_in
from muse_kernels.servers.obstacles import Obstacle, obstacle_among
from muse_kernels.servers.repacking import MOST_PADDING, repacked
from muse_kernels.servers.sglang.features import feature_obstacle

MATRICES = ("w13", "w2")
MARLIN_TILE = 16  # of K, by which Marlin divides a matrix's second axis


def _tensor(layer: Any, *names: str) -> Any:
    """SGLang's quantization methods have several names for the same tensor."""
    return next((own.data for name in names if (own := getattr(layer, name, None)) is not None), None)


def _swiglu(config: Any) -> Swiglu:
    if config.gemm1_alpha is None:
        return Swiglu(limit=max(float(config.swiglu_limit or 0), 0.0))
    return Swiglu(float(config.gemm1_alpha), float(config.gemm1_clamp_limit), up_offset=1.0)


def _mxfp4_weights(layer: Any) -> ExpertWeights:
    def matrix(name: str) -> Mxfp4Weight:
        scales = _tensor(layer, f"{name}_weight_scale", f"{name}_weight_scale_inv")
        scales = scales.to(E8M0) if scales.is_floating_point() else scales
        return Mxfp4Weight(_tensor(layer, f"{name}_weight").view(torch.uint8), scales.view(torch.uint8))

    gate_up_bias, down_bias = (_tensor(layer, f"{name}_weight_bias", f"{name}_bias") for name in MATRICES)
    return ExpertWeights(matrix("w13"), matrix("w2"), gate_up_bias, down_bias)


def _nvfp4_weights(layer: Any) -> ExpertWeights:
    """Without biases, which SGLang never passes to Marlin with this format."""
    parts = "weight", "weight_scale", "weight_scale_2"
    gate_up, down = (Nvfp4Weight(*(_tensor(layer, f"{name}_{part}") for part in parts)) for name in MATRICES)
    return ExpertWeights(gate_up, down)


def _obstacle(layer: Any) -> str | None:
    config, (experts, hidden, half_inner) = layer.moe_runner_config, layer.w2_weight.shape
    if not (config.is_gated and config.activation == "silu" and config.params_dtype == BF16):
        return "they are no SwiGLU experts with BF16 activations"
    if config.gemm1_alpha is not None and config.gemm1_clamp_limit is None:
        return "their SwiGLU has an alpha but no limit"
    if config.no_combine or config.apply_router_weight_on_input:
        return "the model does not take a weighted sum of their outputs"
    return shape_obstacle(experts, hidden, 2 * half_inner, config.top_k, MOST_PADDING)


def _free_originals(layer: Any) -> None:
    """Empty tensors stay, since SGLang passes them on, and reads the hidden size from the first as Marlin has it."""
    experts, hidden, _ = layer.w2_weight.shape
    for name in MATRICES:
        scales = _tensor(layer, f"{name}_weight_scale", f"{name}_weight_scale_inv")
        if hasattr(layer, f"{name}_weight_scale_inv"):
            delattr(layer, f"{name}_weight_scale_inv")
        for part in ("weight", "weight_scale"):
            empty = scales.new_empty(experts, hidden // MARLIN_TILE, 0)
            setattr(layer, f"{name}_{part}", torch.nn.Parameter(empty, requires_grad=False))


def prepare_layer(
    read: Callable[[Any], ExpertWeights], original: Callable[..., None], layer: Any, *rest: Any, **options: Any
) -> None:
    """Keeps the prepared experts in the layer, or else the reason why they are SGLang's."""
    if type(layer).__name__ != "FusedMoE":  # other classes run Marlin in ways of their own
        return original(layer, *rest, **options)
    obstacle = feature_obstacle("marlin", layer.w2_weight.device) or _obstacle(layer)
    torch.cuda.empty_cache()  # the last layer's originals; carved up for small tensors, they could never be freed
    config = layer.moe_runner_config
    keep_in(layer, held := obstacle or repacked(read(layer)._replace(swiglu=_swiglu(config)), config.top_k))
    if isinstance(held, str):
        return original(layer, *rest, **options)
    _free_originals(layer)
    keep_in(layer.w13_weight, held)


def adopt(model: torch.nn.Module) -> Obstacle:
    """The weights were taken while they were loaded."""
    held = [ours_in(layer) for layer in modules_named(model, "FusedMoE")]
    if not any(held):
        return "the model has no NVFP4 or MXFP4 experts on the Marlin backend (--moe-runner-backend marlin)"
    unseen = "they are not NVFP4 or MXFP4 on the Marlin backend"
    return obstacle_among([None if isinstance(kept, ServedExperts) else kept or unseen for kept in held])


def fused_marlin_moe(original: Callable[..., torch.Tensor], *arguments: Any, **given: Any) -> torch.Tensor:
    """SGLang's runner passes everything by name, with ids that are local already."""
    from sglang.srt.layers import zero_copy_context

    if "w1" not in given or not (experts := ours_in(given["w1"])):
        return original(*arguments, **given)
    x, route_weights, factor = given["hidden_states"], given["topk_weights"].float(), given["routed_scaling_factor"]
    if not len(x):
        return torch.empty_like(x)
    if given["w1_global_scale"] is not None and factor not in (None, 1):  # MXFP4's route weights include it
        route_weights = route_weights * factor
    out = experts(x, given["topk_ids"], route_weights)
    return out if (destination := zero_copy_context.get_moe_output(x)) is None else destination.copy_(out)


PREPARE = "layers.quantization.marlin_utils_fp4.prepare_moe_{}_layer_for_marlin"
HOOKS = {
    PREPARE.format("mxfp4"): functools.partial(prepare_layer, _mxfp4_weights),
    PREPARE.format("nvfp4"): functools.partial(prepare_layer, _nvfp4_weights),
    "layers.moe.fused_moe_triton.fused_marlin_moe.fused_marlin_moe": fused_marlin_moe,
}
RELIES_ON = ("layers.moe.moe_runner.marlin.fused_experts_none_to_marlin",)
