"""Tiny random models with 4-bit experts, and what Transformers' own model answers with the same weights in FP32."""

import json

import torch
import transformers
from safetensors.torch import save_file

from kernelproof.plugin.problem import Draws
from support.modules import draw_nvfp4
from support.other_experts import dense, draw_mxfp4

HIDDEN, INNER, EXPERTS, VOCABULARY = 64, 64, 4, 64
# Every token takes every expert, each with a weight of its own, so that no rounding can change a route.
SIZES = {"hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": VOCABULARY, "num_experts_per_tok": EXPERTS}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
MODELOPT |= {"ignore": ["lm_head", "*.self_attn.*", "*.gate", "*.shared_experts.*"]}
FAMILIES = {
    "qwen3_moe": ({"num_experts": EXPERTS, "moe_intermediate_size": INNER, "norm_topk_prob": True}, MODELOPT),
    "glm4_moe": (  # with a shared expert, a factor on the routed ones, and a dense first layer
        {"n_routed_experts": EXPERTS, "moe_intermediate_size": INNER, "routed_scaling_factor": 2.5},
        MODELOPT | {"ignore": [*MODELOPT["ignore"], "model.layers.0.mlp.*"]},
    ),
    "mixtral": ({"num_local_experts": EXPERTS}, MODELOPT),  # whose checkpoint has other names than its modules
    "qwen3": ({}, None),  # which has no experts
    "gpt_oss": ({"num_local_experts": EXPERTS, "sliding_window": 4}, {"quant_method": "mxfp4"}),
}


def _modelopt_tensors(experts, prefix, projections, seed):
    gate_up, down = draw_nvfp4("cpu", EXPERTS, HIDDEN, INNER, seed)
    tensors = {}
    for expert in range(EXPERTS):
        experts.gate_up_proj[expert], experts.down_proj[expert] = dense(gate_up, expert), dense(down, expert)
        global_scales = *gate_up.global_scales[expert].expand(2), down.global_scales[expert]
        codes = *gate_up.codes[expert].chunk(2), down.codes[expert]
        scales = *gate_up.scales[expert].chunk(2), down.scales[expert]
        for name, *parts in zip(projections, codes, scales, global_scales, torch.ones(3), strict=True):
            for suffix, part in zip(("weight", "weight_scale", "weight_scale_2", "input_scale"), parts, strict=True):
                tensors[f"{prefix}.{expert}.{name}.{suffix}"] = part.clone()
    return tensors


def _gpt_oss_tensors(experts, prefix, seed):
    tensors, draws = {}, Draws(seed, "cpu")
    for name, n, k in (("gate_up_proj", 2 * INNER, HIDDEN), ("down_proj", HIDDEN, INNER)):
        weight = draw_mxfp4(draws, EXPERTS, n, k)
        getattr(experts, name).copy_(torch.stack([dense(weight, expert).T for expert in range(EXPERTS)]))
        tensors[f"{prefix}.{name}_blocks"] = weight.codes.unflatten(2, (-1, 16))
        tensors[f"{prefix}.{name}_scales"] = weight.scales
    return tensors


def _quantize_attention(attention, prefix, tensors):
    """One matrix as ModelOpt stores NVFP4, one as compressed-tensors does, and one in MXFP4."""
    first, second = (draw_nvfp4("cpu", 1, HIDDEN, HIDDEN, seed)[1] for seed in range(2))
    third = draw_mxfp4(Draws(0, "cpu"), 1, HIDDEN, 2 * HIDDEN)
    for name, weight in (("k_proj", first), ("v_proj", second), ("o_proj", third)):
        getattr(attention, name).weight.copy_(dense(weight, 0))
        del tensors[f"{prefix}.{name}.weight"]
    names = "k_proj.weight", "k_proj.weight_scale", "k_proj.weight_scale_2", "k_proj.k_scale"
    names += "v_proj.weight_packed", "v_proj.weight_scale", "v_proj.weight_global_scale"
    names += "o_proj.weight", "o_proj.weight_scale"
    parts = *first, torch.ones(1), second.codes, second.scales, 1 / second.global_scales, *third
    tensors.update({f"{prefix}.{name}": part[0] for name, part in zip(names, parts, strict=True)})


@torch.no_grad()
def write_model(folder, family, quantizes_attention=False):
    """Writes the checkpoint, and gives Transformers' own model with its weights."""
    torch.manual_seed(0)
    sizes, quantization = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **SIZES, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        spread = 0.3 if parameter.dim() == 1 or "bias" in name else 1 if "embed" in name else HIDDEN**-0.5
        parameter.copy_((spread * torch.randn_like(parameter) + ("norm" in name)).bfloat16())
    tensors = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    for seed, (prefix, experts) in enumerate(model.named_modules()):
        if prefix.endswith(".experts"):
            del tensors[f"{prefix}.gate_up_proj"], tensors[f"{prefix}.down_proj"]
            names = ("w1", "w3", "w2") if family == "mixtral" else ("gate_proj", "up_proj", "down_proj")
            is_gpt_oss = family == "gpt_oss"
            tensors |= (
                _gpt_oss_tensors(experts, prefix, seed)
                if is_gpt_oss
                else _modelopt_tensors(experts, prefix, names, seed)
            )
    if quantizes_attention:
        _quantize_attention(model.model.layers[0].self_attn, "model.layers.0.self_attn", tensors)
    if family == "mixtral":
        tensors = {name.replace(".mlp.", ".block_sparse_moe."): tensor for name, tensor in tensors.items()}
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = {"architectures": [type(model).__name__], "dtype": "bfloat16", "quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(json.loads(config.to_json_string()) | settings))
    return model
