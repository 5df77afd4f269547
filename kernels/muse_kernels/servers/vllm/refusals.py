"""Makes a worker refuse to write, save or check weights that we have repacked."""

from collections.abc import Callable
from typing import Any

import torch

from muse_kernels.servers.modules import keep_in, ours_in
from muse_kernels.servers.vllm import SWITCH

REFUSAL = (
    f"{SWITCH} has repacked the weights."
    f" To reload, reset, save or check them, start the server with {SWITCH}=attention."
)
# The other ways to the weights need an option at start-up, and with that option we leave the weights alone.
REQUESTS = "reload_weights", "reset_weights", "save_sharded_state", "save_tensorized_model", "compute_weight_checksums"


def protect(model: torch.nn.Module) -> None:
    keep_in(model, REFUSAL)


def refuse(original: Callable[..., Any], worker: Any, *arguments: Any, **options: Any) -> Any:
    """vLLM hands the error to the caller, and goes on serving."""
    models = [model for model in (worker.get_model(), worker.get_draft_model()) if model is not None]
    if any(ours_in(module) is REFUSAL for model in models for module in model.modules()):  # it may be in a wrapper
        raise RuntimeError(REFUSAL)
    return original(worker, *arguments, **options)


HOOKS = {f"v1.worker.gpu_worker.Worker.{request}": refuse for request in REQUESTS}
RELIES_ON = ("v1.worker.gpu_worker.Worker.get_model", "v1.worker.gpu_worker.Worker.get_draft_model")
