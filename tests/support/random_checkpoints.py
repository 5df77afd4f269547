"""Checkpoints of a few layers with the serving audit's random weights, so that any number of ranks loads one model."""

import json
from unittest import mock

import torch
from safetensors.torch import save_file

from kernelproof.judge.audits.serving.job import SHALLOW_LAYERS
from kernelproof.judge.audits.serving.models import find_model
from kernelproof.judge.audits.serving.weights import fill_weights

BF16, E4M3, FP32 = torch.bfloat16, torch.float8_e4m3fn, torch.float32
# Each of two ranks has the heads of one of eight, and one rank has those of one of four. The experts are narrow.
MUSE_SPARK_SIZES = {"hidden_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 64}
MUSE_SPARK_SIZES |= {"num_local_experts": 256, "moe_hidden_size": 4096, "moe_intermediate_size": 256}
QWEN3_SIZES = {"vocab_size": 4096}


def _attention(size):
    hidden, head_dim = size("hidden_size"), size("head_dim")
    queries, keys = size("num_attention_heads") * head_dim, size("num_key_value_heads") * head_dim
    shapes = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    return {f"self_attn.{name}_proj.weight": (shape, BF16) for name, shape in shapes.items()}


def _muse_spark_layer(size):
    hidden, width, inner = size("hidden_size"), size("moe_hidden_size"), size("moe_intermediate_size")
    experts, forms = size("num_local_experts"), _attention(size)
    forms["self_attn.gate_proj.weight"] = forms["self_attn.q_proj.weight"]
    for name in ("input_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"):
        forms[f"{name}.weight"] = (hidden,), BF16
    for name in ("post_attention", "post_feedforward"):
        forms[f"{name}_residual_gate.gate"] = (hidden,), BF16
    for name, n, k, halves in (("gate_up_proj", 2 * inner, width, (2,)), ("down_proj", width, inner, ())):
        forms[f"mlp.experts.{name}"] = (experts, n, k // 2), torch.uint8
        forms[f"mlp.experts.{name}_weight_scale"] = (experts, n, k // 16), E4M3
        for scale in ("weight_scale_2", "input_scale"):
            forms[f"mlp.experts.{name}_{scale}"] = (experts, *halves), FP32
    return forms | {
        "mlp.gate.weight": ((experts, hidden), FP32),
        "mlp.gate.e_score_correction_bias": ((experts,), FP32),
        "mlp.pre_expert_proj.weight": ((width, hidden), BF16),
        "mlp.post_expert_proj.weight": ((hidden, width), BF16),
        "mlp.pre_expert_norm.weight": ((width,), BF16),
        "mlp.experts.post_expert_norm.weight": ((width,), BF16),
    }


def _qwen3_layer(size):
    """The experts are stacked and named as in a server, which is how `fill_weights` knows them."""
    hidden, inner, experts = size("hidden_size"), size("moe_intermediate_size"), size("num_experts")
    forms = _attention(size) | {"mlp.gate.weight": ((experts, hidden), BF16)}
    for name in ("input_layernorm", "post_attention_layernorm"):
        forms[f"{name}.weight"] = (hidden,), BF16
    for name in "qk":
        forms[f"self_attn.{name}_norm.weight"] = (size("head_dim"),), BF16
    for name, n, k in (("w13", 2 * inner, hidden), ("w2", hidden, inner)):
        forms[f"mlp.experts.{name}_weight"] = (experts, n, k // 2), torch.uint8
        forms[f"mlp.experts.{name}_weight_scale"] = (experts, n, k // 16), E4M3
        for scale in ("weight_scale_2", "input_scale"):
            forms[f"mlp.experts.{name}_{scale}"] = (experts,), FP32
    return forms


def _as_modelopt_has_them(name, tensor):
    prefix, _, last_name = name.rpartition(".")
    matrix, _, part = last_name.partition("_")
    if not (projections := {"w13": ("gate_proj", "up_proj"), "w2": ("down_proj",)}.get(matrix)):
        yield name, tensor
        return
    for expert, stacked in enumerate(tensor):
        for place, projection in enumerate(projections):
            values = stacked.chunk(len(projections))[place] if stacked.dim() else stacked
            yield f"{prefix}.{expert}.{projection}.{part}", values.clone()


def write_checkpoint(folder, name, device, **other_sizes):
    """Gives the built-in model of that name at the checkpoint's sizes. The weights are drawn on `device`."""
    model = find_model(name).with_layers(SHALLOW_LAYERS)
    if model.described().is_muse_spark:
        model.config["text_config"] |= MUSE_SPARK_SIZES | other_sizes
        prefix, layer = "model.language_model", _muse_spark_layer(model.setting)
    else:
        model.config |= QWEN3_SIZES | other_sizes
        prefix, layer = "model", _qwen3_layer(model.setting)
    vocabulary = (model.setting("vocab_size"), model.setting("hidden_size")), BF16
    forms = {"lm_head.weight": vocabulary, f"{prefix}.embed_tokens.weight": vocabulary}
    forms[f"{prefix}.norm.weight"] = (model.setting("hidden_size"),), BF16
    for number in range(model.setting("num_hidden_layers")):
        forms |= {f"{prefix}.layers.{number}.{key}": form for key, form in layer.items()}
    tensors = {key: torch.empty(shape, dtype=dtype, device=device) for key, (shape, dtype) in forms.items()}
    fill_weights(mock.Mock(state_dict=tensors.copy, named_parameters=tensors.items), model, seed=0)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(model.config))
    stored = dict(item for key, tensor in tensors.items() for item in _as_modelopt_has_them(key, tensor.cpu()))
    save_file(stored, folder / "model.safetensors")
    return model
