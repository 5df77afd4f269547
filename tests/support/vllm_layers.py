"""Single layers and settings of vLLM with the plug-in. These are scenarios of `vllm_engines.py` too."""

import functools
import os
from types import SimpleNamespace
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kernelproof.plugin.checks import compare
from kernelproof.plugin.problem import Draws
from support import int4_checkpoints
from support.checkpoints import unpack
from support.modules import draw_nvfp4
from support.odd_shapes import assert_holds
from support.vllm_machine import OPTIONS

CPU, BF16 = torch.device("cpu"), torch.bfloat16
HIDDEN, INNER, EXPERTS = 64, 64, 2
COMPRESSED = "compressed_nvfp4_qwen3"
QUANTIZATION = "vllm.model_executor.layers.quantization"


def configuration(path, **options):
    from vllm import EngineArgs

    return EngineArgs(str(path), **OPTIONS | options).create_engine_config()


def started_worker(path, switch):
    from vllm.config import set_current_vllm_config
    from vllm.v1.worker.cpu_worker import CPUWorker

    os.environ["MUSE_KERNELS_VLLM"] = switch
    with set_current_vllm_config(config := configuration(path)):
        (worker := CPUWorker(config, 0, 0, f"file://{path}/ranks")).init_device()
    return worker


def experts_in(model):
    return next(module for module in model.modules() if type(module).__name__.endswith("RoutedExperts"))


def check_checkpoint(path, **options):
    from vllm import envs
    from vllm.config import set_current_vllm_config
    from vllm.v1.worker.cpu_worker import CPUWorker

    from muse_kernels.servers.vllm import experts

    with set_current_vllm_config(config := configuration(path, **options)):
        (worker := CPUWorker(config, 0, 0, "")).device = CPU  # in the ranks' groups that exist already
        worker.model_runner = worker._make_model_runner()
    originals, key, read = [], envs.compile_factors(), experts.weights_of

    def weights_of(layer):
        originals.extend(StorageWeakRef(weight.untyped_storage()) for weight in layer.parameters() if weight.dim() == 3)
        return read(layer)

    with mock.patch.object(experts, "weights_of", weights_of):
        worker.load_model()
    assert len(originals) >= 4 and all(original.expired() for original in originals), "one copy is held"
    assert envs.compile_factors() != key, "a graph that was compiled without us is not found"

    layer = experts_in(worker.get_model())
    int4_checkpoints.assert_answers(lambda x, ids, weights: layer.forward_modular(x, weights, ids), path)


def checkpoints(folder, _):
    """Those that LLM Compressor wrote, whose answers Transformers gave before they were quantized."""
    started_worker(unpack(folder) / COMPRESSED, "experts")
    for name in (COMPRESSED, "compressed_mxfp4_qwen3"):
        check_checkpoint(folder / name)


def int4(folder, _):
    """Those of LLM Compressor, AutoAWQ and GPTQModel. vLLM converts the last two where Marlin lacks their shape."""
    started_worker(int4_checkpoints.unpack(folder) / "compressed", "experts")
    for name in ("compressed", "compressed_asymmetric", "awq", "gptq"):
        check_checkpoint(folder / name)
    for name, module in (("awq", "auto_awq"), ("gptq", "auto_gptq")):
        with (
            mock.patch(f"{QUANTIZATION}.{module}.check_moe_marlin_supports_layer", return_value=False) as suits,
            mock.patch(f"{QUANTIZATION}.auto_awq.AutoAWQConfig.get_min_capability", return_value=-1),
        ):
            check_checkpoint(folder / name)
        assert suits.called


def int4_left_to_vllm(folder, _):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
    from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig

    from muse_kernels.servers.vllm.experts import adopt

    with set_current_vllm_config(config := started_worker(unpack(folder) / COMPRESSED, "experts").vllm_config):
        for bits, reason in ((8, "their weights have 8 bits"), (4, "a scale is NaN, or 256 or more")):
            settings = AutoGPTQConfig.from_config({"bits": bits, "group_size": 64, "desc_act": False, "sym": True})
            settings.modules_in_block_to_quantize = ["experts"]
            options = {"params_dtype": BF16, "quant_config": settings, "prefix": f"layers.{bits}.experts"}
            (runner := FusedMoEFactory(EXPERTS, 1, 128, INNER, **options)).routed_experts.w2_scales.data.fill_(256)
            assert adopt(runner, config) == reason and runner.routed_experts.w13_qweight.numel()


