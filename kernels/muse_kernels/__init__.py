"""Hopper kernels for a decoder layer and for seven eager pipelines, in Triton, Gluon and inline PTX.

The stable interface is the names below, `prepare` and `kernel_fn` in `muse_kernels.boards.<board>`, and
`with_fp4_experts` in `muse_kernels.servers.transformers`. The other modules are internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from muse_kernels.api.ahead import path_of, precompile
    from muse_kernels.api.attention import KVCache, PagedAttention
    from muse_kernels.api.expert_weights import Mxfp4Weight, Nvfp4Weight
    from muse_kernels.api.experts import Int4Experts, Nvfp4Experts, load_experts
    from muse_kernels.api.gqa import paged_gqa
    from muse_kernels.api.int4_weights import Int4Weight
    from muse_kernels.api.layer import DecoderLayer
    from muse_kernels.api.linear import Linear
    from muse_kernels.api.pipelines import (
        gated_causal_conv,
        int4_linear_silu,
        int4_swiglu_experts,
        paged_sparse_gqa,
        rmsnorm_fp8_linear,
        variable_route_experts,
    )
    from muse_kernels.api.vocab_loss import vocab_loss, vocab_loss_grad
    from muse_kernels.moe.problem import Swiglu

__all__ = [
    "DecoderLayer",
    "Int4Experts",
    "Int4Weight",
    "KVCache",
    "Linear",
    "Mxfp4Weight",
    "Nvfp4Experts",
    "Nvfp4Weight",
    "PagedAttention",
    "Swiglu",
    "gated_causal_conv",
    "int4_linear_silu",
    "int4_swiglu_experts",
    "load_experts",
    "paged_gqa",
    "paged_sparse_gqa",
    "path_of",
    "precompile",
    "rmsnorm_fp8_linear",
    "variable_route_experts",
    "vocab_loss",
    "vocab_loss_grad",
]
_MODULES = dict.fromkeys(__all__, "pipelines") | {
    "DecoderLayer": "layer",
    "Int4Experts": "experts",
    "Int4Weight": "int4_weights",
    "KVCache": "attention",
    "Linear": "linear",
    "Mxfp4Weight": "expert_weights",
    "Nvfp4Experts": "experts",
    "Nvfp4Weight": "expert_weights",
    "PagedAttention": "attention",
    "Swiglu": "expert_weights",
    "load_experts": "experts",
    "paged_gqa": "gqa",
    "path_of": "ahead",
    "precompile": "ahead",
    "vocab_loss": "vocab_loss",
    "vocab_loss_grad": "vocab_loss",
}


def __getattr__(name: str) -> Any:
    """Loaded on first use: SGLang imports every installed plug-in's package, and a reader has no torch."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.api.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        raise ImportError(f"{__name__}.{name} needs {error.name}; install kernelproof's `kernels` extra") from error
