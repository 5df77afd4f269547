"""Makes SGLang refuse to write weights that we have repacked, and to hand out those whose originals are gone."""

from collections.abc import Callable
from typing import Any

import torch

from muse_kernels.servers.sglang import SWITCH

UPDATE_REFUSAL = f"{SWITCH} has repacked the weights. To update them, start the server with {SWITCH}=attention,gqa."
EXPORT_REFUSAL = (
    f"{SWITCH} has repacked the weights and freed the originals."
    f" To save, send or check them, start the server with {SWITCH}=attention,gqa."
)
# SGLang looks for these in every module, and answers a request with what it finds.
UPDATE_ERROR, EXPORT_ERROR = "_derived_weight_cache_error", "_weight_export_error"


def refuse_updates(model: torch.nn.Module) -> None:
    vars(model)[UPDATE_ERROR] = UPDATE_REFUSAL


def refuse_exports(model: torch.nn.Module) -> None:
    vars(model)[EXPORT_ERROR] = EXPORT_REFUSAL


def begin_weight_update(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    """0.5.23 opens a session without looking for a refusal, and at its end would process the emptied weights again."""
    from sglang.srt.managers.io_struct import BeginWeightUpdateReqOutput

    for _, runner in manager._select_runners(request.selector):
        if refusal := vars(runner.model).get(UPDATE_ERROR):
            return BeginWeightUpdateReqOutput(success=False, message=refusal)
    return original(manager, request)


def check_weights(original: Callable[..., Any], runner: Any, action: str, *rest: Any, **options: Any) -> Any:
    """SGLang's checker looks for no refusal. The scheduler turns this error into its answer."""
    if refusal := vars(runner.model).get(UPDATE_ERROR if action == "reset_tensors" else EXPORT_ERROR):
        raise RuntimeError(refusal)
    return original(runner, action, *rest, **options)


MANAGER = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
HOOKS = {
    f"{MANAGER}.begin_weight_update": begin_weight_update,
    "model_executor.model_runner.ModelRunner.check_weights": check_weights,
}
RELIES_ON = (
    f"{MANAGER}._select_runners",
    "model_executor.model_runner_components.weight_updater._unsupported_derived_weight_cache_error",
    "model_executor.model_runner_components.weight_exporter.WeightExporter._weight_export_unsupported_reason",
)