def build_experts(name, **options):
    """vLLM's layer, with random NVFP4 weights."""
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
    from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4Config

    options |= {"quant_config": ModelOptNvFp4Config(is_checkpoint_nvfp4_serialized=True), "prefix": f"layers.0.{name}"}
    runner = FusedMoEFactory(EXPERTS, 1, HIDDEN, INNER, params_dtype=BF16, **options)
    for matrix, weight in zip(("w13", "w2"), draw_nvfp4(CPU, EXPERTS, HIDDEN, INNER), strict=True):
        for suffix, part in zip(("weight", "weight_scale", "weight_scale_2"), weight, strict=True):
            parameter = getattr(runner.routed_experts, f"{matrix}_{suffix}")
            parameter.data.copy_(part if part.dim() == 1 else part[:, : parameter.shape[1]])  # less without a gate
    return runner


def activations(folder, _):
    """Against vLLM's own dequantization and activations."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers import activation as theirs

    from muse_kernels.servers.vllm.experts import adopt

    with set_current_vllm_config(config := started_worker(unpack(folder) / COMPRESSED, "experts").vllm_config):
        numbers = {"swiglu_limit": 0.5, "swiglu_alpha": 1.702, "swiglu_beta": 1.0}
        cases = (
            ({"swiglu_limit": 0.5, "apply_router_weight_on_input": True}, theirs.SiluAndMulWithClamp(0.5)),
            ({"activation": "swigluoai_uninterleave", **numbers}, theirs.SiluAndMulWithClamp(0.5, 1.702, 1.0)),
            ({"activation": "gelu_tanh"}, theirs.GeluAndMul("tanh")),
            ({"activation": "relu2_no_mul", "ckpt_names": ("up", "down", None)}, theirs.ReLUSquaredActivation()),
        )
        x, route_weights = Draws(0, CPU).normal(2, HIDDEN).bfloat16(), torch.tensor([[0.25], [0.5]])
        for number, (options, activation) in enumerate(cases):
            layer = (runner := build_experts(number, **options)).routed_experts
            ((_, *matrices),) = layer.quant_method.dequantize_weight(layer)
            gate_up, down = (of_each_expert[1].float() for of_each_expert in matrices)
            before, after = (route_weights, 1) if layer.apply_router_weight_on_input else (1, route_weights)
            expected = after * activation.forward_native(before * x.float() @ gate_up.T) @ down.T
            assert adopt(runner, config) is None
            out = layer.forward_modular(x, route_weights, torch.ones(2, 1, dtype=torch.int32))
            assert_holds(compare("output", out, expected.bfloat16(), 0.012))

        (negative := build_experts("negative")).routed_experts.w2_weight_scale.data.fill_(-1)
        (exchanging := build_experts("exchanging")).moe_config.moe_parallel_config.dp_size = 2
        (scattered := build_experts("scattered")).routed_experts._expert_map = torch.tensor([0, -1, 1, -1])
        left = {
            "the ranks exchange tokens, as under data parallelism": exchanging,
            "a rank's experts do not have consecutive ids": scattered,
            "a block scale is negative or NaN": negative,
            "we lack their form of the activation swiglustep": build_experts("step", activation="swiglustep"),
            "vLLM does not load their biases in this format": build_experts("biases", has_bias=True),
        }
        assert adopt(torch.nn.ModuleList([build_experts("ours"), *left.values()]), config) == (5, 6, "; ".join(left))
        assert all(runner.routed_experts.w13_weight.numel() for runner in left.values())


def padded_batches(folder, flash_attention):
    """Uneven drafts in a graph's padded batch, with an FP8 cache, against the same layer without the plug-in."""
    from vllm.config import CacheConfig, set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.attention import Attention
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadata

    from muse_kernels.servers.vllm.attention import adopt

    config, draws = started_worker(unpack(folder) / COMPRESSED, "attention").vllm_config, Draws(0, CPU)
    options = {"cache_config": CacheConfig(cache_dtype="fp8"), "logits_soft_cap": 2.0, "per_layer_sliding_window": 20}
    with set_current_vllm_config(config), set_default_torch_dtype(BF16):
        stock, *ours = (Attention(4, 32, 0.3, 2, prefix=f"layers.{number}", **options) for number in range(3))
        alibi = Attention(4, 32, 0.3, 2, alibi_slopes=[1.0] * 4, prefix="layers.3")
    assert adopt(torch.nn.ModuleList([*ours, alibi]), SimpleNamespace(num_speculative_tokens=2)) == (
        1,
        3,
        "they use ALiBi",
    )
    cache = draws.normal(6, 16, 2, 64).to(torch.float8_e4m3fn).view(torch.uint8).transpose(1, 2)
    for layer in (stock, *ours):
        layer.kv_cache, layer._k_scale, layer._v_scale = cache.clone(), torch.tensor(0.5), torch.tensor(2.0)

    int32 = functools.partial(torch.tensor, dtype=torch.int32)
    slots, table = torch.tensor([45, 46, 47, 20, -1, -1]), int32([[4, 2], [1, 3], [0, 0]])
    metadata = FlashAttentionMetadata(6, 3, int32([0, 3, 4, 4]), 64, int32([32, 5, 0]), table, slots)
    by_layer = {"slot_mapping": {layer.layer_name: slots for layer in (stock, *ours)}}
    # vLLM refills the same tensors for the next pass, which may start at a later layer.
    for layers, length, is_causal in ((ours[:1], 32, True), (ours[::-1], 24, True), (ours[:1], 24, False)):
        q, k, v = draws.normal(6, 256).to(torch.float8_e4m3fn).bfloat16().split([128, 64, 64], dim=1)
        metadata.seq_lens[0], metadata.causal = length, is_causal
        with set_forward_context(metadata, config, **by_layer):
            for layer in layers:
                layer.kv_cache.copy_(stock.kv_cache)
                flash_attention.reset_mock()
                found = layer(q, k, v)[:4]
                assert flash_attention.called != is_causal
                assert_holds(compare("output", found, stock(q, k, v)[:4], 0.008))


