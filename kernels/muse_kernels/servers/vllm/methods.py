"""The quantization methods that we put into vLLM's layers, once vLLM's own have loaded the weights."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase

from muse_kernels.api.serving.experts import ServedExperts
from muse_kernels.servers.vllm.refusals import REFUSAL


class ExpertsMethod(FusedMoEMethodBase):
    """It has no `moe_kernel`, which tells vLLM to route, to run the shared experts and to sum over the ranks."""

    def __init__(self, config: Any, experts: ServedExperts, first_expert: int) -> None:
        super().__init__(config)
        self.experts, self.first_expert = experts, first_expert
        self.experts_cls = type(experts)  # which vLLM's log of each layer's kernel names

    @property
    def is_monolithic(self) -> bool:
        return False

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def create_weights(self, *_: Any, **__: Any) -> None:
        raise RuntimeError(REFUSAL)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **_shared: Any
    ) -> torch.Tensor:
        """The ids count all ranks' experts, and are -1 in the rows that pad a graph's batch."""
        if not len(x):
            return torch.empty_like(x)
        if layer.apply_router_weight_on_input:  # which vLLM allows only where a token has one route
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        return self.experts(x, topk_ids, topk_weights, self.first_expert)


class LinearMethod(LinearMethodBase):
    """For a layer that holds a `Linear` as `packed`. `torch.compile` traces this, down to that module's operator."""

    def create_weights(self, *_: Any, **__: Any) -> None:
        raise RuntimeError(REFUSAL)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """The layer decides in each call whether this rank adds the bias."""
        product = layer.packed(x)
        return product if bias is None else product + bias
