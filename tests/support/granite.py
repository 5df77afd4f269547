"""A small trained mixture of experts, with its experts quantized by LLM Compressor.

pip install llmcompressor==0.15.0 transformers==5.21.0    # in an environment of its own
python tests/support/granite.py NVFP4A16 granite-nvfp4    # or W4A16; it takes a few minutes on a CPU
"""

import json
import sys
from pydoc_data.topics import topics

import torch
import transformers
from safetensors.torch import load_file, save_file

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PAGE_TOKENS = 2000


def quantize(scheme, folder):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    oneshot(model=model, recipe=QuantizationModifier(targets=["re:.*experts.*proj$"], scheme=scheme))
    model.save_pretrained(folder, save_compressed=True)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def page_of_text(folder):
    """The tokens of the Python reference manual's pages on objects and on the execution model."""
    text = " ".join(f"{topics['objects']} {topics['execmodel']}".split())
    return transformers.AutoTokenizer.from_pretrained(folder)(text)["input_ids"][:PAGE_TOKENS]


def write_dequantized(folder, destination):
    """Transformers' own loader leaves this model's quantized experts out, so compressed-tensors widens them for it."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    (group,) = config.pop("quantization_config")["config_groups"].values()
    compressor, scheme = BaseCompressor.get_value_from_registry(group["format"]), QuantizationScheme(**group)
    projections = {}
    for name in [name for name in tensors if ".experts." in name]:
        stem, _, part = name.rpartition(".")
        projections.setdefault(stem, {})[part] = tensors.pop(name)

    def stacked(block, projection):
        parts = (projections[f"{block}.experts.{expert}.{projection}"] for expert in range(config["num_local_experts"]))
        return torch.stack([compressor.decompress(part, scheme)["weight"].bfloat16() for part in parts])

    for block in (f"model.layers.{layer}.block_sparse_moe" for layer in range(config["num_hidden_layers"])):
        tensors[f"{block}.input_linear.weight"] = torch.cat([stacked(block, "gate_proj"), stacked(block, "up_proj")], 1)
        tensors[f"{block}.output_linear.weight"] = stacked(block, "down_proj")
    destination.mkdir(exist_ok=True)
    (destination / "config.json").write_text(json.dumps(config))
    save_file(tensors, destination / "model.safetensors")


if __name__ == "__main__":
    quantize(*sys.argv[1:])
