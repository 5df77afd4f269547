"""SGLang's own `FusedMoE` loads other tools' INT4 checkpoints on a CPU, with the plug-in in Marlin's place."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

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


def loaded(folder, change=lambda _: None):
    """The layer, before its weights are processed. `change` may edit the quantizer's settings."""
    from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
    from sglang.srt.layers.quantization.awq.awq import AWQMarlinConfig
    from sglang.srt.layers.quantization.gptq.gptq import GPTQMarlinConfig

    prefix, x, _ = torch.load(folder / "expected.pt").values()
    change(settings := json.loads((folder / "config.json").read_text())["quantization_config"])
    configs = {"awq": AWQMarlinConfig.from_config, "gptq": GPTQMarlinConfig.from_config}
    with mock.patch(f"{QUANTIZATION}.awq.awq.verify_marlin_supported"):  # which looks at the GPU
        config = configs.get(settings["quant_method"], _compressed)(settings)
    sizes = {"num_experts": EXPERTS, "hidden_size": HIDDEN, "intermediate_size": INNER, "top_k": 1, "layer_id": 0}
    layer = FusedMoE(**sizes, params_dtype=x.dtype, quant_config=config, prefix=prefix, routed_scaling_factor=FACTOR)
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

    layer = loaded(folder)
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


def check_int4(root):
    written = unpack(root)
    for name in ("compressed", "awq", "gptq"):
        _check_served(written / name)
    _check_left(loaded(written / "gptq", lambda own: own.update(desc_act=True)), "they have activation ordering")
    (large := loaded(written / "gptq")).w2_scales.data[1, 0, 0] = -256
    _check_left(large, "a scale is NaN, or 256 or more")
