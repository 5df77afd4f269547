"""Reads a layer's INT4 experts as vLLM has loaded them from a checkpoint of compressed-tensors, AWQ or GPTQ."""

from collections.abc import Callable
from typing import Any

from muse_kernels.api.int4_packings import from_awq, from_compressed_tensors, from_gptq
from muse_kernels.api.int4_weights import Int4Weight
from muse_kernels.api.serving.experts import int4_obstacle
from muse_kernels.servers.vllm.classes import class_name

QUANTIZATION = "model_executor.layers.quantization"
COMPRESSED_TENSORS = f"{QUANTIZATION}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
COMPRESSED_INT = f"{COMPRESSED_TENSORS}_wna16.CompressedTensorsWNA16MoEMethod"
GPTQ = f"{QUANTIZATION}.auto_gptq.AutoGPTQMoEMethod"


def _parts(layer: Any, matrix: str, *names: str) -> list[Any]:
    return [getattr(layer, f"{matrix}_{name}").data for name in names]


def _compressed(layer: Any, matrix: str) -> Int4Weight:
    codes, scales = _parts(layer, matrix, "weight_packed", "weight_scale")
    zero_points = None if layer.quant_method.symmetric else getattr(layer, f"{matrix}_weight_zero_point").data
    return from_compressed_tensors(codes, scales, zero_points)


def _awq(layer: Any, matrix: str) -> Int4Weight:
    return from_awq(*_parts(layer, matrix, "qweight", "scales", "qzeros"))


def _gptq(layer: Any, matrix: str) -> Int4Weight:
    """vLLM takes only symmetric weights here, so it does not matter which kind of zero points the checkpoint has."""
    codes, scales = _parts(layer, matrix, "qweight", "scales")
    return from_gptq(codes, scales, None)


def _converted(layer: Any, matrix: str) -> Int4Weight:
    """Where Marlin lacks their shape, vLLM has transposed AWQ's or GPTQ's weights and cut the groups to fit a rank."""
    codes, scales = _parts(layer, matrix, "qweight", "scales")
    zero_points = getattr(layer, f"{matrix}_qzeros").data if layer.quant_method.quant_config.has_zp else None
    return from_compressed_tensors(codes, scales, zero_points)


# By the class of the layer's quantization method.
INT4_READERS: dict[str, Callable[[Any, str], Int4Weight]] = {
    COMPRESSED_INT: _compressed,
    f"{QUANTIZATION}.auto_awq.AutoAWQMoEMethod": _awq,
    GPTQ: _gptq,
    f"{QUANTIZATION}.moe_wna16.MoeWNA16Method": _converted,
}
GPTQ_SETTINGS = f"{QUANTIZATION}.auto_gptq.AutoGPTQConfig"  # which refuses zero points and activation ordering


def scheme_obstacle(method: Any) -> str | None:
    """Returns why we cannot serve the settings of one of the methods in `INT4_READERS`, or None."""
    if class_name(method) == COMPRESSED_INT:
        return int4_obstacle(method.num_bits, method.group_size, method.weight_quant.actorder == "group")
    return int4_obstacle(method.quant_config.weight_bits, method.quant_config.group_size, is_reordered=False)
