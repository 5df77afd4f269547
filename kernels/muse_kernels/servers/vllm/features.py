"""Features of a server that a part cannot be used with. All are known at start-up, and alike on every rank."""

from typing import Any

import torch

from muse_kernels.servers.features import Feature, first_obstacle
from muse_kernels.servers.vllm import PARTS, WEIGHT_HOLDERS

# Their CTAs fill the GPU and wait for one another, so they cannot finish while another stream's kernel holds an SM.
NEED_EVERY_SM = ("experts", "attention")
# The others restore tensors that are already in vLLM's layout, or take them from another process.
PLAIN_LOADS = (
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
    *("mistral", "pt", "npcache", "dummy"),
)
OWN_KERNELS = "vllm.models."  # the package of the models that read their layers' weights and run on several streams


def _execution_features(config: Any) -> list[Feature]:
    from vllm import envs

    parallel, has_connector = config.parallel_config, config.kv_transfer_config or config.ec_transfer_config
    has_two_streams = config.model_config.hf_text_config.model_type == "cohere2_moe"
    return [
        Feature(envs.VLLM_BATCH_INVARIANT, PARTS, "batch invariance is on, and our sums' order depends on the batch"),
        Feature(config.kernel_config.monokernel, PARTS, "the model's specialized decoding is on"),
        Feature(
            config.observability_config.jit_monitor_mode == "error",
            PARTS,
            "compiling after start-up is an error, and a new batch size may compile one of our kernels",
        ),
        Feature(
            envs.VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME,
            PARTS,
            "some graphs are captured with no warm-up, in which our kernels would compile",
        ),
        Feature(parallel.use_ubatching, PARTS, "micro-batches share the GPU, and our kernels need every SM"),
        Feature(
            parallel.pipeline_parallel_size > 1,
            NEED_EVERY_SM,
            "pipeline parallelism waits on an SM, and our kernels need every SM",
        ),
        Feature(
            bool(has_connector), NEED_EVERY_SM, "a cache connector may wait on an SM, and our kernels need every SM"
        ),
        Feature(
            has_two_streams and envs.VLLM_COHERE2_ATTN_MOE_DUAL_STREAM_TOKEN_THRESHOLD > 0,
            NEED_EVERY_SM,
            "the model runs its attention beside its experts, and our kernels need every SM",
        ),
        Feature(
            parallel.enable_eplb or parallel.enable_elastic_ep or parallel.enable_fault_tolerance,
            NEED_EVERY_SM,
            "experts move between ranks while the model runs",
        ),
        Feature(
            parallel.prefill_context_parallel_size > 1 or parallel.decode_context_parallel_size > 1,
            NEED_EVERY_SM,
            "the context is split among ranks",
        ),
    ]


def _weight_features(config: Any) -> list[Feature]:
    model, offload = config.model_config, config.offload_config
    loads = config.load_config, getattr(config.speculative_config, "draft_load_config", None)
    odd_formats = [load.load_format for load in loads if load and load.load_format not in PLAIN_LOADS]
    is_offloaded = offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0
    reasons = {
        "LoRA is on": config.lora_config,
        "sleep mode or its allocator is on": model.enable_sleep_mode or model.enable_cumem_allocator,
        "the server is set up to replace its weights while it runs": config.weight_transfer_config,
        "the weights are shared with other servers": config.model_share_config,
        f"the load format is {' and '.join(odd_formats)}": odd_formats,
        "weights are offloaded to the host": is_offloaded,
        "--quantization-config changes how the checkpoint is run": model.quantization_config,
    }
    return [Feature(bool(setting), WEIGHT_HOLDERS, reason) for reason, setting in reasons.items()]


def _kernel_features(config: Any) -> list[Feature]:
    from vllm import envs

    kernels, model = config.kernel_config, config.model_config
    has_other_mask = model.is_mm_prefix_lm or model.is_diffusion or model.rswa_window is not None
    return [
        Feature(kernels.moe_backend != "auto", ("experts",), f"--moe-backend asks for {kernels.moe_backend}"),
        Feature(kernels.linear_backend != "auto", ("linear",), f"--linear-backend asks for {kernels.linear_backend}"),
        Feature(envs.VLLM_STRICT_QUANT_SCHEME, ("experts",), "the scheme is strict, and we never quantize activations"),
        Feature(has_other_mask, ("attention",), "the model's attention is not plainly causal"),
    ]


def feature_obstacle(part: str, config: Any, device: torch.device) -> str | None:
    """`config` is the worker's `VllmConfig`."""
    groups = _execution_features, _weight_features, _kernel_features
    return first_obstacle(part, device, lambda: [feature for group in groups for feature in group(config)])


def model_obstacle(model: torch.nn.Module) -> str | None:
    """Why no part may touch this model, or None."""
    has_own_kernels = any(type(module).__module__.startswith(OWN_KERNELS) for module in model.modules())
    return "the model has kernels of its own in vLLM" if has_own_kernels else None
