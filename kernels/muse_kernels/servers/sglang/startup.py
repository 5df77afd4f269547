"""Once the model is loaded, and before SGLang sizes its cache: each part takes what it can, and says so in the log."""

from collections.abc import Callable
from typing import Any

import torch

from muse_kernels.servers.modules import modules_named
from muse_kernels.servers.obstacles import Obstacle
from muse_kernels.servers.sglang import (
    MUSE_SPARK_PARTS,
    OTHER_MODELS_PARTS,
    SGLANG,
    WEIGHT_HOLDERS,
    attention,
    experts,
    gqa,
    layer,
    linear,
    marlin,
)
from muse_kernels.servers.sglang.features import feature_obstacle, holds_on_every_rank
from muse_kernels.servers.sglang.refusals import refuse_exports, refuse_updates
from muse_kernels.servers.switch import COPIES

# Each returns what keeps it from serving the model, or None. The layer builds on the first two.
ADOPTERS: dict[str, Callable[[torch.nn.Module], Obstacle]] = {
    "linear": linear.adopt,
    "experts": experts.adopt,
    "attention": attention.adopt,
    "layer": layer.adopt,
    "marlin": marlin.adopt,
    "gqa": gqa.adopt,
}


def _protect_weights(model: torch.nn.Module, part: str, has_repacked: bool) -> None:
    if part == "marlin":  # each rank goes by its own scales, and one that refused alone would leave the rest waiting
        has_repacked = not holds_on_every_rank(not has_repacked)
    if not has_repacked:
        return
    refuse_updates(model)
    if part != "linear" or COPIES not in SGLANG.words():
        refuse_exports(model)


def _parts_for(model: torch.nn.Module) -> list[str]:
    """Of all the parts, those that are made for this kind of model. One that is named gets a line in any case."""
    needless = set(OTHER_MODELS_PARTS if modules_named(model, "MuseSpark1xAttention") else MUSE_SPARK_PARTS)
    if modules_named(model, "FusedMoE"):  # whose weights `marlin` may have taken already
        needless.discard("marlin")
    return [part for part in SGLANG.chosen_parts() if part not in needless or part in SGLANG.words()]


def adopt_model(model: torch.nn.Module, device: torch.device) -> None:
    for part in _parts_for(model):
        if feature := feature_obstacle(part, device):
            SGLANG.report(part, feature)
            continue
        obstacle = ADOPTERS[part](model)
        if part in WEIGHT_HOLDERS:
            SGLANG.report(part, obstacle)
            _protect_weights(model, part, has_repacked=not isinstance(obstacle, str))
        elif obstacle:  # the attention's backend does not exist yet, so it is called ours only at its first step
            SGLANG.report(part, obstacle)


def after_loading(original: Callable[..., None], runner: Any) -> None:
    original(runner)
    adopt_model(runner.model, torch.device(runner.device, runner.gpu_id))
    torch.cuda.empty_cache()


HOOKS = {"model_executor.model_runner.ModelRunner.maybe_precompile_model_kernels_after_loading": after_loading}
RELIES_ON = ()
