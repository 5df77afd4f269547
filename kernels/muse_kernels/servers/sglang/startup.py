"""Once the model is loaded, and before SGLang sizes its cache: each part takes what it can, and says so in the log."""

from collections.abc import Callable
from typing import Any

import torch

from muse_kernels.servers.sglang import SWITCH, attention, chosen_parts, experts, gqa, layer, linear, marlin
from muse_kernels.servers.sglang.features import WEIGHT_HOLDERS, feature_obstacle
from muse_kernels.servers.sglang.served import report

# Each returns what keeps it from serving the model, or None. The layer builds on the first two.
ADOPTERS = {"linear": linear.adopt, "experts": experts.adopt, "attention": attention.adopt, "layer": layer.adopt}
ADOPTERS |= {"marlin": marlin.adopt, "gqa": gqa.adopt}
UPDATE_REFUSAL = f"{SWITCH} has repacked the weights. To update them, start the server with {SWITCH}=attention."


def adopt_model(model: torch.nn.Module, device: torch.device) -> None:
    for part in chosen_parts():
        obstacle = feature_obstacle(part, device) or ADOPTERS[part](model)
        if obstacle:
            report(part, obstacle)
        elif part in WEIGHT_HOLDERS:  # the attention's backend does not exist yet, so that reports at its first step
            report(part)
            vars(model)["_derived_weight_cache_error"] = UPDATE_REFUSAL  # which SGLang answers an update with


def after_loading(original: Callable[..., None], runner: Any) -> None:
    original(runner)
    adopt_model(runner.model, torch.device(runner.device, runner.gpu_id))
    torch.cuda.empty_cache()


HOOKS = {"model_executor.model_runner.ModelRunner.maybe_precompile_model_kernels_after_loading": after_loading}
