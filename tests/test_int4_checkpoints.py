"""INT4 experts load from the files of LLM Compressor, AutoAWQ and GPTQModel, and what we cannot apply is refused."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from muse_kernels import Int4Experts, Nvfp4Experts, load_experts
from support import checkpoints, int4_checkpoints
from support.interpreted import run_interpreted
from support.modules import assert_same

PREFIX = "model.layers.0.mlp.experts"
V1, V2 = "gptq_asymmetric_attention", "gptq_v2_asymmetric"


@pytest.mark.parametrize("check", ["answers", "slices"])
def test_other_tools_checkpoints_give_the_answers_of_transformers(check):
    run_interpreted(f"support.int4_checkpoints:{check}")


@pytest.mark.gpu
@pytest.mark.parametrize("check", [int4_checkpoints.answers, int4_checkpoints.slices])
def test_other_tools_checkpoints_give_the_answers_of_transformers_on_the_gpu(check):
    check(torch.device("cuda", 0))


@pytest.fixture
def written(tmp_path):
    return int4_checkpoints.unpack(tmp_path)


def load(folder, **options):
    return load_experts(folder, PREFIX, device="cpu", **options)


def assert_refused(folder, words):
    with pytest.raises(ValueError, match=re.escape(words)) as raised:
        load(folder)
    assert str(raised.value).startswith(str(folder)) and "\n" not in str(raised.value)


def change_config(folder, change):
    (folder / "config.json").write_text(json.dumps(change(json.loads((folder / "config.json").read_text()))))


def change_tensors(folder, ending, change):
    """`change` gives the tensors that take the place of each whose name has that ending, by their own endings."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(ending)]:
        tensors |= {name.removesuffix(ending) + new: own.clone() for new, own in change(tensors.pop(name)).items()}
    save_file(tensors, folder / "model.safetensors")


def test_load_experts_picks_the_class_and_the_wrong_class_names_the_right_one(written):
    fp4 = checkpoints.unpack(written) / "compressed_nvfp4_qwen3"
    assert [type(load(folder)) for folder in (fp4, written / "compressed")] == [Nvfp4Experts, Int4Experts]
    with pytest.raises(ValueError, match=r"has INT4 experts; use Int4Experts\.from_checkpoint or load_experts$"):
        Nvfp4Experts.from_checkpoint(written / "awq", PREFIX, device="cpu")
    with pytest.raises(ValueError, match=r"has FP4 experts; use Nvfp4Experts\.from_checkpoint or load_experts$"):
        Int4Experts.from_checkpoint(fp4, PREFIX, device="cpu")
    with pytest.raises(ValueError, match=r"^FP4 experts take BF16 activations, not torch\.float16"):
        load(fp4, dtype=torch.float16)


def test_fp32_scales_are_rounded_only_when_a_dtype_is_given(written):
    expected = load(folder := written / "compressed")
    change_tensors(folder, ".weight_scale", lambda scales: {".weight_scale": scales.float()})
    with pytest.raises(ValueError, match=r"^INT4 experts cannot compute in torch\.float32; pass dtype="):
        load(folder)
    assert_same(load(folder, dtype=torch.bfloat16), expected)


def test_gptqs_settings_are_found_in_a_wrappers_section_or_in_their_own_file(written):
    expected = load(folder := written / V2)
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    change_config(folder, lambda config: {"text_config": config})
    assert_same(load(folder), expected)
    (folder / "config.json").unlink()
    assert_refused(folder, "but no quantization_config that says how it is packed")
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    assert_same(load(folder), expected)


def test_gptq_with_no_named_format_has_the_first_kind_of_zero_points(written):
    expected = load(written / V1)
    change_config(written / V1, lambda config: config | {"quantization_config": {"bits": 4}})
    assert_same(load(written / V1), expected)


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("awq", {"version": "GEMV"}, "is in AWQ's format 'gemv', but we read only 'gemm'"),
        ("gptq", {"checkpoint_format": "bitblas"}, "GPTQ's format 'bitblas', but we read only 'gptq' and 'gptq_v2'"),
        ("gptq", {"is_marlin_format": True}, "has the setting is_marlin_format"),
        ("gptq", {"rotation": "hadamard"}, "has the setting rotation"),
        ("compressed", {"transform_config": {"config_groups": {}}}, "has the setting transform_config"),
        ("gptq", {"quant_method": "auto-round"}, "has quant_method='auto-round'"),
        ("gptq", {"quant_method": "awq", "format": None}, "has scales that are not for its rows"),
    ],
)
def test_another_packing_is_refused_by_name(written, name, settings, words):
    change_config(written / name, lambda own: own | {"quantization_config": own["quantization_config"] | settings})
    assert_refused(written / name, words)


IN_ORDER = torch.arange(int4_checkpoints.INNER, dtype=torch.int32) // 32


