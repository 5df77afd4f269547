"""SGLang's own `FusedMoE` loads other tools' INT4 checkpoints on a CPU, with the plug-in in Marlin's place."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from kernelproof.judge.audits.serving.models import find_model
from kernelproof.judge.audits.serving.weights import fill_weights
from support.int4_checkpoints import EXPERTS, HIDDEN, INNER, assert_answers, unpack

QUANTIZATION = "sglang.srt.layers.quantization"
SHARDS = {"gate_proj": ("w13", "w1"), "up_proj": ("w13", "w3"), "down_proj": ("w2", "w2")}
FACTOR = 2.0


def _compressed(settings):
    """The package compressed-tensors is not here, so this chooses the scheme as SGLang does on a Hopper."""
    from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors, schemes

    (group,) = settings["config_groups"].values()
    weights = SimpleNamespace(**{"actorder": None} | group["weights"])
    config = mock.Mock(quant_format=settings["format"], **{"get_name.return_value": "compressed_tensors"})

    def method_for(layer, *_, **__):
        with mock.patch(f"{schemes.__name__}.compressed_tensors_wNa16_moe.CompressionFormat") as formats:
            formats.pack_quantized.value = "pack-quantized"
            layer.scheme = schemes.CompressedTensorsWNA16MoE(config, weights)
        return compressed_tensors.CompressedTensorsFusedMoEMethod(config)

    config.get_quant_method = method_for
    return config


def _built(settings, prefix, dtype, inner=INNER):
    from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
    from sglang.srt.layers.quantization.awq.awq import AWQMarlinConfig
    from sglang.srt.layers.quantization.gptq.gptq import GPTQMarlinConfig

    configs = {"awq": AWQMarlinConfig.from_config, "gptq": GPTQMarlinConfig.from_config}
    with mock.patch(f"{QUANTIZATION}.awq.awq.verify_marlin_supported"):  # which looks at the GPU
        config = configs.get(settings["quant_method"], _compressed)(settings)
    sizes = {"num_experts": EXPERTS, "hidden_size": HIDDEN, "intermediate_size": inner, "top_k": 1, "layer_id": 0}
    return FusedMoE(**sizes, params_dtype=dtype, quant_config=config, prefix=prefix, routed_scaling_factor=FACTOR)


def _loaded(folder, **other_settings):
    """The layer, before its weights are processed."""
    prefix, x, _ = torch.load(folder / "expected.pt").values()
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    layer = _built(settings | other_settings, prefix, x.dtype)
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.startswith(prefix):
            expert, projection, part = name.split(".")[-3:]
            matrix, shard = SHARDS[projection]
            parameter = getattr(layer, f"{matrix}_{part}")
            parameter.weight_loader(parameter, tensor, f"{prefix}.{matrix}_{part}", shard, int(expert))
    return layer


def _check_served(folder):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    from muse_kernels.servers.sglang import marlin

    layer = _loaded(folder)
    for _ in range(2):
        layer.quant_method.process_weights_after_loading(layer)
    assert marlin.adopt(layer) is None and not any(own.numel() for own in layer.parameters())
    with mock.patch(f"{QUANTIZATION}.marlin_utils.marlin_make_workspace"):
        assert_answers(lambda x, ids, ones: layer(x.clone(), StandardTopKOutput(ones / FACTOR, ids, ones)), folder)


def _check_left(layer, reason):
    from muse_kernels.servers.sglang import marlin

    kernels = "sglang.srt.hardware_backend.gpu.quantization.gptq_kernels"
    with mock.patch(f"{kernels}.gptq_marlin_moe_repack", side_effect=LookupError), pytest.raises(LookupError):
        layer.quant_method.process_weights_after_loading(layer)
    assert marlin.adopt(layer) == reason and layer.w13_qweight.numel()


def _check_the_audits_weights():
    """SGLang must take the built-in model's settings for AWQ's, and its random experts must show in the answers."""
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    (model := find_model("qwen3-30b-a3b-int4")).config.update(hidden_size=HIDDEN, moe_intermediate_size=HIDDEN)
    fill_weights(layer := _built(model.config["quantization_config"], "experts", torch.bfloat16, HIDDEN), model, seed=0)
    layer.quant_method.process_weights_after_loading(layer)
    x, ids, ones = torch.randn(2, HIDDEN).bfloat16(), torch.ones(2, 1).int(), torch.ones(2, 1)
    with mock.patch(f"{QUANTIZATION}.marlin_utils.marlin_make_workspace"):
        assert 0.2 < layer(x, StandardTopKOutput(ones / FACTOR, ids, ones)).float().std() < 1.5


def check_int4(root):
    written = unpack(root)
    for name in ("compressed", "awq", "gptq"):
        _check_served(written / name)
    _check_the_audits_weights()
    _check_left(_loaded(written / "gptq", desc_act=True), "they have activation ordering")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
    _check_left(_built(settings, "experts", torch.float16, 192), "a rank's inner width of 192 cuts a group of 128")
    (large := _loaded(written / "gptq")).w2_scales.data[1, 0, 0] = -256
    _check_left(large, "a scale is NaN, or 256 or more")