def compiled_matrices(folder, _):
    """A matrix traces into one graph, and keeps its bias."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.models.llama import LlamaMLP
    from vllm.utils.torch_utils import set_default_torch_dtype

    from muse_kernels.servers.vllm import linear

    with set_current_vllm_config(config := started_worker(unpack(folder) / COMPRESSED, "linear").vllm_config):
        with set_default_torch_dtype(BF16):
            block = LlamaMLP(HIDDEN, INNER, "silu", bias=True)
        for parameter in block.parameters():
            parameter.normal_(0, 0.1)
        expected = block(x := Draws(0, CPU).normal(3, HIDDEN).bfloat16())
        assert linear.adopt(block, config) == "no BF16 matrix has a tuned shape"
        with mock.patch.object(linear, "is_tuned_for_small_batches", return_value=True):
            assert linear.adopt(block, config) is None
        graphs = []
        found = torch.compile(block, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)(x)
    assert graphs[0].count("torch.ops.muse_kernels.linear") == 2 and not block.down_proj.weight.numel()
    assert_holds(compare("output", found, expected, 0.012))


SETTINGS = {  # each with the parts that stay vLLM's, and a word of the reason
    "lora_config": ("experts linear", "LoRA"),
    "model_config.enable_sleep_mode": ("experts linear", "sleep mode"),
    "weight_transfer_config": ("experts linear", "replace its weights"),
    "model_share_config": ("experts linear", "shared"),
    "offload_config.uva.cpu_offload_gb": ("experts linear", "offloaded"),
    "load_config.load_format": ("experts linear", "load format"),
    "parallel_config.enable_eplb": ("experts attention", "experts move"),
    "parallel_config.enable_dbo": ("experts attention linear", "micro-batches"),
    "parallel_config.pipeline_parallel_size": ("experts attention", "pipeline"),
    "parallel_config.decode_context_parallel_size": ("experts attention", "context"),
    "kv_transfer_config": ("experts attention", "connector"),
    "kernel_config.monokernel": ("experts attention linear", "specialized"),
    "kernel_config.moe_backend": ("experts", "--moe-backend"),
}


def features(folder, _):
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w4a4_nvfp4 import (  # noqa: E501
        CompressedTensorsW4A4Nvfp4MoEMethod,
    )

    from muse_kernels.servers.vllm import PARTS
    from muse_kernels.servers.vllm.features import feature_obstacle, model_obstacle

    worker = started_worker(unpack(folder) / COMPRESSED, "all")

    def obstacles():
        return {part: reason for part in PARTS if (reason := feature_obstacle(part, worker.vllm_config, CPU))}

    assert not obstacles()
    assert "kernels of its own" in model_obstacle(type("Model", (torch.nn.Module,), {"__module__": "vllm.models.a"})())
    for setting, (parts, word) in SETTINGS.items():
        *owners, name = setting.split(".")
        owner = functools.reduce(getattr, owners, worker.vllm_config)
        with mock.patch.object(owner, name, "another" if isinstance(getattr(owner, name), str) else 2):
            assert list(found := obstacles()) == parts.split() and all(word in line for line in found.values()), setting

    with mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"):
        assert list(obstacles()) == list(PARTS)

    worker.vllm_config.model_config.enable_sleep_mode = True
    repacking = mock.patch.object(CompressedTensorsW4A4Nvfp4MoEMethod, "process_weights_after_loading")  # needs a GPU
    with repacking as their_repacking:
        worker.load_model()
    assert their_repacking.called and experts_in(worker.get_model()).w13_weight_packed.numel()
    assert worker.compute_weight_checksums(), "nothing is refused"
