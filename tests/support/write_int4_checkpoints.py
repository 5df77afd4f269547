"""Writes `tests/data/int4_checkpoints.tar.xz`: a tiny random Qwen3 MoE, as each tool's own code stores it in INT4.

    pip install llmcompressor==0.15.0 gptqmodel==7.7.0 transformers==5.21.0    # in an environment of its own
    pip install --no-deps autoawq==0.2.9
    GPTQMODEL_CPU_WORKERS=2 python tests/support/write_int4_checkpoints.py

The weights lie on the INT4 grid, so no tool loses a bit of them. What a loader must give is then the answer of
Transformers' own experts before quantization, which each folder has in `expected.pt`. Where the attention is quantized
too, `o_proj.pt` has that weight.
"""

import copy
import json
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file
from write_checkpoints import SIZES, anonymous, expected_of

HIDDEN, INNER = 128, 64  # the least that the servers give to Marlin
CONFIG = transformers.Qwen3MoeConfig(**SIZES | {"hidden_size": HIDDEN}, moe_intermediate_size=INNER)


class Scheme(NamedTuple):
    group: int  # or 0 for a whole row
    is_symmetric: bool
    dtype: torch.dtype
    has_attention: bool = False
    gptq_format: str = "gptq"


def on_the_grid(shape, scheme):
    """The codes are the same in every checkpoint, so that they compress. Every group has both 0 and 15."""
    codes = torch.randint(16, shape, generator=torch.Generator().manual_seed(0))
    codes[..., ::32], codes[..., 1::32] = 0, 15
    codes = codes.unflatten(-1, (-1, scheme.group or shape[-1]))
    groups = *codes.shape[:-1], 1
    steps = torch.randint(4, 8, groups) / 256
    zero_points = torch.full(groups, 8) if scheme.is_symmetric else torch.randint(16, groups)
    # Symmetric quantizers take the largest size for 7.5 steps, and round that to the code 0.
    to_quantize = (codes - zero_points).clamp(min=-7.5 if scheme.is_symmetric else -15)
    return ((codes - zero_points) * steps).flatten(-2), (to_quantize * steps).flatten(-2)


def draw_models(scheme):
    """The model that a loader must arrive at, and the one that the tool is given."""
    torch.manual_seed(0)
    exact = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(CONFIG), dtype=scheme.dtype).eval()
    exact.config.architectures = [type(exact).__name__]
    for parameter in exact.parameters():
        parameter.fill_(1)  # so that all else compresses
    given = copy.deepcopy(exact)
    for name, parameter in exact.named_parameters():
        if ".experts." in name or (scheme.has_attention and name.endswith("_proj.weight")):
            parameter[:], given.get_parameter(name)[:] = on_the_grid(parameter.shape, scheme)
    return exact, given


def with_llm_compressor(plain, scheme, folder):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    weights = {"num_bits": 4, "symmetric": scheme.is_symmetric}
    weights |= {"strategy": "group", "group_size": scheme.group} if scheme.group else {"strategy": "channel"}
    targets = ["re:.*proj$" if scheme.has_attention else "re:.*experts.*proj$"]
    model = transformers.AutoModelForCausalLM.from_pretrained(plain)
    oneshot(model=model, recipe=QuantizationModifier(config_groups={"all": {"targets": targets, "weights": weights}}))
    model.save_pretrained(folder, save_compressed=True)


def with_gptqmodel(plain, scheme, folder):
    from gptqmodel import GPTQModel, QuantizeConfig
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({str(token): token for token in range(CONFIG.vocab_size)}, unk_token="0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2").save_pretrained(plain)
    options = {"group_size": scheme.group, "sym": scheme.is_symmetric, "desc_act": False, "format": scheme.gptq_format}
    options["dynamic"] = None if scheme.has_attention else {"-:.*self_attn.*": {}}
    model = GPTQModel.load(
        plain, QuantizeConfig(bits=4, device="cpu", offload_to_disk=False, **options), dtype=scheme.dtype
    )
    tokens = torch.arange(64)[None] % CONFIG.vocab_size
    model.quantize([{"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}], backend="torch")
    model.save(str(folder))


def with_autoawq(plain, scheme, folder):
    """Its search would scale the weights off the grid. So only its quantizer, its layer and its settings are used."""
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer

    quantizer, tensors = object.__new__(AwqQuantizer), load_file(Path(plain, "model.safetensors"))
    vars(quantizer).update(group_size=scheme.group, w_bit=4, zero_point=True)
    kept = ["mlp.gate"] if scheme.has_attention else ["mlp.gate", "self_attn"]
    for name in list(tensors):
        if name.endswith("_proj.weight") and (scheme.has_attention or ".experts." in name):
            linear = torch.nn.Linear(*tensors[name].T.shape, bias=False)
            linear.weight.data, scales, zeros = quantizer.pseudo_quantize_tensor(tensors.pop(name))
            packed = WQLinear_GEMM.from_linear(linear, 4, scheme.group, False, scales.T.contiguous(), zeros.T)
            tensors |= packed.state_dict(prefix=name.removesuffix("weight"))
    settings = AwqConfig(q_group_size=scheme.group, modules_to_not_convert=kept).to_transformers_dict()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads(Path(plain, "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


BF16, FP16 = torch.bfloat16, torch.float16
CHECKPOINTS = {
    "compressed": (with_llm_compressor, Scheme(32, True, BF16)),
    "compressed_asymmetric": (with_llm_compressor, Scheme(64, False, FP16)),
    "compressed_rows_attention": (with_llm_compressor, Scheme(0, False, BF16, has_attention=True)),
    "awq": (with_autoawq, Scheme(32, False, FP16)),
    "awq_attention": (with_autoawq, Scheme(32, False, FP16, has_attention=True)),
    "gptq": (with_gptqmodel, Scheme(64, True, FP16)),
    "gptq_asymmetric_attention": (with_gptqmodel, Scheme(32, False, FP16, has_attention=True)),
    "gptq_v2_asymmetric": (with_gptqmodel, Scheme(32, False, BF16, gptq_format="gptq_v2")),
}


def write_plain(scheme, folder):
    exact, given = draw_models(scheme)
    given.save_pretrained(f"{folder}_plain")
    folder.mkdir()
    torch.save(expected_of("qwen3", exact, scheme.dtype), folder / "expected.pt")
    if scheme.has_attention:
        torch.save(exact.model.layers[0].self_attn.o_proj.weight.data, folder / "o_proj.pt")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    target = Path(__file__).parents[1] / "data" / "int4_checkpoints.tar.xz"
    with tempfile.TemporaryDirectory() as root, tarfile.open(target, "w:xz") as packed:
        for name, (_, scheme) in CHECKPOINTS.items():  # first, since GPTQModel changes Transformers' classes
            write_plain(scheme, Path(root, name))
        for name, (write, scheme) in CHECKPOINTS.items():
            write(f"{root}/{name}_plain", scheme, folder := Path(root, name))
            for file in sorted([*folder.glob("model*"), folder / "config.json", *folder.glob("*.pt")]):
                packed.add(file, f"{name}/{file.name}", filter=anonymous)
