"""SGLang's BF16 products. The matrices are packed in place of the originals, which frees a quarter.

Where each rank multiplies a slice of the pooler and the unpooler, its slices are packed too. A prefill reads the whole.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from muse_kernels.api.checks import BF16
from muse_kernels.api.serving.linear import ServedMatrix, is_tuned_for_all_decoding, is_tuned_for_small_batches
from muse_kernels.servers.modules import dotted_name, modules_named
from muse_kernels.servers.sglang import SGLANG
from muse_kernels.servers.switch import COPIES

# The blocks that only call their matrices. Fused kernels read those of SGLang's feed-forward blocks directly.
ATTENTION_BLOCKS = tuple(
    f"sglang.srt.models.{name}Attention"
    for name in (
        *("glm4_moe.Glm4Moe", "gpt_oss.GptOss", "granitemoe.GraniteMoe", "llama.Llama", "mixtral.Mixtral"),
        *("muse_spark.MuseSpark1x", "qwen3.Qwen3", "qwen3_moe.Qwen3Moe"),
    )
)
UNQUANTIZED = "sglang.srt.layers.quantization.unquant.UnquantizedLinearMethod"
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
    """Returns the rows that SGLang's `gemm_local` takes. `workspace` is that of its collectives."""
    rows = len(weight) // workspace.world_size
    return weight[workspace.rank * rows : (workspace.rank + 1) * rows]


def _poolers(moes: list[Any]) -> list[Any]:
    """Returns the pooler and the unpooler of each block that has them."""
    return [layer for moe in moes if moe.pre_expert_proj for layer in (moe.pre_expert_proj, moe.post_expert_proj)]


def _slicing_workspaces(model: torch.nn.Module) -> dict[torch.Tensor, Any]:
    """Maps each matrix that SGLang will slice to its workspace. Slicing needs multicast, which some machines lack."""
    moes = list(filter(is_shared_out, modules_named(model, "MuseSpark1xMoE")))
    if not moes:
        return {}
    from sglang.srt.models.muse_spark import muse_workspace

    workspace = muse_workspace()
    return {layer.weight: workspace for layer in _poolers(moes)} if workspace and workspace.has_multicast else {}


def _unquantized(layers: Iterable[Any]) -> list[Any]:
    return [layer for layer in layers if dotted_name(getattr(layer, "quant_method", None)) == UNQUANTIZED]


def _tuned_matrices(layers: list[Any], is_tuned: Callable[[int, int], bool]) -> list[torch.Tensor]:
    weights = [layer.weight for layer in layers if layer.weight.dtype == BF16 and layer.weight.is_contiguous()]
    return [weight for weight in weights if weight.dim() == 2 and is_tuned(*weight.shape)]


def _layers_with_hooked_readers(model: torch.nn.Module) -> list[Any]:
    blocks = [module for module in model.modules() if dotted_name(module) in ATTENTION_BLOCKS]
    layers = _unquantized(layer for block in blocks for layer in (block.qkv_proj, block.o_proj))
    return layers + _poolers(modules_named(model, "MuseSpark1xMoE"))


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
    layers = _layers_with_hooked_readers(model)
    if keeps_rows := COPIES in SGLANG.words():
        matrices = _tuned_matrices(layers + _unquantized(model.modules()), is_tuned_for_small_batches)
    elif layers:
        matrices = _tuned_matrices(layers, is_tuned_for_all_decoding)
    else:
        return f"we know of no BF16 matrix that can be freed, so it needs {COPIES}"
    workspaces = _slicing_workspaces(model)
    for parameter in matrices:
        if not packed_of(parameter):
            _pack(parameter, keeps_rows, workspaces.get(parameter))
    return None if matrices else "no BF16 matrix has a tuned shape"


def _packed_for(x: Any, weight: torch.Tensor) -> ServedMatrix | None:
    """A call on a freed matrix always fits, unless it is empty. With `copies`, any other goes to the original rows."""
    fits = not torch.compiler.is_compiling() and isinstance(x, torch.Tensor) and x.dtype == BF16
    return packed_of(weight) if fits and x.numel() else None


def dispatch(
    original: Callable[..., torch.Tensor],
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    addend: torch.Tensor | None = None,
) -> torch.Tensor:
    if not (packed := _packed_for(x, weight)):
        return original(x, weight, bias, addend)
    return packed(x, bias) if addend is None else packed(x, bias).add_(addend)


def apply(
    original: Callable[..., torch.Tensor], method: Any, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """On an H200 a linear layer goes straight to `F.linear`, and not through the dispatch above."""
    packed = _packed_for(x, layer.weight)
    return packed(x, bias) if packed else original(method, layer, x, bias)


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
    *ATTENTION_BLOCKS,
    "layers.linear.ColumnParallelLinear.forward",
    "layers.linear.RowParallelLinear.forward",
    "models.muse_spark.MuseSpark1xMoE",
    "sglang.kernels.ops.communication.muse_spark_all_gather.gemm_ag_supported",
    "layers.communication.muse_spark_gemm_ag.gemm_ag",
    "layers.communication.muse_spark_gemm_ag.gemm_local",
    "layers.muse_spark.fused.glue.sliced_prefill_projection",
    "layers.muse_spark.fused.glue.reduce_scatter_projection",
)
