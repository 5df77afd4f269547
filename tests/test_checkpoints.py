"""Experts load from checkpoints as people publish them, and what would change the result is applied or refused."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from muse_kernels import Nvfp4Experts, Swiglu
from support import checkpoints, modules
from support.interpreted import run_interpreted

CPU = torch.device("cpu")
PREFIX, INDEX = "model.layers.0.mlp.experts", "model.safetensors.index.json"


def test_other_tools_checkpoints_give_the_answers_of_transformers():
    run_interpreted("support.checkpoints:answers")


@pytest.mark.gpu
def test_other_tools_checkpoints_give_the_answers_of_transformers_on_the_gpu():
    checkpoints.answers(torch.device("cuda", 0))


@pytest.fixture
def written(tmp_path):
    return checkpoints.unpack(tmp_path)


def load(folder, prefix=PREFIX, **options):
    return Nvfp4Experts.from_checkpoint(folder, prefix, device="cpu", **options)


def assert_refused(folder, words):
    with pytest.raises((ValueError, FileNotFoundError), match=re.escape(words)) as raised:
        load(folder)
    assert str(raised.value).startswith(str(folder)) and "\n" not in str(raised.value)


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_bytes()))), "utf-8-sig")


def add_tensors(folder, tensors):
    save_file(tensors, folder / "more.safetensors")
    edit(folder / INDEX, lambda index: {"weight_map": index["weight_map"] | dict.fromkeys(tensors, "more.safetensors")})


def test_the_index_says_which_shards_count(written):
    folder = written / "compressed_nvfp4_qwen3"
    expected, name = load(folder), f"{PREFIX}.1.down_proj.weight_global_scale"
    save_file({name: torch.ones(1)}, folder / "stale.safetensors")
    (folder / "._stale.safetensors").write_bytes(b"Mac OS X")
    edit(folder / INDEX, lambda index: {"weight_map": index["weight_map"] | {"other": "not downloaded.safetensors"}})
    modules.assert_same(load(folder), expected)

    edit(folder / INDEX, lambda index: {"weight_map": index["weight_map"] | {name: "gone.safetensors"}})
    assert_refused(folder, "gone.safetensors: no such file")
    save_file({}, folder / "gone.safetensors")
    assert_refused(folder, f"gone.safetensors: has no tensor {name}, though {INDEX} says so")
    for text, words in (("{", "is not JSON"), ("[]", "is no JSON object"), ("{}", "has no weight_map")):
        (folder / INDEX).write_text(text)
        assert_refused(folder, words)
    (folder / INDEX).unlink()
    assert_refused(folder, f"and stale.safetensors, and no {INDEX} says which")
    (folder / "stale.safetensors").unlink()
    modules.assert_same(load(folder), expected)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("modelopt_nvfp4_qwen3", "2.down_proj.pre_quant_scale"),
        ("modelopt_nvfp4_qwen3", "1.up_proj.bias"),
        ("modelopt_mxfp4_qwen3", "0.gate_proj.weight_scale_2"),
        ("compressed_nvfp4_qwen3", "0.gate_proj.weight_zero_point"),
        ("modelopt_nvfp4_gpt_oss", "down_proj_pre_quant_scale"),
        ("modelopt_nvfp4_qwen3", "2.output_norm.weight"),
        ("modelopt_nvfp4_qwen3", "per_expert_scale"),
        ("modelopt_nvfp4_qwen3", "post_expert_norm.bias"),
        ("modelopt_nvfp4_gpt_oss", "lora.down_A"),
        ("modelopt_nvfp4_gpt_oss", "0.down_proj.bias"),
    ],
)
def test_a_tensor_that_is_not_applied_is_refused_by_name(written, name, tensor):
    add_tensors(written / name, {f"{PREFIX}_router.weight": torch.ones(64)})
    load(written / name)
    add_tensors(written / name, dict.fromkeys([f"{PREFIX}.{tensor}"], torch.ones(96)) | {"other": torch.ones(1)})
    assert_refused(written / name, f"has {PREFIX}.{tensor}, which these experts cannot apply")


def test_a_missing_expert_is_not_taken_for_the_end(written):
    folder = written / "modelopt_nvfp4_qwen3"
    edit(folder / INDEX, lambda index: {"weight_map": {k: v for k, v in index["weight_map"].items() if ".1." not in k}})
    assert_refused(folder, f"has no tensor {PREFIX}.1.gate_proj.weight")


@pytest.mark.parametrize(("name", "activation"), [("gelu", "geglu"), ("gelu_pytorch_tanh", "geglu_tanh")])
def test_the_configuration_names_the_activation(written, name, activation):
    folder = written / "modelopt_nvfp4_qwen3"
    plain, expected = load(folder), load(folder, activation=activation)
    edit(folder / "config.json", lambda config: config | {"hidden_act": name})
    modules.assert_same(load(folder), expected)
    assert expected.layout != plain.layout


@pytest.mark.parametrize("key", ["text_config", "backbone"])
@pytest.mark.parametrize("setting", [{"hidden_act": "mish"}, {"swiglu_limit": 10.0}])
def test_an_activation_that_is_not_known_must_be_given(written, setting, key):
    folder = written / "modelopt_nvfp4_qwen3"
    expected = load(folder, swiglu=Swiglu(limit=10))
    edit(folder / "config.json", lambda config: {key: config | setting})
    assert_refused(folder, "has {}={!r}; if that is a SwiGLU".format(*next(iter(setting.items()))))
    modules.assert_same(load(folder, swiglu=Swiglu(limit=10)), expected)


@pytest.mark.parametrize("name", ["modelopt_nvfp4_gpt_oss", "compressed_nvfp4_gpt_oss", "modelopt_nvfp4_qwen3"])
@pytest.mark.parametrize("keys", [["llm_config"], ["backbone"], ["text_config", "thinker_config"]])
def test_the_language_models_settings_are_found_inside_a_wrappers(written, name, keys):
    expected = load(written / name)
    for key in keys:
        wrapper = {"model_type": "wrapper", "vision_config": {"hidden_act": "gelu", "use_swiglu_ffn": True}}
        edit(written / name / "config.json", lambda config, key=key, wrapper=wrapper: wrapper | {key: config})
    modules.assert_same(load(written / name), expected)


def test_experts_with_biases_are_refused_where_it_is_unclear_whether_they_are_gpt_osss(written):
    stacked, separate = written / "modelopt_nvfp4_gpt_oss", written / "compressed_nvfp4_gpt_oss"
    edit(stacked / "config.json", lambda config: {"thinker": config, "talker": config | {"model_type": "other"}})
    assert_refused(stacked, "has gpt-oss and another model with experts")
    edit(stacked / "config.json", lambda _: {"model_type": "wrapper"})
    assert_refused(stacked, "but no config.json that names the model as gpt_oss")
    (separate / "config.json").unlink()
    assert_refused(separate, "but no config.json that names the activation")


def test_layouts_that_cannot_be_read_are_named(written):
    assert_refused(written / checkpoints.UNUSABLE, "gate_up_proj has its blocks along its outputs")
    (written / "modelopt_nvfp4_gpt_oss" / "config.json").unlink()
    assert_refused(written / "modelopt_nvfp4_gpt_oss", "but no config.json that names the model")
    for name in ("0.gate_proj.weight", "gate_up_proj"):
        (folder := written / name).mkdir()
        save_file({f"{PREFIX}.{name}": torch.ones(2, 16, 16).bfloat16()}, folder / "model.safetensors")
        assert_refused(folder, "is not NVFP4, MXFP4 or INT4")


def test_the_original_names_of_gpt_oss_load_too(written):
    (folder := written / "original").mkdir()
    names = {"gate_up_proj": "mlp1", "down_proj": "mlp2", "_blocks": "_weight.blocks", "_scales": "_weight.scales"}
    tensors = load_file(written / "mxfp4_gpt_oss" / "model.safetensors")
    renamed = {re.sub("|".join(names), lambda found: names[found[0]], name): own for name, own in tensors.items()}
    renamed |= {f"{PREFIX}.{name}": torch.ones(3) for name in ("norm.scale", "gate.weight", "gate.bias")}
    save_file(renamed, folder / "model.safetensors")
    shutil.copy(written / "mxfp4_gpt_oss" / "config.json", folder)
    edit(folder / "config.json", lambda config: {"swiglu_limit": config["swiglu_limit"]})
    modules.assert_same(load(folder), load(written / "mxfp4_gpt_oss"))


def checkpoint(gate_up, down, names=("gate_proj", "up_proj", "down_proj")):
    tensors = {}
    for expert in range(len(down.codes)):
        own = [[part[expert].chunk(2)[half] for part in gate_up] for half in (0, 1)] + [[part[expert] for part in down]]
        for name, parts in zip(names, own, strict=True):
            for part, tensor in zip(("weight", "weight_scale", "weight_scale_2"), parts, strict=True):
                tensors[f"{PREFIX}.{expert}.{name}.{part}"] = tensor.clone()
            tensors[f"{PREFIX}.{expert}.{name}.input_scale"] = torch.ones(())
    return tensors


def stacked_checkpoint(gate_up, down):
    parts = "", "_weight_scale", "_weight_scale_2"
    named = ("gate_up_proj", gate_up), ("down_proj", down)
    return {
        f"{PREFIX}.{name}{part}": tensor for name, weight in named for part, tensor in zip(parts, weight, strict=True)
    }


@pytest.mark.parametrize(
    "layout", [checkpoint, lambda *weights: checkpoint(*weights, ("w1", "w3", "w2")), stacked_checkpoint]
)
def test_experts_load_from_the_shards_of_a_modelopt_checkpoint(tmp_path, layout):
    weights = modules.draw_nvfp4(CPU, 4, 64, 32)
    tensors = list(layout(*weights).items())
    for shard in range(2):
        save_file(dict(tensors[shard::2]), tmp_path / f"model-{shard}.safetensors")
    for chosen, rows in ((None, slice(None)), (range(1, 3), slice(1, 3))):
        gate_up, down = (type(weight)(*(part[rows] for part in weight)) for weight in weights)
        loaded = Nvfp4Experts.from_checkpoint(tmp_path, PREFIX, experts=chosen, device="cpu")
        modules.assert_same(loaded, Nvfp4Experts(gate_up=gate_up, down=down, first_expert=rows.start or 0))
    with pytest.raises(ValueError, match=r"experts\.4\.\w+\.weight$|has 4 experts"):
        Nvfp4Experts.from_checkpoint(tmp_path, PREFIX, experts=range(2, 5), device="cpu")
    with pytest.raises(ValueError, match=f"under the prefix 'elsewhere'; it has some under '{PREFIX}'$"):
        Nvfp4Experts.from_checkpoint(tmp_path, "elsewhere", device="cpu")


@pytest.mark.parametrize("stem", [PREFIX, "model.layers.0.mlp"])
def test_muse_sparks_post_norm_is_read_unless_one_is_given(tmp_path, stem):
    gate_up, down = modules.draw_nvfp4(CPU, 2, 64, 32)
    stored, given = torch.linspace(-1, 1, 128).bfloat16().chunk(2)
    save_file(checkpoint(gate_up, down) | {f"{stem}.post_expert_norm.weight": stored}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"text_config": {"post_norm_eps": 1e-8}}')
    modules.assert_same(load(tmp_path), Nvfp4Experts(gate_up=gate_up, down=down, post_norm=stored))
    modules.assert_same(load(tmp_path, post_norm=given), Nvfp4Experts(gate_up=gate_up, down=down, post_norm=given))
    with pytest.raises(ValueError, match=r"^inner must be the whole width, since a post-norm needs"):
        load(tmp_path, inner=range(16))
    (tmp_path / "config.json").write_text('{"text_config": {"post_norm_eps": 1e-5}}')
    assert_refused(tmp_path, "has post_norm_eps=1e-05, but the experts' post-norm needs 1e-08")


@pytest.mark.parametrize(
    ("tensor", "value", "words"),
    [
        ("1.down_proj.weight_scale", torch.nan, "down.scales has a NaN"),
        ("0.up_proj.weight_scale", -torch.nan, "gate_up.scales has a NaN"),
        ("1.up_proj.weight_scale_2", torch.inf, "gate_up.global_scales has a NaN or an infinity"),
    ],
)
def test_a_scale_that_is_no_number_is_refused(tmp_path, tensor, value, words):
    tensors = checkpoint(*modules.draw_nvfp4(CPU, 2, 64, 32))
    tensors[f"{PREFIX}.{tensor}"].view(-1)[-1] = value
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"^{re.escape(f'{tmp_path}, {PREFIX}: {words}')}$"):
        load(tmp_path)


def test_the_ranks_slices_of_the_inner_width_add_up_to_the_answers_of_transformers():
    run_interpreted("support.checkpoints:slices")


@pytest.mark.gpu
def test_the_ranks_slices_of_the_inner_width_add_up_to_the_answers_of_transformers_on_the_gpu():
    checkpoints.slices(torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("inner", "words"),
    [
        (range(16, 64), "start and stop at multiples of 32"),
        (range(64, 128), "lie within the experts' inner width of 96"),
        (range(0), "be a range of consecutive channels"),
        (slice(32), "be a range of consecutive channels"),
    ],
)
def test_a_slice_that_cannot_be_taken_is_refused(written, inner, words):
    with pytest.raises(ValueError, match=f"^inner must {words}"):
        load(written / "mxfp4_gpt_oss", inner=inner)
