"""A trained model with 4-bit experts reads and writes as well with our kernels as without, on a GPU.

`KERNELPROOF_GRANITE` names the checkpoint's folder, which `support/granite.py` writes.
"""

import contextlib
import importlib.util
import json
import math
import os
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import torch

from kernelproof.judge.audits.serving.audit import parts_in
from kernelproof.judge.host.process import kill_group

FOLDER = Path(os.environ.get("KERNELPROOF_GRANITE", ""))
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not FOLDER.name, reason="needs KERNELPROOF_GRANITE")]

MOST_CHANGE = 0.005  # of the perplexity
START_LIMIT_S = 600
SMALL_SERVER = "--max-model-len=4096 --max-num-seqs=16 --kv-cache-memory-bytes=1G --gpu-memory-utilization=0.05"


def perplexity(logprobs):
    return math.exp(-statistics.fmean(logprobs))


class Server:
    """`vllm serve`, with the plug-in's switch set to `parts`."""

    def __init__(self, parts, log):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port, self.log = free.getsockname()[1], log
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", FOLDER, *SMALL_SERVER.split()]
        command += ["--host=127.0.0.1", f"--port={self.port}"]
        environment = os.environ | {"MUSE_KERNELS_VLLM": parts, "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        with log.open("wb") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file, env=environment, start_new_session=True)

    def wait(self):
        deadline = time.monotonic() + START_LIMIT_S
        while "Application startup complete" not in (log := self.log.read_text()):
            assert self.process.poll() is None, log[-3000:]
            assert time.monotonic() < deadline, log[-3000:]
            time.sleep(0.5)

    def ask(self, route, **request):
        address, body = f"http://127.0.0.1:{self.port}/v1/{route}", json.dumps({"temperature": 0, **request}).encode()
        with urllib.request.urlopen(
            urllib.request.Request(address, body, {"Content-Type": "application/json"})
        ) as reply:
            return json.load(reply)["choices"][0]

    def logprobs_of(self, tokens):
        """Of each token but the first, from one prefill."""
        positions = self.ask("completions", prompt=tokens, max_tokens=1, prompt_logprobs=0)["prompt_logprobs"]
        return [position[str(token)]["logprob"] for position, token in zip(positions[1:], tokens[1:], strict=True)]


@pytest.fixture(scope="module")
def page():
    pytest.importorskip("transformers")
    from support.granite import page_of_text

    return page_of_text(FOLDER)


@pytest.fixture(scope="module")
def vllm_servers(tmp_path_factory):
    """The stock one and ours."""
    if not importlib.util.find_spec("vllm"):
        pytest.skip("needs vLLM with all that its server imports")
    logs = tmp_path_factory.mktemp("vllm")
    with contextlib.ExitStack() as stack:
        servers = [Server("", logs / "stock.log"), Server("all", logs / "ours.log")]
        for server in servers:
            stack.callback(kill_group, server.process)
        for server in servers:
            server.wait()
        yield servers


def test_vllm_leaves_every_part_to_us(vllm_servers):
    stock, ours = (parts_in(server.log.read_text()) for server in vllm_servers)
    assert stock == {}
    assert ours == dict.fromkeys(("experts", "attention", "linear"), "ours")


def test_vllm_has_the_stock_servers_perplexity(vllm_servers, page):
    stock, ours = (perplexity(server.logprobs_of(page)) for server in vllm_servers)
    print(f"vLLM, perplexity of {len(page)} tokens: stock {stock:.4f}, ours {ours:.4f}")
    assert ours == pytest.approx(stock, rel=MOST_CHANGE)


def test_vllm_decodes_with_the_probabilities_that_the_stock_server_gives_those_tokens(vllm_servers, page):
    stock, ours = vllm_servers
    prompt, request = page[:200], {"max_tokens": 1000, "ignore_eos": True, "temperature": 0.7, "seed": 0}
    written = ours.ask("completions", prompt=prompt, logprobs=0, return_token_ids=True, **request)
    expected = perplexity(stock.logprobs_of(prompt + written["token_ids"])[len(prompt) - 1 :])
    found = perplexity(written["logprobs"]["token_logprobs"])
    print(f"vLLM, perplexity of {len(written['token_ids'])} decoded tokens: stock {expected:.4f}, ours {found:.4f}")
    assert found == pytest.approx(expected, rel=2 * MOST_CHANGE)  # a server favours the tokens that it chose itself


def test_vllm_answers_a_chat_request(vllm_servers):
    messages = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
    answer = vllm_servers[1].ask("chat/completions", messages=messages, max_tokens=40)
    print(f"vLLM, chat: {answer['message']['content']!r}")
    assert "Paris" in answer["message"]["content"]
    assert answer["finish_reason"] == "stop"


@pytest.fixture(scope="module")
def transformers_models(page, tmp_path_factory):
    """With Transformers' own experts, and with ours."""
    pytest.importorskip("compressed_tensors")
    from transformers import AutoConfig, AutoModelForCausalLM

    from muse_kernels.servers.transformers import with_fp4_experts
    from support.granite import write_dequantized

    write_dequantized(FOLDER, dequantized := tmp_path_factory.mktemp("dequantized"))
    config, options = with_fp4_experts(AutoConfig.from_pretrained(FOLDER)), {"dtype": "bfloat16", "device_map": "cuda"}
    load = AutoModelForCausalLM.from_pretrained
    return load(dequantized, **options), load(FOLDER, config=config, **options)


@torch.no_grad()
def logprobs_in_steps(model, page, step):
    tokens, cache, logits = torch.tensor([page], device="cuda"), None, []
    for chunk in tokens.split(step, dim=1):
        output = model(chunk, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        logits.append(output.logits[0])
    return torch.cat(logits)[:-1].float().log_softmax(1).gather(1, tokens[0, 1:, None]).flatten().tolist()


@pytest.mark.parametrize("step", [2000, 16])
def test_transformers_has_the_perplexity_of_its_own_experts(transformers_models, page, step):
    own, ours = (perplexity(logprobs_in_steps(model, page, step)) for model in transformers_models)
    print(f"Transformers, perplexity of {len(page)} tokens in steps of {step}: its own {own:.4f}, ours {ours:.4f}")
    assert ours == pytest.approx(own, rel=MOST_CHANGE)
