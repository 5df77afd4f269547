"""vLLM imports this in each worker before it loads the model, so the import itself prepares the worker for its job."""

from typing import Any

from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from kernelproof.judge.audits.serving.broken import break_the_experts
from kernelproof.judge.audits.serving.job import job_of_this_process
from kernelproof.judge.audits.serving.weights import fill_weights


class AuditedWorker:
    """vLLM adds this to the bases of its worker's class."""

    def audited_loaded_bytes(self: Any) -> int:
        return int(self.model_runner.model_memory_usage)


def _prepare() -> None:
    job = job_of_this_process()
    DummyModelLoader.load_weights = lambda _loader, module, _config: fill_weights(module, job.model, job.seed)
    if job.kernels == "broken":
        break_the_experts()


_prepare()
