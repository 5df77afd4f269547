"""Times Transformers' `generate` with our experts and with its own, eagerly and compiled. It needs a Hopper GPU."""

import argparse
import functools
import importlib.util
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from muse_kernels.servers.transformers import with_fp4_experts

BATCHES, PROMPT_TOKENS, NEW_TOKENS = (1, 32), 128, 32
# With a static cache, `generate` compiles its decode step and replays it as a CUDA graph.
CACHES = {"eager": "dynamic", "compiled": "static"}
UNTIMED_RUNS, TIMED_RUNS = 2, 11

Run = Callable[[], object]


def load_models(checkpoint: str, own_checkpoint: str) -> tuple[Any, Any]:
    """Returns the model with Transformers' own experts, and the one with ours."""
    from transformers import AutoConfig, AutoModelForCausalLM

    load = functools.partial(AutoModelForCausalLM.from_pretrained, dtype="bfloat16", device_map="cuda")
    return load(own_checkpoint), load(checkpoint, config=with_fp4_experts(AutoConfig.from_pretrained(checkpoint)))


def warm_runs(models: tuple[Any, Any]) -> dict[str, list[Run]]:
    """Returns each case's call of each model, with all their kernels compiled."""
    cases, lengths = {}, {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    for batch in BATCHES:
        prompts = torch.randint(100, 4000, (batch, PROMPT_TOKENS), device="cuda")
        request = {"input_ids": prompts, "attention_mask": torch.ones_like(prompts), "do_sample": False, **lengths}
        for mode, cache in CACHES.items():
            runs: list[Run] = [functools.partial(m.generate, **request, cache_implementation=cache) for m in models]
            for run in UNTIMED_RUNS * runs:
                run()
            cases[f"batch {batch}, {mode}"] = runs
    return cases


def seconds_of(run: Run) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def print_times(cases: dict[str, list[Run]]) -> None:
    print(f"Milliseconds for {NEW_TOKENS} tokens after {PROMPT_TOKENS}, on an {torch.cuda.get_device_name()}")
    print(f"{'':20}{'Its own':>9}{'Ours':>9}{'Gain':>8}")
    for name, runs in cases.items():
        rounds = [list(map(seconds_of, runs)) for _ in range(TIMED_RUNS)]  # the two take turns
        own, ours = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"{name:20}{own:9.1f}{ours:9.1f}{own / ours:7.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="the folder of a model with NVFP4, MXFP4 or INT4 experts")
    parser.add_argument(
        "--own",
        metavar="CHECKPOINT",
        help="the same model, if Transformers cannot load the first alone",
    )
    given = parser.parse_args()
    for folder in filter(None, (given.checkpoint, given.own)):
        if not Path(folder, "config.json").is_file():
            parser.error(f"{folder}: is no folder with a config.json")
    if not (torch.cuda.is_available() and importlib.util.find_spec("transformers")):
        parser.error("it needs a Hopper GPU, and Transformers installed")
    torch.manual_seed(0)
    print_times(warm_runs(load_models(given.checkpoint, given.own or given.checkpoint)))
