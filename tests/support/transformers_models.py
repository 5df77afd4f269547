"""`from_pretrained` with our experts, against Transformers' own models. Run as `python -m ... FOLDER`."""

import os
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.interpreted import interpret_for_a_server

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", USE_HUB_KERNELS="0")
interpret_for_a_server()

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM  # noqa: E402
from transformers.integrations.accelerate import compute_module_sizes  # noqa: E402

from kernelproof.plugin.checks import compare  # noqa: E402
from muse_kernels.servers.transformers import with_fp4_experts  # noqa: E402
from support import int4_checkpoints  # noqa: E402
from support.checkpoints import UNUSABLE, unpack  # noqa: E402
from support.odd_shapes import assert_holds  # noqa: E402
from support.tiny_models import write_model  # noqa: E402

PROMPT = torch.tensor([[3, 4]])
EXPERTS = "model.layers.0.mlp.experts"


def load(folder, settings=None, **options):
    config = with_fp4_experts(AutoConfig.from_pretrained(folder, **settings or {}))
    model, report = AutoModelForCausalLM.from_pretrained(folder, config=config, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def whole_models(root):
    """GLM has a shared expert and a dense layer, and Mixtral's checkpoint has other names than its modules."""
    for family in ("gpt_oss", "glm4_moe", "mixtral"):
        reference = write_model(root / family, family, quantizes_attention=family == "mixtral")
        model = load(root / family, device_map="auto")
        assert_holds(compare("logits", model(PROMPT).logits, reference(PROMPT).logits.bfloat16(), 0.02))
        assert not any(".experts." in name for name, _ in model.named_parameters()), "nothing is dequantized"
    options = {"max_new_tokens": 2, "do_sample": False}
    assert torch.equal(model.generate(PROMPT, **options), reference.generate(PROMPT, **options))
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained(root / "saved")
    base = AutoModel.from_pretrained(root / family, config=with_fp4_experts(AutoConfig.from_pretrained(root / family)))
    assert all(map(torch.equal, base.state_dict().values(), model.model.state_dict().values()))


def room_for_weights(root):
    """What `device_map="auto"` is told before anything is loaded."""
    model = load(root / "mixtral")
    with torch.device("meta"):
        empty = type(model)(model.config).bfloat16()
        model.hf_quantizer.preprocess_model(empty, checkpoint_files=[str(root / "mixtral" / "model.safetensors")])
    sizes, stored = (
        compute_module_sizes(empty, model.hf_quantizer)[0],
        load_file(root / "mixtral" / "model.safetensors"),
    )
    packed = sum(tensor.nbytes for name, tensor in stored.items() if "0.block_sparse_moe.experts" in name)
    assert sizes[EXPERTS] == pytest.approx(packed, rel=0.01)
    assert sizes["model.layers.0.self_attn"] == compute_module_sizes(model)[0]["model.layers.0.self_attn"]


def written_by_other_tools(root):
    folders = [
        folder for folder in unpack(root / "tools").iterdir() if folder.name not in (UNUSABLE, "modelopt_nvfp4_llama4")
    ]
    assert len(folders) == 7
    for folder in folders:
        prefix, x, y = torch.load(folder / "expected.pt").values()
        ids = torch.ones(len(x), 1, dtype=torch.int64)
        assert_holds(
            compare("output", load(folder).get_submodule(prefix)(x, ids, ids.bfloat16()), y[1].bfloat16(), 0.006)
        )


def int4(root):
    """Each model gets the dtype that its configuration names, though GPTQModel stores FP16 scales for a BF16 one."""
    written = int4_checkpoints.unpack(root / "int4")
    for name in ("compressed_rows_attention", "awq_attention", "gptq_asymmetric_attention", "gptq_v2_asymmetric"):
        model = load(written / name)
        int4_checkpoints.assert_answers(model.get_submodule(EXPERTS), written / name)
        if name.endswith("attention"):
            expected = torch.load(written / name / "o_proj.pt")
            torch.testing.assert_close(model.model.layers[0].self_attn.o_proj.weight.data, expected, rtol=0, atol=0)


def activations(root):
    """The model's own decides, and not the checkpoint's configuration."""
    reference = write_model(root / "qwen3_moe", "qwen3_moe").get_submodule(EXPERTS)
    reference.act_fn = torch.nn.GELU("tanh")
    ours = load(root / "qwen3_moe", {"hidden_act": "gelu_pytorch_tanh"}).get_submodule(EXPERTS)
    x, ids = torch.randn(2, 64).bfloat16(), torch.ones(2, 1, dtype=torch.int64)
    assert_holds(compare("output", ours(x, ids, ids.float()), reference(x.float(), ids, ids.float()).bfloat16(), 0.006))


def refusals(root):
    write_model(root / "qwen3", "qwen3")
    rotated = {"quantization_config": {"quant_method": "compressed-tensors", "transform_config": {"groups": 1}}}
    for folder, settings, options, message in (
        ("qwen3", None, {}, "has no NVFP4, MXFP4 or INT4 experts"),
        ("tools/modelopt_nvfp4_llama4", None, {}, "is a Llama4TextExperts, which does not have"),
        ("qwen3_moe", {"hidden_act": "relu"}, {}, "whose activation we lack"),
        ("qwen3_moe", rotated, {}, "has a transform_config"),
        ("qwen3_moe", None, {"dtype": torch.float16}, "FP4 experts take BF16 activations"),
        ("qwen3_moe", None, {"dtype": torch.float32}, "take 16-bit activations"),
        ("qwen3_moe", None, {"device_map": {"model": "cpu", "lm_head": "disk"}}, "cannot be offloaded"),
    ):
        with pytest.raises(ValueError, match=message):
            load(root / folder, settings, **options)
    with pytest.raises(TypeError, match="not a str"):
        with_fp4_experts("a folder")

    tensors, stem = load_file(file := root / "qwen3_moe" / "model.safetensors"), "model.layers.0.self_attn.q_proj"
    in_fp8 = {
        f"{stem}.weight": tensors[f"{stem}.weight"].to(torch.float8_e4m3fn),
        f"{stem}.weight_scale": torch.ones(()),
    }
    save_file({name: tensor.clone() for name, tensor in (tensors | in_fp8).items()}, file, {"format": "pt"})
    with pytest.raises(ValueError, match="q_proj is not NVFP4, MXFP4 or INT4"):
        load(file.parent)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for check in (whole_models, room_for_weights, written_by_other_tools, int4, activations, refusals):
        check(Path(sys.argv[1]))
        print(check.__name__, "holds")
