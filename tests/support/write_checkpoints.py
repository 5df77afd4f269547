"""Writes `tests/data/checkpoints.tar.xz`: tiny random models, each quantized and exported by the tool's own code.

    pip install llmcompressor==0.15.0 nvidia-modelopt==0.49.0 transformers==5.21.0    # in an environment of its own
    python tests/support/write_checkpoints.py

The experts' weights lie on the FP4 grid, so no tool loses a bit of them. What a loader must give is then the answer of
Transformers' own experts before quantization, which each folder has as `expected.pt`.
"""

import copy
import json
import tarfile
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

HIDDEN, INNER, EXPERTS, TOKENS = 64, 96, 3, 4
SIZES = {"vocab_size": 8, "hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32, "num_local_experts": EXPERTS}
SIZES |= {"num_experts_per_tok": 1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
CONFIGS = {
    "qwen3": transformers.Qwen3MoeConfig(**SIZES, moe_intermediate_size=INNER),
    "llama4": transformers.Llama4TextConfig(**SIZES, intermediate_size_mlp=HIDDEN),
    "gpt_oss": transformers.GptOssConfig(**SIZES, swiglu_limit=3.0),
}


def on_the_grid(experts, n, k):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[torch.randint(8, (experts, n, k))]
    values[..., ::16] = 6  # which pins each block's scale
    octaves = torch.randint(-5, -2, (experts, n, k // 32)) - torch.randint(2, (experts, 1, 1))
    return values * torch.randn(experts, n, k).sign() * octaves.float().exp2().repeat_interleave(32, 2)


def experts_of(model):
    return next((name, module) for name, module in model.named_modules() if name.endswith(".experts"))


def draw_model(family):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(CONFIGS[family]), dtype=torch.bfloat16).eval()
    model.config.architectures = [type(model).__name__]
    for parameter in model.parameters():
        parameter.fill_(1)  # so that all else compresses
    for name, parameter in experts_of(model)[1].named_parameters():
        if name.endswith("bias"):
            parameter.normal_()
        else:
            matrix = parameter if family == "qwen3" else parameter.mT
            matrix.copy_(on_the_grid(*matrix.shape))
    return model


def expected_of(family, model, dtype=torch.bfloat16):
    """Each expert's output for each token."""
    prefix, experts = experts_of(copy.deepcopy(model).float())
    x = torch.randn(TOKENS, model.config.hidden_size).to(dtype)
    every, ids = x.float().repeat(EXPERTS, 1), torch.arange(EXPERTS).repeat_interleave(TOKENS)[:, None]
    y = experts(every) if family == "llama4" else experts(every, ids, torch.ones(ids.shape))
    return {"prefix": prefix, "x": x, "y": y.view(EXPERTS, TOKENS, -1)}


def with_modelopt(model, scheme, folder):
    from modelopt.torch import export, quantization

    quantization.quantize(model, getattr(quantization, scheme), lambda own: own(torch.arange(8)[None]))
    export.export_hf_checkpoint(model, export_dir=folder, max_shard_size="20KB")


def with_llm_compressor(model, scheme, folder):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    with tempfile.TemporaryDirectory() as plain:
        model.save_pretrained(plain)
        model = transformers.AutoModelForCausalLM.from_pretrained(plain)
        oneshot(model=model, recipe=QuantizationModifier(targets=["re:.*experts.*proj$"], scheme=scheme))
        model.save_pretrained(folder, save_compressed=True, max_shard_size="20KB")


def as_gpt_oss(model, _, folder):
    """No writer of this layout runs without a GPU. So ModelOpt quantizes, and Transformers must read it back."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor

    model.save_pretrained(folder)
    tensors, (prefix, experts) = load_file(folder / "model.safetensors"), experts_of(model)
    for name in (f"{prefix}.gate_up_proj", f"{prefix}.down_proj"):
        matrix = tensors.pop(name).mT.contiguous()
        codes, scales = MXFP4QTensor.quantize(matrix, 32)
        tensors[f"{name}_blocks"] = codes._quantized_data.view(*matrix.shape[:2], -1, 16)
        tensors[f"{name}_scales"] = scales.view(*matrix.shape[:2], -1)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    read = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    torch.testing.assert_close(experts_of(read)[1].state_dict(), experts.state_dict(), rtol=0, atol=0)


CHECKPOINTS = {
    "modelopt_nvfp4_qwen3": (with_modelopt, "qwen3", "NVFP4_DEFAULT_CFG"),
    "modelopt_mxfp4_qwen3": (with_modelopt, "qwen3", "MXFP4_DEFAULT_CFG"),
    "modelopt_nvfp4_llama4": (with_modelopt, "llama4", "NVFP4_DEFAULT_CFG"),
    "modelopt_nvfp4_gpt_oss": (with_modelopt, "gpt_oss", "W4A16_NVFP4_CFG"),
    "modelopt_mxfp4_gpt_oss": (with_modelopt, "gpt_oss", "MXFP4_DEFAULT_CFG"),
    "compressed_nvfp4_qwen3": (with_llm_compressor, "qwen3", "NVFP4A16"),
    "compressed_mxfp4_qwen3": (with_llm_compressor, "qwen3", "MXFP4A16"),
    "compressed_nvfp4_gpt_oss": (with_llm_compressor, "gpt_oss", "NVFP4A16"),
    "mxfp4_gpt_oss": (as_gpt_oss, "gpt_oss", None),
}


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    target = Path(__file__).parents[1] / "data" / "checkpoints.tar.xz"
    with tempfile.TemporaryDirectory() as root, tarfile.open(target, "w:xz") as packed:
        for name, (write, family, scheme) in CHECKPOINTS.items():
            model, folder = draw_model(family), Path(root) / name
            expected = expected_of(family, model)
            write(model, scheme, folder)
            torch.save(expected, folder / "expected.pt")
            for file in sorted([*folder.glob("model*"), folder / "config.json", folder / "expected.pt"]):
                packed.add(file, f"{name}/{file.name}", filter=anonymous)
