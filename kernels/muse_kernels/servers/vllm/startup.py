"""While a worker loads a model, and before vLLM compiles it or sizes its cache: each part takes what it can."""

import importlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from muse_kernels.servers.vllm import VLLM, WORKER_START
from muse_kernels.servers.vllm.features import feature_obstacle, model_obstacle

# The others build on what vLLM's own processing of the weights leaves.
BEFORE_PROCESSING = ("experts",)

_LOADING: ContextVar[tuple[Any, list[str]]] = ContextVar("the worker's configuration, and the parts that it allows")


def load_model(original: Callable[..., None], worker: Any, *arguments: Any, **options: Any) -> None:
    """The features are looked at here, because some loaders never come to `process_weights`."""
    obstacles = {part: feature_obstacle(part, worker.vllm_config, worker.device) for part in VLLM.chosen_parts()}
    for part, obstacle in obstacles.items():
        if obstacle:
            VLLM.report(part, obstacle)
    before = _LOADING.set((worker.vllm_config, [part for part, obstacle in obstacles.items() if not obstacle]))
    try:
        original(worker, *arguments, **options)
    finally:
        _LOADING.reset(before)


def process_weights(original: Callable[..., None], model: torch.nn.Module, model_config: Any, device: Any) -> None:
    """For the model and then for its draft model, each with its weights as the checkpoint has them."""
    config, parts = _LOADING.get((None, []))

    def adopt(part: str) -> None:
        obstacle = model_obstacle(model) or importlib.import_module(f"{__package__}.{part}").adopt(model, config)
        VLLM.report(part if model_config is config.model_config else f"the draft model's {part}", obstacle)

    for part in parts:
        if part in BEFORE_PROCESSING:
            adopt(part)
    original(model, model_config, device)
    for part in parts:
        if part not in BEFORE_PROCESSING:
            adopt(part)


HOOKS = {
    "v1.worker.gpu_worker.Worker.load_model": load_model,
    "model_executor.model_loader.base_loader.process_weights_after_loading": process_weights,
}
RELIES_ON = (
    WORKER_START,
    "model_executor.model_loader.base_loader.BaseModelLoader.load_model",
    "model_executor.model_loader.utils.process_weights_after_loading",
)
