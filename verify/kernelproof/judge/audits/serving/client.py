"""Starts one server, sends it the requests of its job, and writes a report. Run as `python -m`."""

import json
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelproof.errors import Refusal
from kernelproof.judge.audits.serving.job import TIMED_STEPS, WARM_STEPS, ServerJob, job_of_this_process
from kernelproof.judge.audits.serving.server import Generation, Server
from kernelproof.judge.audits.serving.sglang_server import SglangServer
from kernelproof.judge.audits.serving.vllm_server import VllmServer
from kernelproof.judge.gpus import used_bytes
from kernelproof.judge.host.conditions import monitoring
from kernelproof.judge.worker.machine import cuda_device, fingerprint
from kernelproof.plugin.board import HOPPER
from kernelproof.records.serving import DecodeSamples, PrefillSamples
from kernelproof.rules.serving import LEAST_REPETITIONS, Loads

SERVERS: dict[str, Callable[[ServerJob], Server]] = {"sglang": SglangServer, "vllm": VllmServer}
USED_VOCABULARY, WATCHED_TOKENS = 4096, 8
UNTIMED_PREFILLS = 2  # the first ones may compile
LONGEST_ANSWER_CONTEXT = 2500  # which is past Muse Spark's sliding window
ANSWER_STEPS, LEAST_ANSWERS = 6, 12  # a smaller batch is asked several times


class Client:
    def __init__(self, server: Server, seed: int, vocabulary: int) -> None:
        self.server, self.rng = server, np.random.default_rng(seed)
        # A trained model's first tokens are often special ones, to which it gives the same logit whatever it reads.
        end = min(vocabulary, USED_VOCABULARY)
        self.drawn, self.watched = (end // 8, end - WATCHED_TOKENS), list(range(end - WATCHED_TOKENS, end))

    def tokens(self, *shape: int) -> list[Any]:
        return self.rng.integers(*self.drawn, shape).tolist()

    def generate(self, prompts: list[list[int]], steps: int, is_watched: bool = False) -> list[Generation]:
        """Each request is made to repeat one token, so that all servers see the same tokens, and route them alike."""
        forced = self.tokens(len(prompts))
        answers = self.server.generate(prompts, forced, steps, self.watched if is_watched else [])
        if [answer.tokens for answer in answers] != [[token] * steps for token in forced]:
            raise Refusal("the server did not give the tokens that were forced; its logits may be NaN")
        return answers

    def time_ns(self, prompts: list[list[int]], steps: int, needs_cache: bool = False) -> int:
        start = time.perf_counter_ns()
        answers = self.generate(prompts, steps)
        elapsed = time.perf_counter_ns() - start
        # A server computes the last block of a cached prompt again, and a block may be large.
        if needs_cache and any(answer.cached_tokens < len(prompts[0]) // 2 for answer in answers):
            raise Refusal(
                f"the server's cache did not keep {len(prompts)} prompts of {len(prompts[0])} tokens, so a step cannot"
                " be timed; give a smaller --batch or --context, and leave prefix caching on"
            )
        return elapsed


def _time_decode(client: Client, prompts: list[list[int]]) -> DecodeSamples:
    client.generate(prompts, WARM_STEPS)
    lengths = (WARM_STEPS, WARM_STEPS + TIMED_STEPS) * LEAST_REPETITIONS
    times = [client.time_ns(prompts, steps, needs_cache=True) for steps in lengths]
    short, long = times[::2], times[1::2]
    if any(map(int.__ge__, short, long)):
        raise Refusal(f"at batch {len(prompts)}, {TIMED_STEPS} more steps took no longer; is the machine busy?")
    return DecodeSamples(batch=len(prompts), context=len(prompts[0]), steps=TIMED_STEPS, short_ns=short, long_ns=long)


def time_server(client: Client, loads: Loads) -> dict[str, Any]:
    machine, decodes, prefills = fingerprint(cuda_device(HOPPER)), [], []
    with monitoring() as monitor:
        monitor.start(machine.gpu_uuid)
        for context in loads.contexts:
            client.server.forget_prompts()
            prompts = client.tokens(max(loads.batches[-1], UNTIMED_PREFILLS + LEAST_REPETITIONS), context)
            fills = [client.time_ns([prompt], 1) for prompt in prompts]  # which leave the prompts in the cache
            prefills.append(PrefillSamples(tokens=context, runs_ns=fills[UNTIMED_PREFILLS:]))
            decodes += [_time_decode(client, prompts[:batch]) for batch in loads.batches]
    return {
        "machine": machine.model_dump(),
        "loaded_bytes": client.server.loaded_bytes(),
        "final_bytes": used_bytes(f"GPU-{machine.gpu_uuid}"),
        "decodes": [own.model_dump() for own in decodes],
        "prefills": [own.model_dump() for own in prefills],
        "conditions": monitor.conditions and monitor.conditions.model_dump(),
    }


def ask_server(client: Client, loads: Loads) -> dict[str, Any]:
    groups: dict[str, list[list[float]]] = {"prefill": []}
    context = min(loads.contexts[-1], LONGEST_ANSWER_CONTEXT)
    for batch in loads.batches:
        steps = groups[f"batch {batch}"] = []
        for prompts in client.tokens(max(1, LEAST_ANSWERS // batch), batch, context):
            for answer in client.generate(prompts, 1 + ANSWER_STEPS, is_watched=True):
                first, *rest = ([round(logprob, 4) for logprob in position] for position in answer.logprobs)
                groups["prefill"].append(first)
                steps += rest
    return {"logprobs": groups}


def main(job: ServerJob) -> None:
    server = SERVERS[job.engine](job)
    client = Client(server, job.seed, job.model.setting("vocab_size"))
    try:
        report = (time_server if job.task == "time" else ask_server)(client, job.loads)
    except Refusal as refusal:
        report = {"refusal": str(refusal)}
    job.report.write_text(json.dumps(report))
    server.stop()


if __name__ == "__main__":
    main(job_of_this_process())
