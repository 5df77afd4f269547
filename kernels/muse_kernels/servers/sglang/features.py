"""Features of a server that a part cannot be used with. All are known at start-up, and alike on every rank."""

import torch

from muse_kernels.servers.features import Feature, first_obstacle
from muse_kernels.servers.sglang import PARTS, WEIGHT_HOLDERS

MATRIX_HOLDERS = ("linear", "layer")
# Their CTAs fill the GPU and wait for one another, so they cannot finish while another stream's kernel holds an SM.
# Those of `linear` wait only within a cluster, which always starts as a whole.
NEED_EVERY_SM = ("experts", "attention", "layer", "marlin", "gqa")
# The others restore tensors that are already in SGLang's layout, or rewrite them later.
PLAIN_LOADS = ("auto", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "pt", "npcache", "dummy")


def _features() -> list[Feature]:
    from sglang.srt.arg_groups.model_override_base import resolved_view
    from sglang.srt.layers.dp_attention import is_dp_attention_enabled
    from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_parallel, get_server_args

    run, model, parallel = get_exec(), get_model(), get_parallel()
    is_deterministic = run.deterministic.enable_deterministic_inference or run.deterministic.rl_on_policy_target
    is_compiled = run.graph.enable_torch_compile or run.graph.cuda_graph_config.prefill.backend == "tc_piecewise"
    is_reloaded = run.features.enable_memory_saver or model.checkpoint_engine_wait_weights_before_ready
    is_shared = model.weight_cache_mode != "off" or model.remote_instance_weight_loader_start_seed_via_transfer_engine
    is_offloaded = run.offload.cpu_offload_gb > 0 or run.offload.offload_group_size > 0
    are_experts_moved = run.moe.enable_eplb or run.moe.elastic_ep_backend or parallel.dwdp_size > 1
    are_experts_offloaded = run.moe.enable_paged_experts or run.moe.kt_weight_path
    is_pipelined = resolved_view(get_server_args()).pp_size > 1  # `parallel` tells a draft model of one stage
    return [
        Feature(bool(is_deterministic), PARTS, "deterministic mode is on, and our sums' order depends on the batch"),
        Feature(is_compiled, PARTS, "the model runs under torch.compile"),
        Feature(is_pipelined, NEED_EVERY_SM, "pipeline parallelism waits on an SM, and our kernels need every SM"),
        Feature(
            run.overlap.enable_two_batch_overlap,
            NEED_EVERY_SM,
            "two-batch overlap communicates on some SMs, and our kernels need every SM",
        ),
        Feature(is_reloaded, WEIGHT_HOLDERS, "the server is set up to replace its weights while it runs"),
        Feature(is_shared, WEIGHT_HOLDERS, "the weights are shared with other processes"),
        Feature(model.load_format not in PLAIN_LOADS, WEIGHT_HOLDERS, f"the load format is {model.load_format}"),
        Feature(model.startup_weight_load_mode != "serial", WEIGHT_HOLDERS, "the weights are loaded after the graphs"),
        Feature(is_offloaded, WEIGHT_HOLDERS, "weights are offloaded to the host"),
        Feature(
            parallel.enable_layernorm_sp,
            WEIGHT_HOLDERS,
            "sequence parallelism and its guest experts read the weights in SGLang's layout",
        ),
        Feature(is_dp_attention_enabled(), MATRIX_HOLDERS, "data-parallel attention is on"),
        Feature(parallel.enable_cp_decode_attn_tp, MATRIX_HOLDERS, "context parallelism slices the matrices"),
        Feature(bool(get_lora().enable_lora), (*MATRIX_HOLDERS, "marlin"), "LoRA is on"),
        Feature(bool(are_experts_moved), ("marlin",), "experts move between ranks"),
        Feature(bool(are_experts_offloaded), ("marlin",), "some experts are kept on the host"),
        Feature(run.features.enable_return_routed_experts, ("layer",), "the routed experts are returned to clients"),
    ]


def feature_obstacle(part: str, device: torch.device) -> str | None:
    return first_obstacle(part, device, _features)


def holds_on_every_rank(condition: bool) -> bool:
    """For a choice that follows from this rank's weights. SGLang's own path has collectives that all must enter."""
    from sglang.srt.runtime_context import get_parallel

    if (group := get_parallel().tp_group).world_size == 1:
        return condition
    agreed = torch.tensor([condition], dtype=torch.int32, device="cpu")
    torch.distributed.all_reduce(agreed, torch.distributed.ReduceOp.MIN, group.cpu_group)
    return bool(agreed)
