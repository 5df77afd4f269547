"""SGLang's BF16 products. Muse Spark's matrices are packed in place of the originals, which frees a quarter.

Where each rank multiplies a slice of the pooler and the unpooler, its slices are packed too. A prefill reads the whole.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from muse_kernels.api.checks import BF16
from muse_kernels.api.serving.linear import ServedMatrix, is_tuned_for_all_decoding, is_tuned_for_small_batches
from muse_kernels.servers.modules import modules_named
from muse_kernels.servers.sglang import SGLANG
from muse_kernels.servers.switch import COPIES

# By the address and shape of the parameter's data or its slice, because SGLang hands over other tensor objects.
_PACKED: dict[tuple[int, torch.Size], ServedMatrix] = {}
_SLICED = weakref.WeakSet[ServedMatrix]()  # the whole matrices whose slice for this rank is packed too


def packed_of(weight: torch.Tensor) -> ServedMatrix | None:
    return _PACKED.get((weight.data_ptr(), weight.shape))


def is_shared_out(moe: Any) -> bool:
    """From 1.0.1 on, each of four or eight ranks multiplies only its slice of the pooler and the unpooler."""
    from sglang.srt.models import muse_spark

    return moe.tp_size in (4, 8) and hasattr(muse_spark, "glue") and muse_spark.glue.sliced_projection_gpu()


def _own_slice(weight: torch.Tensor, workspace: Any) -> torch.Tensor:
    """The rows that SGLang's `gemm_local` takes. `workspace` is that of its collectives."""
    rows = len(weight) // workspace.world_size
    return weight[workspace.rank * rows : (workspace.rank + 1) * rows]


def _poolers(moes: list[Any]) -> list[Any]:
    """Returns the pooler and the unpooler of each block that has them."""
    return [own for moe in moes if moe.pre_expert_proj for own in (moe.pre_expert_proj, moe.post_expert_proj)]


def _slicing_workspaces(model: torch.nn.Module) -> dict[torch.Tensor, Any]:
    """By each matrix that SGLang will slice. It gathers the slices' products by multicast, which some machines lack."""
    moes = list(filter(is_shared_out, modules_named(model, "MuseSpark1xMoE")))
    if not moes:
        return {}
    from sglang.srt.models.muse_spark import muse_workspace

    workspace = muse_workspace()
    return {layer.weight: workspace for layer in _poolers(moes)} if workspace and workspace.has_multicast else {}


def _muse_spark_matrices(model: torch.nn.Module) -> list[torch.Tensor]:
    """Those whose every reader is hooked, and which are tuned for every batch that decodes."""
    layers = [own for each in modules_named(model, "MuseSpark1xAttention") for own in (each.qkv_proj, each.o_proj)]
    layers += _poolers(modules_named(model, "MuseSpark1xMoE"))
    return [layer.weight for layer in layers if is_tuned_for_all_decoding(*layer.weight.shape)]


def _plain_matrices(model: torch.nn.Module) -> list[torch.Tensor]:
    from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod

    layers = (own for own in model.modules() if type(getattr(own, "quant_method", None)) is UnquantizedLinearMethod)
    weights: list[Any] = [layer.weight for layer in layers]
    return [weight for weight in weights if weight.dim() == 2 and is_tuned_for_small_batches(*weight.shape)]


def _keep(parameter: torch.Tensor, view: torch.Tensor, matrix: ServedMatrix) -> None:
    _PACKED[key := (view.data_ptr(), view.shape)] = matrix
    weakref.finalize(parameter, _PACKED.pop, key, None)


def _pack(parameter: torch.Tensor, keeps_rows: bool, slicing_workspace: Any) -> None:
    original = parameter.data
    whole = ServedMatrix(original, keep_rows=keeps_rows)
    parameter.data = whole.stand_in
    _keep(parameter, parameter.data, whole)
    if slicing_workspace:
        sliced = ServedMatrix(_own_slice(original, slicing_workspace), keep_rows=keeps_rows)
        _keep(parameter, _own_slice(parameter.data, slicing_workspace), sliced)
        _SLICED.add(whole)


def adopt(model: torch.nn.Module) -> str | None:
    keeps_rows = COPIES in SGLANG.words()
    matrices = _muse_spark_matrices(model) + (_plain_matrices(model) if keeps_rows else [])
    matrices = [weight for weight in matrices if weight.dtype == BF16 and weight.is_contiguous()]
    workspaces = _slicing_workspaces(model)
    for parameter in matrices:
        if not packed_of(parameter):
            _pack(parameter, keeps_rows, workspaces.get(parameter))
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


def can_slice(original: Callable[..., bool], workspace: Any, x: torch.Tensor, weight: torch.Tensor) -> bool:
    """SGLang slices only a contiguous matrix, and our stand-in is none. So it is told of one if we have the slice."""
    if packed_of(weight) in _SLICED:
        weight = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
    return original(workspace, x, weight)


HOOKS = {
    "models.muse_spark.gemm_ag_supported": can_slice,
    "layers.quantization.unquant._bf16_gemm_dispatch_impl": dispatch,
    "layers.quantization.unquant.UnquantizedLinearMethod.apply": apply,
}
# They read the matrices whose originals we free.
RELIES_ON = (
    "models.muse_spark.MuseSpark1xAttention.forward",
    "models.muse_spark.MuseSpark1xMoE",
    "sglang.kernels.ops.communication.muse_spark_all_gather.gemm_ag_supported",
    "layers.communication.muse_spark_gemm_ag.gemm_ag",
    "layers.communication.muse_spark_gemm_ag.gemm_local",
    "layers.muse_spark.fused.glue.sliced_prefill_projection",
    "layers.muse_spark.fused.glue.reduce_scatter_projection",
)
