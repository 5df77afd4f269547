"""Finds the modules of a Transformers model whose weights a checkpoint has quantized."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

# The block scales of one expert's matrix, of all the experts' matrices in one tensor, or of a dense matrix.
# AWQ and GPTQ are found by their codes, since other modules have `scales` too.
SCALES = re.compile(
    r"(?P<experts>.*\.experts)\.(\d+\.\w+\.(weight_scale|qweight)|\w+_scales?)(_inv)?"
    r"|(?P<dense>.*)\.(weight_scale(_inv)?|qweight)"
)


def _is_within_a_block(modules: dict[str, Any], name: str) -> bool:
    """A checkpoint may also have whole towers, heads or layers that this model does not use."""
    while name not in modules:
        name = name.rpartition(".")[0]
    return not isinstance(modules[name], PreTrainedModel | torch.nn.ModuleList)


def _module_name(model: Any, modules: dict[str, Any], renamings: list[Any], stem: str) -> str | None:
    """The model's name for that part of the checkpoint, or None if the model does without it."""
    renamed = rename_source_key(f"{stem}.weight", renamings, [])[0].rpartition(".")[0]
    base = f"{model.base_model_prefix}."
    names = renamed, renamed.removeprefix(base), base + renamed
    return next((name for name in names if _is_within_a_block(modules, name)), None)


def quantized_modules(model: Any, tensor_names: Iterable[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The experts and the dense matrices, each from its name in the model to its name in the checkpoint."""
    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    modules = dict(model.named_modules())
    matches = list(filter(None, map(SCALES.fullmatch, tensor_names)))

    def modules_of(kind: str) -> dict[str, str]:
        stems = dict.fromkeys(match[kind] for match in matches if match[kind])
        return {name: stem for stem in stems if (name := _module_name(model, modules, renamings, stem))}

    return modules_of("experts"), modules_of("dense")
