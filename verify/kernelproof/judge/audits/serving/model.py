"""One GPU's share of Muse Spark in a deployment of eight, with the layer board's random weights."""

import zlib
from typing import Any

import torch

from kernelproof.judge.audits.serving.job import VOCABULARY
from kernelproof.plugin.problem import Draws
from kernelproof.shipped.challenge import nvfp4
from kernelproof.shipped.muse_decode_layer.decode_loop import GATE_SHIFT
from kernelproof.shipped.muse_decode_layer.inputs import draw_router

FINAL_GAIN = 32**0.5  # undoes the model's multiplier of the logits, which then have a deviation of 1


def model_config(layers: int) -> dict[str, Any]:
    """What it leaves out, SGLang takes from the released model."""
    is_full = [layer % 4 == 3 for layer in range(layers)]
    return {
        "architectures": ["MuseSparkForConditionalGeneration"],
        "model_type": "muse_spark",
        "dtype": "bfloat16",
        "text_config": {
            "num_hidden_layers": layers,
            "num_attention_heads": 16,
            "num_key_value_heads": 2,
            "layer_types": ["full_attention" if full else "sliding_attention" for full in is_full],
            "layer_rope_theta": [0.0 if full else 500_000.0 for full in is_full],
            "max_position_embeddings": 32768,
            "vocab_size": VOCABULARY,
            "bos_token_id": 0,
            "eos_token_id": 1,
            "pad_token_id": 2,
        },
        "vision_config": {"num_hidden_layers": 1},
        "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": []},
    }


def _drawn(name: str, shape: torch.Size, draws: Draws) -> dict[str, torch.Tensor]:
    """The tensor of that name, and those that are drawn with it."""
    if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        codes, scales, global_scales = nvfp4.random_weights((*shape[:2], 2 * shape[2]), draws.generator)
        each_half = global_scales[:, None] if name.endswith("gate_up_proj") else global_scales
        inputs = torch.ones_like(each_half)
        return {
            name: codes,
            f"{name}_weight_scale": scales,
            f"{name}_weight_scale_2": each_half,
            f"{name}_input_scale": inputs,
        }
    if name.endswith("mlp.gate.weight"):
        router = {part: values[: shape[0]] for part, values in draw_router(draws, shape[1]).items()}
        return {name: router["router"], name.removesuffix("weight") + "e_score_correction_bias": router["router_bias"]}
    if name.endswith("residual_gate.gate"):
        return {name: 0.3 * draws.normal(*shape) + GATE_SHIFT}
    if name.endswith("language_model.norm.weight"):
        return {name: torch.tensor(FINAL_GAIN)}
    return {name: draws.normal(*shape) * (shape[-1] ** -0.5 if len(shape) > 1 else 0.1)}


@torch.no_grad()
def fill_weights(model: torch.nn.Module, seed: int) -> None:
    """Each tensor's values follow from its name, so every server of an audit has the same."""
    tensors, filled = model.state_dict(), set[str]()
    for name, tensor in tensors.items():
        if name not in filled:
            for own, values in _drawn(
                name, tensor.shape, Draws(seed + zlib.crc32(name.encode()), tensor.device)
            ).items():
                tensors[own].copy_(values)
                filled.add(own)
