"""The model that an audit serves: a built-in architecture with random weights, or a checkpoint. It needs no torch."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from kernelproof.errors import InputError
from kernelproof.records.files import content_digest, read_json
from kernelproof.records.serving import MUSE_SPARK, MUSE_SPARK_RANK_0, ServedModel

MUSE_SPARK_RANKS, MUSE_SPARK_LOCAL_EXPERTS, MUSE_SPARK_VOCABULARY = 8, 32, 202048
SPECIAL_TOKENS = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
# With zero points and in groups of 128, as AWQ's checkpoints are. As for NVFP4, only the experts are quantized.
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
QWEN3_NVFP4 = NVFP4 | {"ignore": ["lm_head", "*.self_attn.*", "*.mlp.gate"]}
QWEN3_INT4 = AWQ | {"modules_to_not_convert": ["lm_head", "self_attn", "mlp.gate"]}
FORMAT_WORDS = "fp4", "pack-quantized", "awq", "gptq"


def _muse_spark(layers: int, vocabulary: int) -> dict[str, Any]:
    """One GPU's share in a deployment of eight. What it leaves out, SGLang takes from the released model."""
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
            "vocab_size": vocabulary,
            **SPECIAL_TOKENS,
        },
        "vision_config": {"num_hidden_layers": 1},
        "quantization_config": NVFP4 | {"ignore": []},
    }


def _qwen3_30b(layers: int, quantization: dict[str, Any]) -> dict[str, Any]:
    return {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
        **SPECIAL_TOKENS,
        "quantization_config": quantization,
    }


def _gpt_oss(layers: int, experts: int) -> dict[str, Any]:
    """Transformers' defaults for the RoPE and for the layers' kinds are the published ones."""
    return {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_local_experts": experts,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "sliding_window": 128,
        "vocab_size": 201088,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": False,
        **SPECIAL_TOKENS,
        "quantization_config": {"quant_method": "mxfp4"},
    }


class Architecture(NamedTuple):
    config: Callable[[int], dict[str, Any]]  # of a model with that many layers
    layers: int


ARCHITECTURES = {
    MUSE_SPARK.name: Architecture(lambda layers: _muse_spark(layers, vocabulary=4096), 62),
    MUSE_SPARK_RANK_0.name: Architecture(
        lambda layers: _muse_spark(layers, vocabulary=MUSE_SPARK_VOCABULARY // MUSE_SPARK_RANKS), 62
    ),
    "qwen3-30b-a3b": Architecture(lambda layers: _qwen3_30b(layers, QWEN3_NVFP4), 48),
    "qwen3-30b-a3b-int4": Architecture(lambda layers: _qwen3_30b(layers, QWEN3_INT4), 48),
    "gpt-oss-20b": Architecture(lambda layers: _gpt_oss(layers, experts=32), 24),
    "gpt-oss-120b": Architecture(lambda layers: _gpt_oss(layers, experts=128), 36),
}


class Model(BaseModel):
    name: str
    config: dict[str, Any]  # its `config.json`
    checkpoint: Path | None = None

    def setting(self, name: str) -> Any:
        """Of the language model, which a multimodal one keeps in a section of its own. None if it is not there."""
        sections = [self.config.get("text_config"), self.config, *self.config.values()]
        return next((own[name] for own in sections if isinstance(own, dict) and own.get(name) is not None), None)

    @property
    def is_share_of_muse_spark(self) -> bool:
        """Whether it is built in, with an eighth of that model's heads and experts."""
        return self.described() in (MUSE_SPARK, MUSE_SPARK_RANK_0)

    def with_layers(self, layers: int) -> "Model":
        return Model(name=self.name, config=ARCHITECTURES[self.name].config(layers))

    def described(self) -> ServedModel:
        digest = content_digest(self.config) if self.checkpoint else None
        return ServedModel(name=self.name, model_type=self.config["model_type"], checkpoint_config_digest=digest)


def _checkpoint(folder: Path) -> Model:
    path = folder / "config.json"
    config = read_json(path, constant=str)  # Mamba layers have a limit of Infinity, which the audit never reads
    model = Model(name=Path(os.path.abspath(folder)).name, config=config, checkpoint=folder.absolute())
    if not isinstance(model.config.get("model_type"), str) or not isinstance(model.setting("vocab_size"), int):
        raise InputError(f"{path}: has no model_type or no vocab_size, so it is not that of a language model")
    # Every tool and family has its own keys for these, so this catches only what plainly cannot be served.
    settings = json.dumps([model.config, *map(read_json, folder.glob("hf_quant_config.json"))]).lower()
    for words, lack in ((FORMAT_WORDS, "is not quantized to FP4 or INT4"), (("expert",), "has no experts")):
        if not any(word in settings for word in words):
            raise InputError(f"{folder}: {lack}, and a serving audit needs NVFP4, MXFP4 or INT4 experts")
    return model


def find_model(name: str) -> Model:
    """From what `--model` gives."""
    if architecture := ARCHITECTURES.get(name.lower()):
        if Path(name).is_dir():
            raise InputError(f"{name} is both a folder and a built-in model; give ./{name}, or run from another folder")
        return Model(name=name.lower(), config=architecture.config(architecture.layers))
    if os.path.isfile(name):
        raise InputError(f"{name}: is a file; give --model the checkpoint's folder")
    if not os.path.isdir(name):
        known = ", ".join(ARCHITECTURES)
        raise InputError(f'"{name}": no such folder; --model takes a checkpoint\'s folder or {known}')
    return _checkpoint(Path(name))
