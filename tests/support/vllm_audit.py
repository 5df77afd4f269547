"""The serving audit's client in real vLLM engines. These are scenarios of `vllm_engines.py` too.

vLLM's own 4-bit kernels need a GPU, so every server here has the plug-in.
"""

import json
import os
from types import SimpleNamespace
from unittest import mock

import torch

from kernelproof.judge.audits.serving import audit, client
from kernelproof.judge.audits.serving.models import find_model
from kernelproof.judge.audits.serving.vllm_server import VllmServer
from kernelproof.records.serving import ServerSamples
from kernelproof.rules.serving import OTHER_LOADS, Loads, logprob_distance
from support.tiny_models import EXPERTS, SIZES, write_model
from support.vllm_layers import experts_in
from support.vllm_machine import OPTIONS

LOADS = Loads(batches=(1,), contexts=(12,))
SMALL_CACHE_BLOCKS = {"block_size": 16}


def started(model, name, folder, loads=LOADS):
    """The job of that server, with this process made ready for it."""
    job = audit.server_job(audit.Request("vllm", model, loads, OPTIONS | SMALL_CACHE_BLOCKS), name, 0, folder)
    os.environ.update(audit.prepare(job))
    job.turn.touch()
    torch.compiler.set_stance("force_eager")
    return job


def distance_from_transformers(folder, name):
    """Of that server's answers to the audit's requests."""
    reference, expected, generate = write_model(folder / "model", "qwen3_moe"), [], VllmServer.generate

    def answer_too(server, prompts, forced, steps, watched):
        logits = reference(torch.tensor([prompts[0] + forced * (steps - 1)])).logits
        expected.extend(logits[0, -steps:, watched].tolist())
        return generate(server, prompts, forced, steps, watched)

    job = started(find_model(str(folder / "model")), name, folder)
    fewer = mock.patch.multiple(client, LEAST_ANSWERS=1, ANSWER_STEPS=2)
    with fewer, mock.patch.object(VllmServer, "generate", answer_too):
        client.main(job)
    groups = json.loads(job.report.read_text())["logprobs"]
    return logprob_distance(groups["prefill"] + groups["batch 1"], expected)


def audited_answers(folder, _):
    assert distance_from_transformers(folder, "our_answers") < 0.03


def broken_answers(folder, _):
    assert distance_from_transformers(folder, "broken_answers") > 0.1


def audited_times(folder, _):
    """Of gpt-oss's architecture at a tiny size, with the audit's random weights. The clock counts vLLM's steps."""
    from vllm.v1.engine.core import EngineCore

    model = find_model("gpt-oss-20b")
    model.config |= SIZES | {"num_local_experts": EXPERTS, "num_hidden_layers": 1, "num_experts_per_tok": 1}
    job = started(model, "ours", folder, Loads(batches=(1,), contexts=(20,)))
    machine = {"cuda_device": lambda _: torch.device("cpu"), "used_bytes": lambda _: 1}
    fewer = {"WARM_STEPS": 1, "TIMED_STEPS": 3, "LEAST_REPETITIONS": 1, "UNTIMED_PREFILLS": 0}
    with (
        mock.patch.object(EngineCore, "post_step", autospec=True, side_effect=EngineCore.post_step) as step,
        mock.patch.multiple(client, time=SimpleNamespace(perf_counter_ns=lambda: step.call_count), **machine, **fewer),
    ):
        client.main(job)
    report = json.loads(job.report.read_text()) | {"parts": {}, "loaded_bytes": 1}  # which on a CPU may be below 0
    samples = ServerSamples.model_validate(report)
    assert samples.loads == [(1, 20), (20,)]
    assert samples.decodes[0].step_ns == [1]


def audited_int4_weights(folder, _):
    """Of Qwen3's architecture in INT4 at a tiny size. Experts that gave far less or more would not show in answers."""
    model = find_model("qwen3-30b-a3b-int4")
    model.config |= SIZES | {"num_experts": EXPERTS, "num_hidden_layers": 1, "hidden_size": 128}
    model.config |= {"moe_intermediate_size": 128}
    server = VllmServer(started(model, "ours", folder))
    layer, x = experts_in(server.engine.apply_model(lambda module: module)[0]), torch.randn(4, 128).bfloat16()
    out = layer.forward_modular(x, torch.ones(4, 1), torch.arange(4, dtype=torch.int32)[:, None])
    assert 0.3 < out.float().std() < 1.2


def audited_architectures(folder, _):
    """At their real sizes, vLLM takes each server's options and knows each format."""
    from vllm import EngineArgs

    formats = {"qwen3-30b-a3b": "modelopt_fp4", "qwen3-30b-a3b-int4": "awq", "gpt-oss-120b": "gpt_oss_mxfp4"}
    for name, quantization in formats.items():
        request = audit.Request("vllm", find_model(name), OTHER_LOADS, {})
        audit.prepare(job := audit.server_job(request, "other_stock_answers", 0, folder / name))
        config = EngineArgs(str(job.model_path), **job.options).create_engine_config()
        assert config.model_config.quantization == quantization
        assert config.attention_config.backend.name == "TRITON_ATTN"
