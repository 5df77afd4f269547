"""`integrate --engine` serves a built-in model or a checkpoint in either server, and knows where its record goes."""

import importlib.metadata
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from kernelproof.errors import Refusal
from kernelproof.judge.audits.serving import audit, engines
from kernelproof.judge.audits.serving.client import Client
from kernelproof.judge.audits.serving.models import find_model
from kernelproof.judge.audits.serving.server import Generation
from kernelproof.records.files import read_record
from kernelproof.records.serving import Serving
from support.archives import REPOSITORY, broken_links, kernelproof, links_of, snapshot

RECORDS = sorted(REPOSITORY.glob("results/*/serving/*.json"))
PASSED = next(path for path in RECORDS if json.loads(path.read_text())["summary"]["passed"])
CONFIG = {"model_type": "mixtral", "vocab_size": 32000, "max_position_embeddings": 4096}
DENSE = CONFIG | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
QUANTIZED = DENSE | {"num_local_experts": 8}


@pytest.fixture
def integrate(monkeypatch, tmp_path):
    """The command, on a machine that seems to have vLLM and an H200."""
    version, server = importlib.metadata.version, Path(__file__).with_name("support") / "replayed_server.py"
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.36.0" if name == "vllm" else version(name))
    monkeypatch.setattr(engines, "gpu_uuids", lambda: ["a GPU"])
    monkeypatch.setattr(audit, "CLIENT", (sys.executable, "-P", server, PASSED))
    monkeypatch.setattr(audit, "_digests", lambda: ("0" * 64, "1" * 64))
    monkeypatch.setenv("MUSE_KERNELS_VLLM", "all")  # which must not reach the stock servers
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: kernelproof("integrate", "--engine", "vllm", "--out", tmp_path / "runs", *arguments)


def checkpoint(folder, config=QUANTIZED):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_a_configuration_may_have_the_infinity_that_transformers_writes(tmp_path):
    folder = checkpoint(tmp_path / "hybrid", QUANTIZED | {"time_step_limit": [0.0, float("inf")]})
    assert find_model(str(folder)).setting("vocab_size") == 32000


@pytest.mark.parametrize(
    "settings", [{"quant_method": "awq"}, {"quant_method": "gptq"}, {"format": "pack-quantized"}], ids=str
)
def test_a_checkpoint_may_have_int4_experts(tmp_path, settings):
    folder = checkpoint(tmp_path / "int4", QUANTIZED | {"quantization_config": settings})
    assert find_model(str(folder)).checkpoint == folder


def test_each_models_audit_is_stored_beside_the_others_and_verifies(integrate, layer_archive):
    for model in ("qwen3-30b-a3b", "GPT-OSS-20B"):
        outcome = integrate("--model", model, "--archive", layer_archive, "--json")
        assert (outcome.status, outcome.json()["not_stored"]) == (0, None)
    detail = links_of(layer_archive)["serving"]["detail"]
    assert not broken_links(layer_archive)
    assert all(name in detail for name in ("SGLang 1.0.1,", "vLLM 0.36.0 on qwen3-30b-a3b", "0.36.0 on gpt-oss-20b"))


def test_a_checkpoint_needs_no_archive_and_each_of_its_servers_has_the_gpu_to_itself(integrate, tmp_path):
    outcome = integrate("--model", f"{checkpoint(tmp_path / 'my model')}/", "--json")
    path = Path(outcome.json()["record"])
    record = read_record(Serving, path)
    assert outcome.status == 0 and "is no archive" in outcome.json()["not_stored"]
    assert record.subject == "vLLM 0.36.0 on the checkpoint my model"
    assert record.samples.ours.parts["linear"] == "vLLM's, because no BF16 matrix has a tuned shape"
    assert str(tmp_path) not in path.read_text()
    for name in audit.SERVERS:
        assert f"on the GPU: ['{name}']" in (path.parent / name / "server.log").read_text()


@pytest.mark.parametrize(
    ("arguments", "reason"), [(("--batch", 4), "every standard load"), (("--option", "seed=1"), "options of yours")]
)
def test_an_audit_with_other_loads_or_options_stays_out_of_the_archive(integrate, layer_archive, arguments, reason):
    before = snapshot(layer_archive)
    outcome = integrate("--model", "gpt-oss-20b", "--archive", layer_archive, "--json", *arguments)
    assert reason in outcome.json()["not_stored"]
    assert snapshot(layer_archive) == before