@pytest.mark.parametrize(
    ("name", "ending", "change", "words"),
    [
        (V2, "2.down_proj.g_idx", lambda own: {"2.down_proj.g_idx": own.roll(1)}, "g_idx has activation ordering"),
        (
            "compressed",
            "1.down_proj.weight_shape",
            lambda own: {"1.down_proj.weight_shape": own, "1.down_proj.weight_g_idx": IN_ORDER.flip(0)},
            "1.down_proj.weight_g_idx has activation ordering",
        ),
        ("compressed", ".weight_packed", lambda own: {".weight_packed": own.repeat(1, 2)}, "has 8 bits to a weight"),
        ("gptq", ".qzeros", lambda own: {".qzeros": own[:, ::2]}, "has 2 bits to a weight"),
        ("gptq", ".qweight", lambda own: {".qweight": own.view(torch.int16)}, "not a matrix of int32 words"),
        ("compressed", ".weight_scale", lambda own: {".weight_scale": own[0, :1]}, "a scale for each row or group"),
        ("awq", ".scales", lambda own: {".scales": own, ".lora_A": own}, "lora_A, which these experts cannot apply"),
        ("awq", "1.up_proj.qzeros", lambda _: {}, f"has no tensor {PREFIX}.1.up_proj.qzeros"),
    ],
)
def test_a_tensor_that_we_cannot_apply_is_refused_by_name(written, name, ending, change, words):
    change_tensors(written / name, ending, change)
    assert_refused(written / name, words)


def split_into_shards(folder):
    """The last expert goes to a second shard, and an index names both."""
    tensors, weight_map = load_file(folder / "model.safetensors"), {}
    (folder / "model.safetensors").unlink()
    for number in (1, 2):
        names = [name for name in tensors if (f"{PREFIX}.2." in name) == (number == 2)]
        save_file({name: tensors[name] for name in names}, file := folder / f"model-0000{number}-of-00002.safetensors")
        weight_map |= dict.fromkeys(names, file.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return sorted(folder.glob("*.safetensors"))


def test_one_shard_stands_for_all_that_its_index_names(written):
    expected = load(written / "awq")
    first, _ = split_into_shards(written / "awq")
    assert_same(load(first), expected)


def test_some_of_the_shards_are_refused_without_an_index(written):
    first, second = split_into_shards(folder := written / "awq")
    (folder / "model.safetensors.index.json").unlink()
    assert load(folder).count == 3
    assert_refused(first, "is one of 2 shards, of which 1 would be read")
    second.unlink()
    assert_refused(folder, "is one of 2 shards, of which 1 would be read")


def test_fewer_experts_than_the_configuration_has_load_only_when_they_are_named(written):
    tensors = load_file(file := written / "awq" / "model.safetensors")
    save_file({name: tensor for name, tensor in tensors.items() if f"{PREFIX}.2." not in name}, file)
    assert_refused(written / "awq", "has 2 experts, but config.json says 3; to load only those, pass experts=range(2)")
    assert load(written / "awq", experts=range(2)).count == 2
    with pytest.raises(ValueError, match=r"has 2 experts, too few for range\(1, 3\)$"):
        load(written / "awq", experts=range(1, 3))


@pytest.mark.parametrize("ending", [".weight_zero_point", "down_proj.weight_zero_point"])
def test_zero_points_that_the_settings_promise_must_be_there(written, ending):
    change_tensors(written / "compressed_asymmetric", ending, lambda _: {})
    assert_refused(written / "compressed_asymmetric", "weight_zero_point")


def test_symmetric_experts_load_beside_an_asymmetric_group_for_other_matrices(written):
    expected = load(folder := written / "compressed")
    config = json.loads((folder / "config.json").read_text())
    other = {"targets": ["re:.*self_attn"], "weights": {"num_bits": 4, "symmetric": False}}
    config["quantization_config"]["config_groups"]["attention"] = other
    (folder / "config.json").write_text(json.dumps(config))
    assert_same(load(folder), expected)


def test_gptq_that_is_labelled_with_the_other_kind_of_zero_points_is_refused(written):
    (written / V2 / "quantize_config.json").write_text(json.dumps({"checkpoint_format": "gptq"}))
    assert_refused(written / V2, "has checkpoint_format='gptq', but config.json has 'gptq_v2'")
    relabelled = {"quantization_config": {"quant_method": "gptq", "sym": True, "checkpoint_format": "gptq_v2"}}
    change_config(written / "gptq", lambda config: config | relabelled)
    assert_refused(written / "gptq", "read as 7, not 8, so its checkpoint_format is wrong")


def test_autoawqs_older_file_of_settings_is_read(written):
    expected = load(folder := written / "awq")
    change_config(folder, lambda config: config | {"quantization_config": None})
    older = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    (folder / "quant_config.json").write_text(json.dumps(older))
    assert_same(load(folder), expected)
