"""SGLang's BF16 products. Muse Spark's matrices are packed in place of the originals, which frees a quarter."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from muse_kernels.api.checks import BF16
from muse_kernels.api.serving.linear import ServedMatrix, is_tuned_for_all_decoding, is_tuned_for_small_batches
from muse_kernels.servers.modules import modules_named
from muse_kernels.servers.sglang import SGLANG
from muse_kernels.servers.switch import COPIES

# By the address of the parameter's data, because SGLang's custom operator may hand over another tensor object.
_PACKED: dict[int, ServedMatrix] = {}


def packed_of(weight: torch.Tensor) -> ServedMatrix | None:
    found = _PACKED.get(weight.data_ptr())
    return found if found and found.shape == weight.shape else None


def is_shared_out(moe: Any) -> bool:
    """From 1.0.1 on, each of four or eight ranks multiplies only its slice of the pooler and the unpooler."""
    from sglang.srt.models import muse_spark

    return moe.tp_size in (4, 8) and hasattr(muse_spark, "glue") and muse_spark.glue.sliced_projection_gpu()


def _muse_spark_matrices(model: torch.nn.Module) -> list[torch.Tensor]:
    """Those whose every reader is hooked, and which are tuned for every batch that decodes."""
    layers = [own for each in modules_named(model, "MuseSpark1xAttention") for own in (each.qkv_proj, each.o_proj)]
    for moe in modules_named(model, "MuseSpark1xMoE"):
        if moe.pre_expert_proj is not None and not is_shared_out(moe):
            layers += moe.pre_expert_proj, moe.post_expert_proj
    return [layer.weight for layer in layers if is_tuned_for_all_decoding(*layer.weight.shape)]


def _plain_matrices(model: torch.nn.Module) -> list[torch.Tensor]:
    from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod

    layers = (own for own in model.modules() if type(getattr(own, "quant_method", None)) is UnquantizedLinearMethod)
    weights: list[Any] = [layer.weight for layer in layers]
    return [weight for weight in weights if weight.dim() == 2 and is_tuned_for_small_batches(*weight.shape)]


def _pack(parameter: torch.Tensor, keeps_rows: bool) -> None:
    matrix = ServedMatrix(parameter.data, keep_rows=keeps_rows)
    parameter.data = matrix.stand_in  # without rows it is not contiguous, which SGLang's sliced products decline
    _PACKED[parameter.data_ptr()] = matrix
    weakref.finalize(parameter, _PACKED.pop, parameter.data_ptr(), None)


def adopt(model: torch.nn.Module) -> str | None:
    keeps_rows = COPIES in SGLANG.words()
    matrices = _muse_spark_matrices(model) + (_plain_matrices(model) if keeps_rows else [])
    matrices = [weight for weight in matrices if weight.dtype == BF16 and weight.is_contiguous()]
    for parameter in matrices:
        if not packed_of(parameter):
            _pack(parameter, keeps_rows)
    if matrices:
        return None
    return "no BF16 matrix has a tuned shape" + (
        "" if keeps_rows else f", and other models than Muse Spark need {COPIES}"
    )


def _packed_for(x: Any, weight: torch.Tensor, has_terms: bool) -> ServedMatrix | None:
    """Muse Spark's own calls always fit. With `copies`, the rest of another model's go to its own rows."""
    fits = not (has_terms or torch.compiler.is_compiling()) and isinstance(x, torch.Tensor) and x.dtype == BF16
    return packed_of(weight) if fits and x.numel() else None


def dispatch(
    original: Callable[..., torch.Tensor],
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    addend: torch.Tensor | None = None,
) -> torch.Tensor:
    packed = _packed_for(x, weight, bias is not None or addend is not None)
    return packed(x) if packed else original(x, weight, bias, addend)


def apply(
    original: Callable[..., torch.Tensor], method: Any, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """On an H200 a linear layer goes straight to `F.linear`, and not through the dispatch above."""
    packed = _packed_for(x, layer.weight, bias is not None)
    return packed(x) if packed else original(method, layer, x, bias)


HOOKS = {
    "layers.quantization.unquant._bf16_gemm_dispatch_impl": dispatch,
    "layers.quantization.unquant.UnquantizedLinearMethod.apply": apply,
}
# They read the matrices whose originals we free.
RELIES_ON = ("models.muse_spark.MuseSpark1xAttention.forward", "models.muse_spark.MuseSpark1xMoE")
