"""SGLang's BF16 products, where the banded kernel is quicker than cuBLAS."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from muse_kernels.api.checks import BF16, VECTOR_BYTES, can_run_on
from muse_kernels.projections.banded.blocks import Blocks
from muse_kernels.projections.banded.kernel import banded_linear
from muse_kernels.projections.linear import prepare_linear
from muse_kernels.projections.tilings import banded_tiling, is_cublas_quicker

# A parameter -> where a matrix lies in it -> the parameter's version when it was packed, and its blocks.
_PACKED = WeakTensorKeyDictionary()


def _blocks_of(weight: torch.Tensor) -> Blocks | None:
    """Packing reads the weights on the host, so it waits for a call outside a graph, such as SGLang's warm-up."""
    known = _PACKED.setdefault(weight if weight._base is None else weight._base, {})
    place, version = (weight.data_ptr(), weight.shape), 0 if weight.is_inference() else weight._version
    if place not in known or known[place][0] != version:
        if torch.cuda.is_current_stream_capturing():
            return None
        known[place] = version, prepare_linear(weight.detach()).blocks
    return known[place][1]


def _product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor | None:
    if torch.compiler.is_compiling() or not (x.is_cuda and x.numel() and x.dtype == weight.dtype == BF16):
        return None
    if weight.dim() != 2 or weight.shape[1] != x.shape[-1] or weight.device != x.device or not can_run_on(x.device):
        return None
    if not (x.is_contiguous() and weight.is_contiguous()) or x.data_ptr() % VECTOR_BYTES:
        return None
    n, k = weight.shape
    tiling = None if is_cublas_quicker(x.numel() // k, n, k, 1) else banded_tiling(x.numel() // k, n, k, 1)
    if not tiling or not (blocks := _blocks_of(weight)):
        return None
    return banded_linear(x.view(-1, k), blocks, n, 1, tiling).view(*x.shape[:-1], n)


def dispatch(
    original: Callable[..., torch.Tensor],
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    addend: torch.Tensor | None = None,
) -> torch.Tensor:
    out = _product(x, weight) if bias is None and addend is None else None
    return original(x, weight, bias, addend) if out is None else out


def apply(
    original: Callable[..., torch.Tensor], method: Any, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """On an H200 a linear layer goes straight to `F.linear`, and not through the dispatch above."""
    out = _product(x, layer.weight) if bias is None and isinstance(x, torch.Tensor) else None
    return original(method, layer, x, bias) if out is None else out


HOOKS = {
    "layers.quantization.unquant._bf16_gemm_dispatch_impl": dispatch,
    "layers.quantization.unquant.UnquantizedLinearMethod.apply": apply,
}
