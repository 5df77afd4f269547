"""Reads a layer's 4-bit experts as vLLM has loaded them, before it repacks them for a kernel of its own."""

from collections.abc import Callable
from typing import Any

import torch

from muse_kernels.api.checkpoints.config import GPT_OSS_SWIGLU
from muse_kernels.api.checks import BF16, FP16
from muse_kernels.api.expert_weights import ExpertWeights, Mxfp4Weight, Nvfp4Weight, Swiglu, Weight, gate_rows_first
from muse_kernels.servers.vllm.classes import class_name
from muse_kernels.servers.vllm.int4_formats import COMPRESSED_TENSORS, GPTQ, INT4_READERS, QUANTIZATION, scheme_obstacle

MATRICES = ("w13", "w2")
GPT_OSS = f"{QUANTIZATION}.mxfp4.GptOssMxfp4MoEMethod"
OTHER_ACTIVATIONS = {"gelu": "geglu", "gelu_tanh": "geglu_tanh", "relu2_no_mul": "relu2"}


def _codes(layer: Any, matrix: str) -> torch.Tensor:
    packed = getattr(layer, f"{matrix}_weight_packed", None)
    return (getattr(layer, f"{matrix}_weight") if packed is None else packed).data


def _nvfp4(layer: Any, matrix: str, global_scales: torch.Tensor) -> Nvfp4Weight:
    """Experts without a gate have their single global scale in a column too."""
    return Nvfp4Weight(_codes(layer, matrix), getattr(layer, f"{matrix}_weight_scale").data, global_scales.squeeze(1))


def _modelopt_nvfp4(layer: Any, matrix: str) -> Nvfp4Weight:
    return _nvfp4(layer, matrix, getattr(layer, f"{matrix}_weight_scale_2").data.view(layer.local_num_experts, -1))


def _compressed_nvfp4(layer: Any, matrix: str) -> Nvfp4Weight:
    divisors = getattr(layer, f"{matrix}_weight_global_scale").data
    return _nvfp4(layer, matrix, 1 / divisors.view(layer.local_num_experts, -1))


def _mxfp4(layer: Any, matrix: str) -> Mxfp4Weight:
    return Mxfp4Weight(_codes(layer, matrix), getattr(layer, f"{matrix}_weight_scale").data)


# By the class of the layer's quantization method.
READERS: dict[str, Callable[[Any, str], Weight]] = {
    f"{QUANTIZATION}.modelopt.ModelOptNvFp4FusedMoE": _modelopt_nvfp4,
    f"{COMPRESSED_TENSORS}_w4a4_nvfp4.CompressedTensorsW4A4Nvfp4MoEMethod": _compressed_nvfp4,
    f"{COMPRESSED_TENSORS}_w4a4_mxfp4.CompressedTensorsW4A4Mxfp4MoEMethod": _mxfp4,
    f"{QUANTIZATION}.mxfp4.PackedMxfp4MoEMethod": _mxfp4,
    f"{QUANTIZATION}.mxfp4.Mxfp4MoEMethod": _mxfp4,
    GPT_OSS: _mxfp4,
    **INT4_READERS,
}


def _activation(layer: Any) -> dict[str, Any] | None:
    """Its fields of `ExpertWeights`. None if we lack it, or if vLLM's own kernels differ on what its numbers mean."""
    config, name = layer.moe_config, layer.activation.value
    if class_name(layer.quant_method) == GPT_OSS:  # vLLM takes these numbers whatever the configuration says
        return {"swiglu": GPT_OSS_SWIGLU} if name == "swigluoai" else None
    alpha = 1.0 if config.swiglu_alpha is None else float(config.swiglu_alpha)
    swiglu = Swiglu(alpha, float(config.swiglu_limit or 0), float(config.swiglu_beta or 0))
    if name == "swigluoai_uninterleave" or (name == "silu" and swiglu == Swiglu(limit=swiglu.limit)):
        return {"swiglu": swiglu} if swiglu.limit >= 0 else None
    return {"activation": OTHER_ACTIVATIONS[name]} if name in OTHER_ACTIVATIONS and swiglu == Swiglu() else None


def format_obstacle(layer: Any) -> str | None:
    if class_name(layer.quant_method) not in READERS:
        return f"their format is that of {type(layer.quant_method).__name__}"
    is_int4 = class_name(layer.quant_method) in INT4_READERS
    if is_int4 and (obstacle := scheme_obstacle(layer.quant_method)):
        return obstacle
    if layer.moe_config.in_dtype not in ((BF16, FP16) if is_int4 else (BF16,)):
        return f"their activations are not {'BF16 or FP16' if is_int4 else 'BF16'}"
    if _activation(layer) is None:
        return f"we lack their form of the activation {layer.activation.value}"
    if layer.moe_config.has_bias and not hasattr(layer, "w13_bias"):
        return "vLLM does not load their biases in this format"
    return None


def _bias(layer: Any, name: str) -> torch.Tensor | None:
    """GPTQ's method has room for biases even if the model has none."""
    is_unused = class_name(layer.quant_method) == GPTQ and name not in layer._loaded_expert_biases
    return None if is_unused else getattr(layer, name, None)


def weights_of(layer: Any) -> ExpertWeights:
    """For a layer that has no `format_obstacle`."""
    gate_up, down = (READERS[class_name(layer.quant_method)](layer, matrix) for matrix in MATRICES)
    gate_up_bias, down_bias = (_bias(layer, f"{matrix}_bias") for matrix in MATRICES)
    if class_name(layer.quant_method) == GPT_OSS:
        gate_up = Mxfp4Weight(gate_rows_first(gate_up.codes), gate_rows_first(gate_up.scales))
        gate_up_bias = None if gate_up_bias is None else gate_rows_first(gate_up_bias)
    return ExpertWeights(gate_up, down, gate_up_bias, down_bias, **_activation(layer) or {})
