"""A real `vllm.LLM`, as the audit's client needs it."""

from typing import Any

from kernelproof.judge.audits.serving.job import ServerJob
from kernelproof.judge.audits.serving.server import FORCING_BIAS, Generation

WORKER_EXTENSION = f"{__package__}.vllm_worker.AuditedWorker"


def _generation(answer: Any, watched: list[int]) -> Generation:
    (output,) = answer.outputs
    rows = [[position[token].logprob for token in watched] for position in output.logprobs or ()]
    return Generation(list(output.token_ids), answer.num_cached_tokens or 0, rows)


class VllmServer:
    def __init__(self, job: ServerJob) -> None:
        from vllm import LLM

        job.wait_for_turn()
        self.engine = LLM(str(job.model_path), worker_extension_cls=WORKER_EXTENSION, **job.options)

    def generate(self, prompts: list[list[int]], forced: list[int], steps: int, watched: list[int]) -> list[Generation]:
        from vllm import SamplingParams

        greedy = {"temperature": 0, "max_tokens": steps, "ignore_eos": True, "detokenize": False}
        sampling = [
            SamplingParams(**greedy, logit_bias={token: FORCING_BIAS}, logprob_token_ids=watched or None)
            for token in forced
        ]
        answers = self.engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
        return [_generation(answer, watched) for answer in answers]

    def forget_prompts(self) -> None:
        self.engine.reset_prefix_cache()

    def loaded_bytes(self) -> int:
        return self.engine.collective_rpc("audited_loaded_bytes")[0]

    def stop(self) -> None:
        self.engine.llm_engine.engine_core.shutdown()
