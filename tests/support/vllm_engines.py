"""Whole vLLM engines with the plug-in, against Transformers' own models. Run as `python -m ... FOLDER SCENARIO...`."""

import gc
import multiprocessing
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from support.vllm_machine import OPTIONS, stand_in

PATIENCE_S = 120
PROMPTS = [3, 4, 5, 6, 7], [9, 8]  # the first is longer than gpt-oss's window


def start(folder, family, switch="all", **options):
    """The engine, and Transformers' model of the same weights. Here every matrix counts as tuned."""
    from vllm import LLM

    from muse_kernels.servers.vllm import linear
    from support.tiny_models import write_model

    os.environ["MUSE_KERNELS_VLLM"], linear.is_tuned_for_small_batches = switch, lambda *_: True
    torch.compiler.set_stance("force_eager")  # vLLM compiles some routers even in an eager engine
    reference = write_model(folder / family, family)
    return LLM(str(folder / family), **OPTIONS | options), reference


def check_answers(engine, reference, tokens=2, tolerance=0.06):
    """Rounding moves a log-probability by up to 0.03. A wrong order of rows, or a length that is one off, by 0.4."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, logprobs=10)
    for answer in engine.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], sampling, use_tqdm=False):
        prompt, (output,) = answer.prompt_token_ids, answer.outputs
        expected = reference(torch.tensor([[*prompt, *output.token_ids]])).logits[0, len(prompt) - 1 :].log_softmax(1)
        assert len(output.logprobs) == tokens
        for found, due in zip(output.logprobs, expected, strict=False):
            found, due = torch.tensor([entry.logprob for entry in found.values()]), due[list(found)]
            torch.testing.assert_close(found, due, atol=tolerance, rtol=0)


def one_rank(folder, flash_attention):
    """gpt-oss has MXFP4, biases, sinks and a window, and vLLM pads its experts."""
    engine, reference = start(folder, "gpt_oss")
    for request in ("reload_weights", "reset_weights", "compute_weight_checksums"):
        with pytest.raises(RuntimeError, match="has repacked the weights"):
            engine.collective_rpc(request)
    with pytest.raises(RuntimeError, match="has repacked the weights"):
        engine.collective_rpc("save_sharded_state", args=(str(folder),))
    check_answers(engine, reference)
    assert flash_attention.call_count == 2, "FlashAttention has only the prefill of each layer"


def tensor_parallel(folder, _):
    """GLM has a shared expert, a factor on the routed ones, and a dense layer."""
    check_answers(*start(folder, "glm4_moe", tensor_parallel_size=2))


def expert_parallel(folder, _):
    check_answers(*start(folder, "qwen3_moe", "experts", tensor_parallel_size=2, enable_expert_parallel=True))


def drafts(folder, flash_attention):
    """A dense model drafts for itself, so all its drafts are verified and accepted."""
    drafting = {"method": "draft_model", "model": str(folder / "qwen3"), "num_speculative_tokens": 2}
    check_answers(*start(folder, "qwen3", "attention", speculative_config=drafting), tokens=4)
    assert {call.kwargs["max_seqlen_q"] > 3 for call in flash_attention.call_args_list} == {True}


def switched_off(*_):
    from vllm import envs, plugins
    from vllm.v1.worker.worker_base import WorkerBase

    before = WorkerBase.__init__, envs.compile_factors()
    os.environ.pop("MUSE_KERNELS_VLLM", None)
    plugins.load_general_plugins()
    assert (WorkerBase.__init__, envs.compile_factors()) == before


def run(scenario, *arguments):
    print(f"scenario {scenario}", flush=True)
    with (
        mock.patch("vllm.renderers.base.BaseRenderer.warmup"),  # it needs a tokenizer
        mock.patch("gc.unfreeze"),  # or an engine that stops would take a second to walk all that is imported
    ):
        (vars(vllm_layers) | vars(vllm_audit) | globals())[scenario](*arguments)
    print(scenario, "holds", flush=True)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)  # a rank that is forked from a process with OpenMP threads would wait for them for ever
    root = Path(sys.argv[1])
    kernel = stand_in(root)
    import vllm.entrypoints.llm
    import vllm.v1.worker.cpu_worker  # noqa: F401

    from muse_kernels.servers.vllm import PARTS, modules_for
    from support import tiny_models, vllm_audit, vllm_layers  # noqa: F401

    modules_for(PARTS)
    gc.freeze()

    for name in sys.argv[2:]:  # each in a fork, since a process has only one engine
        (process := multiprocessing.get_context("fork").Process(target=run, args=(name, root / name, kernel))).start()
        process.join(PATIENCE_S)
        if process.is_alive():
            print(name, "hangs", flush=True)
            os.killpg(0, signal.SIGKILL)  # with its ranks, which hold the output open
        assert process.exitcode == 0, name
