"""Loads SGLang's own decoder layers, small and on a CPU, with the plug-in, and runs them as one rank of several.

Run as `python -m support.sglang_ranks FOLDER RANK RANKS [SERVER_ARGUMENT=VALUE...]`. It prints the plug-in's log, and
saves the outputs of the fused layer and of SGLang's own steps. Our kernels run under Triton's interpreter.
"""

import ast
import logging
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from support.interpreted import interpret_for_a_server

interpret_for_a_server()

from kernelproof.judge.audits.serving.models import find_model  # noqa: E402
from kernelproof.judge.audits.serving.weights import fill_weights  # noqa: E402
from support.sglang_layers import import_layers, load_plugin, standing_in  # noqa: E402

TOKENS, HIDDEN, WIDTH, EXPERTS = 2, 256, 128, 8
CONFIG = SimpleNamespace(
    **{"hidden_size": HIDDEN, "moe_hidden_size": WIDTH, "moe_intermediate_size": WIDTH, "dtype": torch.bfloat16},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32, "qk_scale_factor": 5.47},
    **{"num_local_experts": EXPERTS, "num_experts_per_tok": 4, "num_shared_experts": 0, "routed_scaling_factor": 1.0},
    **{"rms_norm_eps": 1e-5, "post_norm_eps": 1e-8, "output_multiplier": 32**-0.5, "residual_gate_temperature": 0.3},
    **{"layer_types": ["full_attention"] * 2, "layer_rope_theta": [0.0] * 2, "mlp_layer_types": ["sparse"] * 2},
)


def join_ranks(folder, rank, ranks, arguments):
    from sglang.srt import runtime_context
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.moe.utils import initialize_moe_config
    from sglang.srt.model_executor.cuda_graph_config import CudaGraphConfig

    context = runtime_context.get_context()
    sizes = {"tp_size": ranks, "ep_size": ranks, "device": "cpu", "moe_runner_backend": "marlin"}
    sizes["cuda_graph_config"] = CudaGraphConfig()  # which a server derives from its GPU
    with standing_in():  # for what a server checks of its media
        server_args = context.override_server_args(**sizes | arguments).install()
    runtime_context.publish(server_args, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=rank, gpu_id=0))
    parallel_state.init_distributed_environment(ranks, rank, f"file://{folder}/store", 0, "gloo")
    parallel_state.set_custom_all_reduce(False)
    with mock.patch(f"{parallel_state.__package__}.device_communicators.pynccl.PyNcclCommunicator", return_value=None):
        parallel_state.initialize_model_parallel()
    initialize_moe_config()


def build_layers():
    from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp4Config
    from sglang.srt.models import muse_spark

    quantization = ModelOptFp4Config(is_checkpoint_nvfp4_serialized=True, group_size=16, exclude_modules=[])
    torch.set_default_dtype(torch.bfloat16)
    layers = [muse_spark.MuseSpark1xDecoderLayer(CONFIG, n, True, f"layers.{n}", quantization) for n in range(2)]
    for layer in layers:
        muse_spark._install_pre_attn_norm(CONFIG, layer)
    torch.set_default_dtype(torch.float32)
    layers[0].bind_next_pre_attn_norm(layers[1].input_layernorm)
    return torch.nn.ModuleList(layers)


def load_share(model, rank, ranks, name="muse-spark"):
    """This rank's part of weights that are the same at any number of ranks."""
    from sglang.srt.models.muse_spark import MuseSparkTextForCausalLM

    own = model.state_dict()
    axes = {key: 0 for key in own if "_proj" in key.partition(".experts.")[2]}
    axes |= {key: 1 for key in own if "o_proj" in key}
    whole = {key: torch.cat([own[key].cpu()] * ranks, axes[key]) if key in axes else own[key] for key in own}
    fill_weights(SimpleNamespace(state_dict=lambda: whole), find_model(name), seed=0)
    for key, axis in axes.items():
        own[key].copy_(whole[key].chunk(ranks, axis)[rank])
    holder = SimpleNamespace(model=SimpleNamespace(language_model=SimpleNamespace(layers=model)), modules=model.modules)
    MuseSparkTextForCausalLM.post_load_weights(holder)


def start_up(model):
    """As SGLang's loader and model runner do. No matrix this small is tuned, so they are packed by hand."""
    from muse_kernels.servers.sglang import linear, startup

    for layer in model:
        with mock.patch.object(type(layer.mlp.experts.quant_method), "_process_weights_for_marlin"):
            layer.mlp.experts.quant_method.process_weights_after_loading(layer.mlp.experts)
    poolers = [own.weight for layer in model for own in (layer.mlp.pre_expert_proj, layer.mlp.post_expert_proj)]
    with mock.patch.object(linear, "_tuned_matrices", lambda *_: poolers):
        startup.adopt_model(model, torch.device("cpu"))


def arguments_for(layer, rank, ranks, tokens):
    """Attention is reduced to its last product, which ends in the first collective."""
    layer.self_attn.forward = lambda _, x, *__: layer.self_attn.o_proj(x.chunk(ranks, 1)[rank].contiguous())[0]
    stream = torch.randn(tokens, HIDDEN, generator=torch.Generator().manual_seed(0))
    return None, stream, stream.bfloat16(), None


@torch.no_grad()
def outputs(layer, rank, ranks):
    arguments = arguments_for(layer, rank, ranks, TOKENS)
    with mock.patch.object(layer.mlp, "forward", side_effect=AssertionError("the fused layer has its own steps")):
        fused = layer(*arguments)
    with mock.patch("sglang.srt.models.muse_spark.bf16_gemm_dispatch", torch.nn.functional.linear):  # CUDA's alone
        return {"fused": fused, "steps": type(layer).forward.__wrapped__(layer, *arguments)}


if __name__ == "__main__":
    folder, rank, ranks = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    arguments = {name: ast.literal_eval(value) for name, value in (word.split("=") for word in sys.argv[4:])}
    import_layers()
    load_plugin()
    logging.getLogger("muse_kernels").addHandler(logging.StreamHandler(sys.stdout))
    logging.getLogger("muse_kernels").setLevel(logging.INFO)
    join_ranks(folder, rank, ranks, arguments)
    model = build_layers()
    load_share(model, rank, ranks)
    start_up(model)
    print("refusal:", getattr(model, "_derived_weight_cache_error", None))
    print("originals:", [name for name in model.state_dict() if name.endswith("experts.down_proj")])
    if not arguments:
        torch.save(outputs(model[0], rank, ranks), folder / f"{rank}.pt")
