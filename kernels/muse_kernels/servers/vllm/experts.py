"""Any model's NVFP4, MXFP4 or INT4 experts. Our layout takes the place of the checkpoint's.

vLLM goes on routing, running the shared experts and summing over the ranks. It calls the experts inside an operator of
its own, so `torch.compile` never sees ours, and its CUDA graphs capture them.
"""

from collections.abc import Callable
from typing import Any

import torch

from muse_kernels.api.serving.experts import ServedExperts, shape_obstacle
from muse_kernels.servers.obstacles import Obstacle, obstacle_among
from muse_kernels.servers.repacking import MOST_PADDING, repacked
from muse_kernels.servers.vllm.classes import class_name
from muse_kernels.servers.vllm.compile_cache import note_change
from muse_kernels.servers.vllm.expert_formats import READERS, format_obstacle, weights_of
from muse_kernels.servers.vllm.int4_formats import GPTQ_SETTINGS
from muse_kernels.servers.vllm.refusals import protect

MOE = "model_executor.layers.fused_moe"
RUNNER = f"{MOE}.runner.moe_runner.MoERunner"
LAYERS = f"{MOE}.routed_experts.RoutedExperts", "model_executor.models.gpt_oss.GptOssRoutedExperts"


def _first_expert(layer: Any) -> int | None:
    """The id at which this rank's experts start, or None if their ids are not consecutive."""
    if layer.expert_map is None:
        return 0
    places, count = layer.expert_map.tolist(), layer.local_num_experts
    first = places.index(0)
    return first if places[first : first + count] == list(range(count)) else None


def _obstacle(runner: Any) -> str | None:
    """From the configuration and not from the weights' values, so all ranks agree."""
    layer, config = runner.routed_experts, runner.moe_config
    if class_name(runner) != RUNNER or class_name(layer) not in LAYERS or config.use_deferred_moe_finalize:
        return "the model runs them in a way of its own"
    if obstacle := format_obstacle(layer):
        return obstacle
    if config.dp_size > 1 or config.is_sequence_parallel or config.use_passthrough_all2all:
        return "the ranks exchange tokens, as under data parallelism"
    if type(runner.router).__name__ == "ZeroExpertRouter" or layer.expert_map_manager.num_fused_shared_experts:
        return "some routes lead to experts of another kind"
    if not layer.local_num_experts or _first_expert(layer) is None:
        return "a rank's experts do not have consecutive ids"
    sizes = layer.local_num_experts, layer.hidden_size, layer.intermediate_size_per_partition
    return shape_obstacle(*sizes, layer.top_k, MOST_PADDING)


def _install(runner: Any, experts: ServedExperts) -> None:
    from muse_kernels.servers.vllm.methods import ExpertsMethod

    layer = runner.routed_experts
    for name, parameter in layer.named_parameters(recurse=False):
        if name.startswith(("w13_", "w2_")):  # the layer may hold the router's bias too
            parameter.data = parameter.data.new_empty(0)
    layer._replace_quant_method(ExpertsMethod(layer.moe_config, experts, _first_expert(layer) or 0))
    if runner.shared_experts is not None:
        runner.shared_experts._stream = None  # they run before ours and not beside them, since ours need every SM
    note_change(f"experts {layer.layer_name}")


def _take(model: torch.nn.Module, runner: Any) -> str | None:
    if obstacle := _obstacle(runner):
        return obstacle
    protect(model)  # even if this rank's scales turn out unfit, so that all ranks refuse the same requests
    torch.cuda.empty_cache()  # the last layer's originals; carved up for small tensors, they could never be freed
    if isinstance(experts := repacked(weights_of(runner.routed_experts), runner.routed_experts.top_k), str):
        return experts
    _install(runner, experts)
    return None


def adopt(model: torch.nn.Module, _config: Any) -> Obstacle:
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    if not (runners := [module for module in model.modules() if isinstance(module, MoERunner)]):
        return "the model has no experts"
    return obstacle_among([_take(model, runner) for runner in runners])


HOOKS: dict[str, Callable[..., Any]] = {}
RELIES_ON = (
    *(RUNNER, *LAYERS, *READERS, GPTQ_SETTINGS),
    f"{MOE}.fused_moe_method_base.FusedMoEMethodBase",
    f"{MOE}.runner.shared_experts.SharedExperts",
    f"{MOE}.activation.apply_moe_activation",
)