def test_an_option_may_be_spelt_as_a_flag_and_its_value_as_json_python_or_text(integrate):
    given = "--tensor-parallel-size=2", "enforce_eager=False", "async_scheduling=false", "kv_cache_dtype=fp8"
    outcome = integrate("--model", "gpt-oss-20b", "--json", *(f"--option={option}" for option in given))
    options = read_record(Serving, Path(outcome.json()["record"])).setup["options"]
    expected = {"tensor_parallel_size": 2, "enforce_eager": False, "async_scheduling": False, "kv_cache_dtype": "fp8"}
    assert {name: options[name] for name in expected} == expected


def test_a_server_that_stops_is_reported_with_its_error_and_its_log(integrate):
    outcome = integrate("--model", "gpt-oss-20b", "--option", "block_size=7")
    assert outcome.status == 1
    assert "stopped with ValueError: no block has 7 tokens; its log is" in outcome.err


@pytest.mark.parametrize(
    ("config", "arguments", "cause"),
    [
        (None, (), "needs --model"),
        (None, ("--model", "Qwen/Qwen3-30B-A3B"), "no such folder; --model takes a checkpoint's folder or muse-spark"),
        (None, ("--model", "."), "config.json: No such file"),
        (None, ("--model", "muse-spark"), "does not serve Muse Spark"),
        (None, ("--model", "gpt-oss-20b", "--option", "enforce_eager"), "takes NAME=VALUE"),
        (None, ("--model", ""), "no such folder"),
        (None, ("--model", __file__), "is a file; give --model the checkpoint's folder"),
        (None, ("--model", "gpt-oss-20b", "--option", 'speculative_config={"a":'), "starts like JSON, but is none"),
        (None, ("--model", "gpt-oss-20b", "--option", "model=x"), "cannot give model; use --model"),
        (None, ("--model", "gpt-oss-20b", "--option", "seed=1", "--option", "seed=2"), "gives seed twice"),
        (None, ("--model", "gpt-oss-20b", "--batch", 1, 16), "repeat the option"),
        (
            QUANTIZED | {"quantization_config": {"quant_method": "fp8"}},
            ("--model", "model"),
            "not quantized to FP4 or INT4",
        ),
        (DENSE, ("--model", "model"), "has no experts"),
        ({"model_type": "resnet"}, ("--model", "model"), "not that of a language model"),
        (QUANTIZED, ("--model", "model", "--context", 4096), "has 4096 positions, so give a --context of at most"),
    ],
)
def test_a_request_that_cannot_be_served_is_refused_before_any_server_starts(
    integrate, tmp_path, config, arguments, cause
):
    if config:
        checkpoint(tmp_path / "model", config)
    integrate(*arguments).assert_one_line(2, cause)
    assert not (tmp_path / "runs").exists()


def test_a_folder_with_a_built_in_models_name_is_not_taken_for_random_weights(integrate, tmp_path):
    checkpoint(tmp_path / "gpt-oss-20b")
    integrate("--model", "gpt-oss-20b").assert_one_line(2, "both a folder and a built-in model")
    assert integrate("--model", "./gpt-oss-20b", "--json").json()["model"]["checkpoint_config_digest"]


def test_a_model_without_an_engine_is_refused():
    kernelproof("integrate", "--model", "gpt-oss-20b").assert_one_line(2, "need --engine")


def client_of(answer):
    return Client(SimpleNamespace(generate=lambda _prompts, forced, steps, _: [answer(forced * steps)]), 0, 4096)


def test_a_server_that_ignores_the_forced_token_is_not_timed():
    with pytest.raises(Refusal, match="did not give the tokens"):
        client_of(lambda _: Generation([0, 0], 2, [])).time_ns([[5, 6]], 2)


def test_a_step_is_not_timed_in_a_server_whose_cache_has_lost_the_prompts():
    with pytest.raises(Refusal, match="did not keep 1 prompts of 64 tokens"):
        client_of(lambda tokens: Generation(tokens, 0, [])).time_ns([[5] * 64], 2, needs_cache=True)
