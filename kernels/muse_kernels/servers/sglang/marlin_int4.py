"""Reads a layer's INT4 experts as SGLang has loaded them, before it repacks them for Marlin."""

from collections.abc import Callable
from typing import Any, NamedTuple

from muse_kernels.api.expert_weights import ExpertWeights
from muse_kernels.api.int4_packings import from_awq, from_gptq
from muse_kernels.api.serving.experts import int4_obstacle


def _compressed_weights(layer: Any) -> ExpertWeights:
    """SGLang has transposed them into GPTQ's form."""
    gate_up = from_gptq(layer.w13_weight_packed.data, layer.w13_weight_scale.data, None)
    return ExpertWeights(gate_up, from_gptq(layer.w2_weight_packed.data, layer.w2_weight_scale.data, None))


def _awq_weights(layer: Any) -> ExpertWeights:
    gate_up = from_awq(layer.w13_qweight.data, layer.w13_scales.data, layer.w13_qzeros.data)
    return ExpertWeights(gate_up, from_awq(layer.w2_qweight.data, layer.w2_scales.data, layer.w2_qzeros.data))


def _gptq_weights(layer: Any) -> ExpertWeights:
    """SGLang gives Marlin only symmetric ones."""
    gate_up = from_gptq(layer.w13_qweight.data, layer.w13_scales.data, None)
    return ExpertWeights(gate_up, from_gptq(layer.w2_qweight.data, layer.w2_scales.data, None))


def _settings_obstacle(inner: int, bits: int, group: int | None, is_reordered: bool) -> str | None:
    if inner % max(group or 1, 1):  # SGLang may not notice, and then gives the rank too few scales
        return f"a rank's inner width of {inner} cuts a group of {group}"
    return int4_obstacle(bits, group, is_reordered)


def _compressed_obstacle(scheme: Any, inner: int) -> str | None:
    if not scheme.sym:  # SGLang expects them in another layout than compressed-tensors writes
        return "they have zero points in compressed-tensors' format"
    if scheme.moe_runner_config.gemm1_alpha is not None:
        return "SGLang leaves out their SwiGLU's alpha in this format"
    return _settings_obstacle(inner, scheme.num_bits, scheme.group_size, scheme.actorder in ("group", "dynamic"))


def _awq_or_gptq_obstacle(scheme: Any, inner: int) -> str | None:
    config = scheme.quant_config
    return _settings_obstacle(inner, config.weight_bits, config.group_size, getattr(config, "desc_act", False))


class Int4Format(NamedTuple):
    read: Callable[[Any], ExpertWeights]  # from the layer
    obstacle: Callable[[Any, int], str | None]  # from its scheme and this rank's inner width
    codes: str  # the name of the tensor by which Marlin's call shows whose it is


# By the class of the layer's scheme.
INT4_FORMATS = {
    "layers.quantization.compressed_tensors.schemes.compressed_tensors_wNa16_moe.CompressedTensorsWNA16MoE": Int4Format(
        _compressed_weights, _compressed_obstacle, "w13_weight_packed"
    ),
    "layers.quantization.awq.schemes.awq_moe.AWQMoEScheme": Int4Format(
        _awq_weights, _awq_or_gptq_obstacle, "w13_qweight"
    ),
    "layers.quantization.gptq.schemes.gptq_moe.GPTQMarlinMoEScheme": Int4Format(
        _gptq_weights, _awq_or_gptq_obstacle, "w13_qweight"
    ),
}
KERNELS = (
    "hardware_backend.gpu.quantization.awq_kernels.AWQMoEKernel",
    "hardware_backend.gpu.quantization.gptq_kernels.GPTQMarlinMoEKernel",
)
