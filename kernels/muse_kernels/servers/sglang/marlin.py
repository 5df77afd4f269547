"""Any model's NVFP4, MXFP4 or INT4 experts that SGLang would give to Marlin. Our layout takes the place of Marlin's."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from muse_kernels.api.checks import BF16, FP16
from muse_kernels.api.expert_weights import E8M0, ExpertWeights, Mxfp4Weight, Nvfp4Weight, Swiglu
from muse_kernels.api.serving.experts import ServedExperts, shape_obstacle
from muse_kernels.servers.modules import keep_in, modules_named, ours_in
from muse_kernels.servers.obstacles import Obstacle, obstacle_among
from muse_kernels.servers.repacking import MOST_PADDING, repacked
from muse_kernels.servers.sglang.features import feature_obstacle
from muse_kernels.servers.sglang.marlin_int4 import INT4_FORMATS, KERNELS, Int4Format

MATRICES = ("w13", "w2")
MARLIN_TILE = 16  # of K, by which Marlin divides a matrix's second axis
MARLIN_ARGUMENTS = "hidden_states", "w1", "w2", "w1_scale", "w2_scale", "gating_output", "topk_weights", "topk_ids"


class Served(NamedTuple):
    """Kept in the tensor that Marlin is given as its first weight."""

    experts: ServedExperts
    applies_factor: bool  # the model's, on the routed experts. MXFP4's route weights include it already.


def _tensor(layer: Any, *names: str) -> Any:
    """SGLang's quantization methods have several names for the same tensor."""
    return next((found.data for name in names if (found := getattr(layer, name, None)) is not None), None)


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


def _obstacle(layer: Any, dtypes: tuple[torch.dtype, ...], experts: int, hidden: int, inner: int) -> str | None:
    config = layer.moe_runner_config
    if not (config.is_gated and config.activation == "silu"):
        return "they are no SwiGLU experts"
    if config.params_dtype not in dtypes:
        return f"we lack their format with activations of {config.params_dtype}"
    if config.gemm1_alpha is not None and config.gemm1_clamp_limit is None:
        return "their SwiGLU has an alpha but no limit"
    if config.no_combine or config.apply_router_weight_on_input:
        return "the model does not take a weighted sum of their outputs"
    return shape_obstacle(experts, hidden, inner, config.top_k, MOST_PADDING)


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


def _take(layer: Any, read: Callable[[Any], ExpertWeights], obstacle: str | None) -> ServedExperts | None:
    """Keeps the prepared experts in the layer, or else the reason why they are SGLang's."""
    torch.cuda.empty_cache()  # the last layer's originals; carved up for small tensors, they could never be freed
    config = layer.moe_runner_config
    keep_in(layer, held := obstacle or repacked(read(layer)._replace(swiglu=_swiglu(config)), config.top_k))
    return None if isinstance(held, str) else held


def prepare_layer(
    read: Callable[[Any], ExpertWeights], original: Callable[..., None], layer: Any, *rest: Any, **options: Any
) -> None:
    if type(layer).__name__ != "FusedMoE":  # other classes run Marlin in ways of their own
        return original(layer, *rest, **options)
    count, hidden, half_inner = layer.w2_weight.shape
    obstacle = feature_obstacle("marlin", layer.w2_weight.device)
    if not (experts := _take(layer, read, obstacle or _obstacle(layer, (BF16,), count, hidden, 2 * half_inner))):
        return original(layer, *rest, **options)
    _free_originals(layer)
    keep_in(layer.w13_weight, Served(experts, applies_factor=read is not _mxfp4_weights))


def prepare_int4_layer(form: Int4Format, original: Callable[..., None], scheme: Any, layer: Any) -> None:
    if type(layer).__name__ != "FusedMoE":
        return original(scheme, layer)
    if isinstance(ours_in(layer), ServedExperts):  # SGLang may process a layer twice
        return None
    codes = getattr(layer, form.codes)
    sizes = len(codes), layer.hidden_size, layer.intermediate_size_per_partition
    obstacle = feature_obstacle("marlin", codes.device) or form.obstacle(scheme, layer.intermediate_size_per_partition)
    if not (experts := _take(layer, form.read, obstacle or _obstacle(layer, (BF16, FP16), *sizes))):
        return original(scheme, layer)
    for name, parameter in layer.named_parameters(recurse=False):
        if name.startswith(("w13_", "w2_")):  # empty tensors stay, as for FP4
            parameter.data = parameter.data.new_empty(len(codes), layer.hidden_size // MARLIN_TILE, 0)
    layer.workspace = layer.w13_g_idx_sort_indices = layer.w2_g_idx_sort_indices = None  # which SGLang passes on too
    keep_in(codes, Served(experts, applies_factor=True))


def adopt(model: torch.nn.Module) -> Obstacle:
    """The weights were taken while they were loaded."""
    held = [ours_in(layer) for layer in modules_named(model, "FusedMoE")]
    if not any(held):
        return (
            "the model has no NVFP4, MXFP4 or INT4 experts on the Marlin backend (for FP4, --moe-runner-backend marlin)"
        )
    unseen = "they are not NVFP4, MXFP4 or INT4 on the Marlin backend"
    return obstacle_among([None if isinstance(kept, ServedExperts) else kept or unseen for kept in held])


def fused_marlin_moe(original: Callable[..., torch.Tensor], *arguments: Any, **options: Any) -> torch.Tensor:
    """SGLang passes ids that are local already."""
    from sglang.srt.layers import zero_copy_context

    given = dict(zip(MARLIN_ARGUMENTS, arguments, strict=False)) | options
    if not (served := ours_in(given["w1"])):
        return original(*arguments, **options)
    x, route_weights, factor = given["hidden_states"], given["topk_weights"].float(), given["routed_scaling_factor"]
    if not len(x):
        return torch.empty_like(x)
    if served.applies_factor and factor not in (None, 1):
        route_weights = route_weights * factor
    out = served.experts(x, given["topk_ids"], route_weights)
    return out if (destination := zero_copy_context.get_moe_output(x)) is None else destination.copy_(out)


PREPARE = "layers.quantization.marlin_utils_fp4.prepare_moe_{}_layer_for_marlin"
HOOKS = {
    PREPARE.format("mxfp4"): functools.partial(prepare_layer, _mxfp4_weights),
    PREPARE.format("nvfp4"): functools.partial(prepare_layer, _nvfp4_weights),
    **{
        f"{scheme}.process_weights_after_loading": functools.partial(prepare_int4_layer, form)
        for scheme, form in INT4_FORMATS.items()
    },
    "layers.moe.fused_moe_triton.fused_marlin_moe.fused_marlin_moe": fused_marlin_moe,
}
RELIES_ON = ("layers.moe.moe_runner.marlin.fused_experts_none_to_marlin", *INT4_FORMATS, *KERNELS)
