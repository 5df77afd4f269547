"""What one server is asked to do. It needs no torch."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from kernelproof.rules.serving import BATCHES, CONTEXTS

LAYERS, SHALLOW_LAYERS = 62, 4  # many random layers magnify any rounding, so answers are compared after a few
VOCABULARY, LOCAL_EXPERTS = 4096, 32
WARM_STEPS, TIMED_STEPS = 8, 100
PREFILL_CHUNK = 8192  # SGLang's own choice on an H200

# The prompts reach past the sliding window. A group is a batch, and how many such batches are asked in turn.
ANSWER_CONTEXT, ANSWER_STEPS, WATCHED_TOKENS = 2500, 6, 8
ANSWER_GROUPS = {1: 12, 16: 1, 32: 1}

ENGINE_OPTIONS: dict[str, Any] = {
    "load_format": "dummy",
    "quantization": "modelopt_fp4",
    "attention_backend": "fa3",
    "kv_cache_dtype": "fp8_e4m3",
    "skip_tokenizer_init": True,
    "enable_multimodal": False,
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "cuda_graph_bs_decode": list(BATCHES),
    "cuda_graph_bs_prefill": [CONTEXTS[0], PREFILL_CHUNK],
    "chunked_prefill_size": PREFILL_CHUNK,
    "context_length": CONTEXTS[-1] + 1024,
    "max_running_requests": BATCHES[-1],
    "max_total_tokens": 720_000,  # so that the pool of the sliding layers, too, keeps every prompt
    "mem_fraction_static": 0.85,
    "random_seed": 0,
    "log_level": "info",
    "host": "127.0.0.1",
}
OTHER_STOCK_OPTIONS: dict[str, Any] = {"attention_backend": "triton"}


class ServerJob(BaseModel):
    task: Literal["time", "answer"]
    kernels: Literal["stock", "ours", "broken"]
    options: dict[str, Any]
    seed: int
    folder: Path

    @property
    def layers(self) -> int:
        return LAYERS if self.task == "time" else SHALLOW_LAYERS

    @property
    def turn(self) -> Path:
        """Exists once this server may use the GPU. All start at once, because their imports take long."""
        return self.folder / "turn"

    @property
    def report(self) -> Path:
        return self.folder / "report.json"

    @property
    def log(self) -> Path:
        return self.folder / "server.log"
