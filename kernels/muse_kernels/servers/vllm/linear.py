"""The BF16 matrices of attention and of dense feed-forward blocks. Each is packed in place of the original."""

from collections.abc import Callable
from typing import Any

import torch

from muse_kernels.api.checks import BF16
from muse_kernels.api.linear import Linear
from muse_kernels.api.serving.linear import is_tuned_for_small_batches
from muse_kernels.servers.obstacles import Obstacle
from muse_kernels.servers.switch import COPIES
from muse_kernels.servers.vllm import VLLM
from muse_kernels.servers.vllm.classes import class_name
from muse_kernels.servers.vllm.compile_cache import note_change
from muse_kernels.servers.vllm.refusals import protect

LINEAR = "model_executor.layers.linear"
# The blocks that only call their matrices. Some others read them, which they could not do once we have freed them.
BLOCKS = tuple(
    f"model_executor.models.{name}"
    for name in (
        *("glm4_moe.Glm4MoeAttention", "glm4_moe.Glm4MoeMLP", "gpt_oss.OAIAttention", "granitemoe.GraniteMoeAttention"),
        *("llama.LlamaAttention", "llama.LlamaMLP", "mixtral.MixtralAttention"),
        *("qwen3.Qwen3Attention", "qwen3.Qwen3MLP", "qwen3_moe.Qwen3MoeAttention", "qwen3_moe.Qwen3MoeMLP"),
    )
)
MATRICES = ("qkv_proj", "o_proj", "gate_up_proj", "down_proj")


def _suits(layer: Any) -> bool:
    if class_name(layer.quant_method) != f"{LINEAR}.UnquantizedLinearMethod":
        return False
    return layer.weight.dtype == BF16 and layer.weight.dim() == 2 and is_tuned_for_small_batches(*layer.weight.shape)


def _pack(layer: Any, keeps_rows: bool) -> None:
    from muse_kernels.servers.vllm.methods import LinearMethod

    layer.packed = Linear(layer.weight.data, keep_rows=keeps_rows)
    layer.weight.data = layer.weight.data.new_empty(0)
    layer.quant_method = LinearMethod()
    note_change(f"linear {layer.prefix} {layer.packed.layout}")


def adopt(model: torch.nn.Module, _config: Any) -> Obstacle:
    if not (blocks := [module for module in model.modules() if class_name(module) in BLOCKS]):
        return "we do not know which of this model's matrices can be freed"
    layers = [getattr(block, name) for block in blocks for name in MATRICES if hasattr(block, name)]
    if not (layers := list(filter(_suits, dict.fromkeys(layers)))):
        return "no BF16 matrix has a tuned shape"
    protect(model)
    for layer in layers:
        _pack(layer, keeps_rows=COPIES in VLLM.words())
    torch.cuda.empty_cache()
    return None


HOOKS: dict[str, Callable[..., Any]] = {}
RELIES_ON = (
    *BLOCKS,
    f"{LINEAR}.UnquantizedLinearMethod",
    f"{LINEAR}.ColumnParallelLinear.forward",
    f"{LINEAR}.RowParallelLinear.forward",
)
