"""The servers that an audit can start, and their options. It needs no torch.

Except for the built-in Muse Spark, no option chooses a kernel, so the stock server has the engine's own defaults.
"""

import importlib.metadata
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from kernelproof.errors import InputError
from kernelproof.judge.audits.serving.models import Model
from kernelproof.judge.gpus import gpu_uuids
from kernelproof.records.base import Baseline
from kernelproof.rules.serving import Loads
from muse_kernels.servers import sglang, vllm

SGLANG_PREFILL_CHUNK = 8192  # SGLang's own choice on an H200
SGLANG_SPARE_TOKENS, VLLM_SPARE_TOKENS = 1024, 256  # in each request, for what it generates
SLIDING_POOL_MARGIN = 1.3  # SGLang gives the sliding layers a smaller pool, which must keep every prompt too
CACHED_BYTES_PER_CHANNEL = 4  # a key and a value in BF16


def _within_positions(model: Model, tokens: int) -> int:
    """A server refuses to start with a longer limit than the model's own."""
    return min(tokens, model.setting("max_position_embeddings") or tokens)


def _sglang_options(model: Model, loads: Loads) -> dict[str, Any]:
    longest = loads.contexts[-1] + SGLANG_SPARE_TOKENS
    options = {
        "skip_tokenizer_init": True,
        "enable_multimodal": False,
        "sampling_backend": "pytorch",
        "grammar_backend": "none",
        "cuda_graph_bs_decode": list(loads.batches),
        "cuda_graph_bs_prefill": sorted({min(size, SGLANG_PREFILL_CHUNK) for size in loads.contexts}),
        "chunked_prefill_size": SGLANG_PREFILL_CHUNK,
        "context_length": _within_positions(model, longest),
        "max_running_requests": loads.batches[-1],
        "random_seed": 0,
        "log_level": "info",
        "host": "127.0.0.1",
    }
    if not model.checkpoint:
        cached_tokens = round(SLIDING_POOL_MARGIN * loads.batches[-1] * longest)
        options |= {"load_format": "dummy", "max_total_tokens": cached_tokens, "mem_fraction_static": 0.85}
    if model.is_share_of_muse_spark:
        options |= {"quantization": "modelopt_fp4", "attention_backend": "fa3", "kv_cache_dtype": "fp8_e4m3"}
    return options


def _vllm_options(model: Model, loads: Loads) -> dict[str, Any]:
    longest = loads.contexts[-1] + VLLM_SPARE_TOKENS
    options = {
        "skip_tokenizer_init": True,
        "max_model_len": _within_positions(model, longest),
        "max_num_seqs": loads.batches[-1],
        "compilation_config": {"decode_cudagraph_capture_request_sizes": list(loads.batches)},
        "seed": 0,
    }
    if not model.checkpoint:
        channels = model.setting("num_hidden_layers") * model.setting("num_key_value_heads") * model.setting("head_dim")
        cache_bytes = loads.batches[-1] * longest * channels * CACHED_BYTES_PER_CHANNEL
        # With a cache of a given size, vLLM only checks at start-up that this share of the memory is free.
        options |= {"load_format": "dummy", "kv_cache_memory_bytes": cache_bytes, "gpu_memory_utilization": 0.1}
    return options


class Engine(NamedTuple):
    name: str
    versions: tuple[str, ...]
    switch: str  # the variable that turns the plug-in on
    options: Callable[[Model, Loads], dict[str, Any]]
    other_stock_options: dict[str, Any]  # of a server that is as right as the stock one, but rounds differently
    environment: dict[str, str]

    def installed(self) -> Baseline:
        needed = f"a serving audit needs {self.name} {' or '.join(self.versions)} in this environment"
        try:
            version = importlib.metadata.version(self.name.lower())
        except importlib.metadata.PackageNotFoundError:
            raise InputError(f"{needed}, and there is none") from None
        if re.sub(r"(\.post|\.dev|\+).*", "", version) not in self.versions:  # the plug-in checks the code itself
            raise InputError(f"{needed}, not {version}")
        if not gpu_uuids():
            raise InputError("a serving audit needs a Hopper GPU, and this machine has no NVIDIA GPU")
        return Baseline(name=self.name, version=version)


VLLM_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that all the requests of a batch are there at its first step
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "INFO",  # at which the plug-in says that a part is ours
}
ENGINES = {
    "sglang": Engine(
        "SGLang", sglang.SGLANG_VERSIONS, sglang.SWITCH, _sglang_options, {"attention_backend": "triton"}, {}
    ),
    "vllm": Engine(
        "vLLM", vllm.VLLM_VERSIONS, vllm.SWITCH, _vllm_options, {"attention_backend": "TRITON_ATTN"}, VLLM_ENVIRONMENT
    ),
}
