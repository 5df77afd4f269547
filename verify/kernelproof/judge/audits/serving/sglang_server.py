"""A real `sglang.Engine`, as the audit's client needs it."""

from typing import Any

from kernelproof.judge.audits.serving.broken import break_the_experts
from kernelproof.judge.audits.serving.job import ServerJob, job_of_this_process
from kernelproof.judge.audits.serving.lone_rank import leave_out_collectives
from kernelproof.judge.audits.serving.models import MUSE_SPARK_LOCAL_EXPERTS, MUSE_SPARK_RANKS
from kernelproof.judge.audits.serving.server import FORCING_BIAS, Generation
from kernelproof.judge.audits.serving.weights import fill_weights
from kernelproof.records.serving import MUSE_SPARK_RANK_0


def _keep_one_gpus_experts() -> None:
    """The router still chooses among all, as on the first rank of eight."""
    from sglang.srt.layers.muse_spark.muse_spark_fp4_moe import MuseSpark1xFp4Experts

    build, share = MuseSpark1xFp4Experts.__init__, {"num_local_experts": MUSE_SPARK_LOCAL_EXPERTS}
    MuseSpark1xFp4Experts.__init__ = lambda self, **own: build(self, **own | share)


def run_scheduler(*arguments: Any, **options: Any) -> None:
    """In SGLang's scheduler process, which holds the model."""
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.model_loader import loader

    job = job_of_this_process()
    loader.initialize_dummy_weights = lambda module, *_, **__: fill_weights(module, job.model, job.seed)
    if job.model.is_share_of_muse_spark:
        _keep_one_gpus_experts()
    if job.model.described() == MUSE_SPARK_RANK_0:
        leave_out_collectives(MUSE_SPARK_RANKS, keeps_answers=job.task == "answer")
    if job.kernels == "broken":
        break_the_experts()
    job.wait_for_turn()
    run_scheduler_process(*arguments, **options)


def _generation(answer: dict[str, Any]) -> Generation:
    facts = answer["meta_info"]
    rows = [[logprob for logprob, *_ in position] for position in facts.get("output_token_ids_logprobs") or ()]
    return Generation(answer["output_ids"], facts["cached_tokens"], rows)


class SglangServer:
    def __init__(self, job: ServerJob) -> None:
        from sglang.srt.entrypoints.engine import Engine

        class AuditedEngine(Engine):
            run_scheduler_process_func = staticmethod(run_scheduler)

        self.engine = AuditedEngine(model_path=str(job.model_path), **job.options)

    def generate(self, prompts: list[list[int]], forced: list[int], steps: int, watched: list[int]) -> list[Generation]:
        greedy = {"temperature": 0, "max_new_tokens": steps, "ignore_eos": True}
        sampling = [greedy | {"logit_bias": {str(token): FORCING_BIAS}} for token in forced]
        options = {"return_logprob": True, "token_ids_logprob": [watched] * len(prompts)} if watched else {}
        return list(map(_generation, self.engine.generate(input_ids=prompts, sampling_params=sampling, **options)))

    def forget_prompts(self) -> None:
        self.engine.flush_cache()
        # As SGLang's HTTP server does once it is warm. Otherwise a full collection stops some sample for 0.4 s.
        self.engine.freeze_gc()

    def loaded_bytes(self) -> int:
        return round(self.engine.get_server_info()["internal_states"][0]["memory_usage"]["weight"] * 2**30)

    def stop(self) -> None:
        self.engine.shutdown()
