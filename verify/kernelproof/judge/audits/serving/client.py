"""Starts one Engine, sends it the requests of its job, and writes a report. Run as `python -m`, with the job's JSON."""

import functools
import json
import sys
import time
from typing import Any, NamedTuple

import numpy as np

from kernelproof.judge.audits.serving.job import (
    ANSWER_CONTEXT,
    ANSWER_GROUPS,
    ANSWER_STEPS,
    TIMED_STEPS,
    VOCABULARY,
    WARM_STEPS,
    WATCHED_TOKENS,
    ServerJob,
)
from kernelproof.judge.audits.serving.model import model_config
from kernelproof.judge.audits.serving.scheduler import run_scheduler
from kernelproof.judge.host.conditions import monitoring
from kernelproof.judge.worker.machine import cuda_device, fingerprint
from kernelproof.plugin.board import HOPPER
from kernelproof.records.serving import DecodeSamples, PrefillSamples
from kernelproof.rules.serving import BATCHES, CONTEXTS, LEAST_REPETITIONS

FIRST_PLAIN_TOKEN = 3
FIRST_DRAWN_TOKEN = FIRST_PLAIN_TOKEN + WATCHED_TOKENS  # a watched token must never be the forced one
FORCING_BIAS = 30.0  # far above any logit, and FP32 still resolves the others' log-probabilities


class Client(NamedTuple):
    engine: Any
    rng: np.random.Generator

    def tokens(self, *shape: int) -> list[Any]:
        return self.rng.integers(FIRST_DRAWN_TOKEN, VOCABULARY, shape).tolist()

    def generate(self, prompts: list[list[int]], new_tokens: int, **options: Any) -> list[dict[str, Any]]:
        """Each request is made to repeat one token, so that all servers see the same tokens, and route them alike."""
        forced, greedy = self.tokens(len(prompts)), {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        sampling = [greedy | {"logit_bias": {str(token): FORCING_BIAS}} for token in forced]
        answers = self.engine.generate(input_ids=prompts, sampling_params=sampling, **options)
        if [answer["output_ids"] for answer in answers] != [[token] * new_tokens for token in forced]:
            raise RuntimeError("the server did not give the tokens that were forced; its logits may be NaN")
        return answers

    def time_ns(self, prompts: list[list[int]], new_tokens: int) -> int:
        start = time.perf_counter_ns()
        self.generate(prompts, new_tokens)
        return time.perf_counter_ns() - start


def _time_decode(client: Client, prompts: list[list[int]]) -> DecodeSamples:
    client.generate(prompts, WARM_STEPS)
    times = [client.time_ns(prompts, WARM_STEPS + steps) for steps in (0, TIMED_STEPS) * LEAST_REPETITIONS]
    return DecodeSamples(
        batch=len(prompts), context=len(prompts[0]), steps=TIMED_STEPS, short_ns=times[::2], long_ns=times[1::2]
    )


def _used_bytes(gpu_uuid: str | None) -> int:
    import pynvml

    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetMemoryInfo(
        pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu_uuid}"), pynvml.nvmlMemory_v2
    ).used


def time_server(client: Client) -> dict[str, Any]:
    machine, decodes, prefills = fingerprint(cuda_device(HOPPER)), [], []
    with monitoring() as monitor:
        monitor.start(machine.gpu_uuid)
        for context in CONTEXTS:
            client.engine.flush_cache()
            prompts = client.tokens(BATCHES[-1], context)
            fills = [client.time_ns([prompt], 1) for prompt in prompts]  # which leave the prompts in the cache
            prefills.append(PrefillSamples(tokens=context, runs_ns=fills[2:]))  # the first ones may compile
            decodes += [_time_decode(client, prompts[:batch]) for batch in BATCHES]
    loaded_gib = client.engine.get_server_info()["internal_states"][0]["memory_usage"]["weight"]
    return {
        "machine": machine.model_dump(),
        "loaded_bytes": round(loaded_gib * 2**30),
        "final_bytes": _used_bytes(machine.gpu_uuid),
        "decodes": [own.model_dump() for own in decodes],
        "prefills": [own.model_dump() for own in prefills],
        "conditions": monitor.conditions and monitor.conditions.model_dump(),
    }


def ask_server(client: Client) -> dict[str, Any]:
    watched = list(range(FIRST_PLAIN_TOKEN, FIRST_DRAWN_TOKEN))
    groups: dict[str, list[list[float]]] = {"prefill": []}
    for batch, turns in ANSWER_GROUPS.items():
        steps = groups[f"batch {batch}"] = []
        for prompts in client.tokens(turns, batch, ANSWER_CONTEXT):
            options = {"return_logprob": True, "token_ids_logprob": [watched] * batch}
            for answer in client.generate(prompts, 1 + ANSWER_STEPS, **options):
                positions = answer["meta_info"]["output_token_ids_logprobs"]
                first, *rest = ([round(logprob, 4) for logprob, *_ in position] for position in positions)
                groups["prefill"].append(first)
                steps += rest
    return {"logprobs": groups}


def main(job: ServerJob) -> None:
    from sglang.srt.entrypoints.engine import Engine

    class RandomModelEngine(Engine):
        run_scheduler_process_func = staticmethod(functools.partial(run_scheduler, job))

    (job.folder / "config.json").write_text(json.dumps(model_config(job.layers)))
    client = Client(RandomModelEngine(model_path=str(job.folder), **job.options), np.random.default_rng(job.seed))
    job.report.write_text(json.dumps((time_server if job.task == "time" else ask_server)(client)))
    client.engine.shutdown()


if __name__ == "__main__":
    main(ServerJob.model_validate_json(sys.argv[1]))
