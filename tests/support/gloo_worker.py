"""vLLM imports this in each worker of `gloo_client.py`, before the worker chooses its GPU and joins the others."""

from vllm.config import ParallelConfig
from vllm.platforms import current_platform

from kernelproof.judge.audits.serving.vllm_worker import AuditedWorker  # noqa: F401

ParallelConfig.get_local_gpu_index = lambda *_, **__: 0
type(current_platform).dist_backend = "gloo"
