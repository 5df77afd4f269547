"""gpt-oss-120b's architecture with random weights in real SGLang Engines, with and without the plug-in.

usage: python examples/serve_gpt_oss.py FOLDER [answers] [times]

It needs an H200, and SGLang with the plug-in installed. FOLDER is new, and gets each server's log. The exit status is 1
unless the log-probabilities match and every decode step is quicker.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
import zlib
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from kernelproof.judge.audits.serving.audit import parts_in
from kernelproof.judge.audits.serving.client import Client, ask_server
from kernelproof.judge.host.process import kill_group
from kernelproof.plugin.problem import Draws
from kernelproof.rules.serving import DISTANCE_FACTOR, logprob_distance
from muse_kernels.servers.sglang import SWITCH

WIDTH, BATCHES, CONTEXT, STEPS = 2880, (1, 16, 32), 4000, 100
LAYERS = {"answers": 4, "times": 36}  # random layers magnify any rounding, so answers are compared after a few
SERVERS = {"answers": ("stock", "other_stock", "ours", "broken"), "times": ("stock", "ours")}
ROLE = "SERVE_GPT_OSS_AS"  # in the environment of a server, which of those it is
OUR_PARTS = {"marlin": "ours", "gqa": "ours"}
OPTIONS: dict[str, Any] = {
    "load_format": "dummy",
    "moe_runner_backend": "marlin",
    "skip_tokenizer_init": True,
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "cuda_graph_bs_decode": list(BATCHES),
    "disable_prefill_cuda_graph": True,
    "context_length": 8192,
    "max_running_requests": BATCHES[-1],
    "max_total_tokens": 180_000,
    "mem_fraction_static": 0.95,
    "random_seed": 0,
    "log_level": "info",
    "host": "127.0.0.1",
}


def model_config(layers: int) -> dict[str, Any]:
    """Transformers' defaults for the rest are gpt-oss-120b's."""
    return {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "swiglu_limit": 7.0,
        "attention_bias": True,
        "eos_token_id": 1,
        "pad_token_id": 2,
        "quantization_config": {"quant_method": "mxfp4"},
    }


@torch.no_grad()
def fill_weights(model: torch.nn.Module, *_: Any, **__: Any) -> None:
    """Each tensor's values follow from its name. The experts' padding stays empty, as a checkpoint leaves it."""
    for name, tensor in model.named_parameters():
        draws, rows = Draws(zlib.crc32(name.encode()), tensor.device), 2 * WIDTH if ".w13_" in name else WIDTH
        if name.endswith(("w13_weight", "w2_weight")):
            tensor[:, :rows, : WIDTH // 2].random_(0, 256, generator=draws.generator)
        elif name.endswith("_weight_scale"):
            tensor[:, :rows, : WIDTH // 32].random_(118, 122, generator=draws.generator)
        elif name.endswith("_weight_bias"):
            tensor[:, :rows].normal_(0, 0.1, generator=draws.generator)
        else:
            deviation = 1 if "embed" in name else tensor.shape[1] ** -0.5 if tensor.dim() == 2 else 0.1
            tensor.normal_(float("norm" in name), deviation, generator=draws.generator)


def run_scheduler(*arguments: Any, **options: Any) -> None:
    """In SGLang's scheduler process. The broken server takes each route's neighbouring expert."""
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.model_loader import loader

    loader.initialize_dummy_weights = fill_weights
    if os.environ[ROLE] == "broken":
        mock.patch("muse_kernels.api.serving.experts.local_ids", lambda ids, _: ids.int() ^ 1).start()
    folder, task = Path(sys.argv[1]), sys.argv[2]
    (folder / "ready").touch()
    while task == "times" and not (folder / "turn").exists():
        time.sleep(0.1)
    run_scheduler_process(*arguments, **options)


def step_times(client: Client) -> dict[int, list[float]]:
    prompts = client.tokens(BATCHES[-1], CONTEXT)

    def step_us(batch: int) -> float:
        return (client.time_ns(prompts[:batch], 8 + STEPS) - client.time_ns(prompts[:batch], 8)) / STEPS / 1000

    for batch in reversed(BATCHES):
        client.generate(prompts[:batch], 8)
    return {batch: [step_us(batch) for _ in range(3)] for batch in BATCHES}


def serve(task: str, folder: Path) -> None:
    from sglang.srt.entrypoints.engine import Engine

    class RandomModelEngine(Engine):
        run_scheduler_process_func = staticmethod(run_scheduler)

    (folder / "config.json").write_text(json.dumps(model_config(LAYERS[task])))
    backend = "triton" if os.environ[ROLE] == "other_stock" else "fa3"
    engine = RandomModelEngine(model_path=str(folder), attention_backend=backend, **OPTIONS)
    client = Client(engine, np.random.default_rng(0))
    report = step_times(client) if task == "times" else ask_server(client)["logprobs"]
    (folder / "report.json").write_text(json.dumps(report))
    (folder / "done").touch()
    engine.shutdown()


def reports(task: str, root: Path) -> list[dict[str, Any]]:
    """The servers import SGLang together. Those that are timed then take turns on the GPU, which holds only one."""

    def wait_for(mark: Path) -> None:
        while not mark.exists():
            if processes[mark.parent].poll() is not None and not mark.exists():
                sys.exit(f"a server stopped before it had finished; its log is {mark.with_name('server.log')}")
            time.sleep(0.1)

    processes, parts = {}, {}
    with contextlib.ExitStack() as stack:
        for server in SERVERS[task]:
            (folder := root / f"{task}_{server}").mkdir(parents=True)
            parts[folder], log = {} if "stock" in server else OUR_PARTS, (folder / "server.log").open("wb")
            environment = os.environ | {ROLE: server, SWITCH: ",".join(parts[folder]), "HF_HUB_OFFLINE": "1"}
            command, output = [sys.executable, "-u", __file__, str(folder), task], stack.enter_context(log)
            processes[folder] = subprocess.Popen(
                command, stdout=output, stderr=output, env=environment, start_new_session=True
            )
            stack.callback(kill_group, processes[folder])
        for folder in processes:
            wait_for(folder / "ready")
        for folder in processes:
            (folder / "turn").touch()
            wait_for(folder / "done")
            kill_group(processes[folder])
            if (found := parts_in((folder / "server.log").read_text(errors="replace"))) != parts[folder]:
                sys.exit(f"{folder.name} was served by {found}, and not by {parts[folder]}")
    return [json.loads((folder / "report.json").read_text()) for folder in processes]


def do_answers_match(root: Path) -> bool:
    """As in the serving audit: within twice the distance of another attention backend, which a broken kernel is not."""
    (stock, *others), verdicts = reports("answers", root), []
    for group in stock:
        other_stock, ours, broken = (logprob_distance(stock[group], other[group]) for other in others)
        print(f"{group}, from stock: another backend {other_stock:.4f}, ours {ours:.4f}, broken {broken:.4f}")
        verdicts.append(ours <= DISTANCE_FACTOR * other_stock < broken)
    return all(verdicts)


def are_steps_quicker(root: Path) -> bool:
    stock, ours = reports("times", root)
    for batch in stock:
        before, after = statistics.median(stock[batch]), statistics.median(ours[batch])
        print(f"batch {batch}: a step takes {before:.0f} us, and with the plug-in {after:.0f} ({before / after:.2f}x)")
    return all(max(ours[batch]) < min(stock[batch]) for batch in stock)


if __name__ == "__main__":
    CHECKS = {"answers": do_answers_match, "times": are_steps_quicker}
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(CHECKS):
        sys.exit(__doc__)
    if ROLE in os.environ:
        serve(sys.argv[2], Path(sys.argv[1]))
    else:
        passed = [CHECKS[task](Path(sys.argv[1])) for task in sys.argv[2:] or CHECKS]
        sys.exit(not all(passed))
