"""A checkpoint's files: its safetensors shards, their index and its configuration."""

import collections
import contextlib
import functools
import json
import re
from pathlib import Path
from typing import Any

import torch

from muse_kernels.api.checkpoints.config import ModelConfig, Section
from muse_kernels.api.prepared import open_safetensors

INDEX, CONFIG = "model.safetensors.index.json", "config.json"
QUANTIZE_CONFIGS = "quantize_config.json", "quant_config.json"  # where older GPTQ and AWQ checkpoints have settings
PACKING_KEYS = {"quant_method", "checkpoint_format", "format", "version"}
NUMBERED_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)\.safetensors")


def _read_object(path: Path) -> dict[str, Any]:
    try:
        parsed = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: is not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"{path}: is no JSON object")
    return parsed


def _indexed_shards(index: Path) -> dict[str, list[Path]]:
    weight_map = _read_object(index).get("weight_map")
    if not (isinstance(weight_map, dict) and all(isinstance(shard, str) for shard in weight_map.values())):
        raise ValueError(f"{index}: has no weight_map from tensors to files")
    return {name: [index.parent / shard] for name, shard in weight_map.items()}


def _require_all_shards(files: list[Path]) -> None:
    """Without an index, nothing would show that a missing shard has further experts, or biases, or zero points."""
    numbered = [found for file in files if (found := NUMBERED_SHARD.fullmatch(file.name))]
    for found in numbered:
        stem, _, total = found.groups()
        if (present := sum((other[1], other[3]) == (stem, total) for other in numbered)) < int(total):
            lack = f"is one of {int(total)} shards, of which {present} would be read"
            raise ValueError(f"{files[0].parent / found[0]}: {lack}; give a folder with all of them, or with {INDEX}")


class Checkpoint:
    """With an index, only the shards that are read need to be there. A shard that it names stands for them all."""

    def __init__(self, path: Path, opened: contextlib.ExitStack) -> None:
        self.path, self.config_path = path, (path if path.is_dir() else path.parent) / CONFIG
        self._open = functools.cache(lambda shard: opened.enter_context(open_safetensors(shard, "cpu")))
        self._names_in = functools.cache(lambda shard: set(self._open(shard).keys()))
        self.read_names: set[str] = set()
        index = self.config_path.with_name(INDEX)
        indexed = _indexed_shards(index) if index.exists() else {}
        self.shards = indexed if indexed and (path.is_dir() or [path] in indexed.values()) else self._listed_shards()

    def _listed_shards(self) -> dict[str, list[Path]]:
        # A glob's `*` also matches the hidden files that macOS leaves beside each one on other file systems.
        if not (files := sorted(self.path.glob("[!.]*.safetensors")) if self.path.is_dir() else [self.path]):
            raise FileNotFoundError(f"{self.path}: has no .safetensors file")
        _require_all_shards(files)
        shards = collections.defaultdict(list)
        for file in files:
            for name in self._names_in(file):
                shards[name].append(file)
        return dict(shards)

    @functools.cached_property
    def _settings(self) -> Section:
        return _read_object(self.config_path) if self.config_path.exists() else {}

    @functools.cached_property
    def config(self) -> ModelConfig:
        return ModelConfig(self.config_path, self._settings)

    @functools.cached_property
    def quantization(self) -> Section:
        """The quantizer's settings, which are empty if it left none."""
        found = (section.get("quantization_config") for section in (self._settings, *self.config.sections))
        named = next((settings for settings in found if isinstance(settings, dict)), {})
        for beside in filter(Path.exists, map(self.config_path.with_name, QUANTIZE_CONFIGS)):
            older = _read_object(beside)
            for key in sorted(PACKING_KEYS & older.keys() & named.keys()):
                if str(older[key]).lower() != str(named[key]).lower():
                    raise ValueError(f"{beside}: has {key}={older[key]!r}, but {CONFIG} has {named[key]!r}")
            named = older | named
        return named

    def __contains__(self, name: str) -> bool:
        return name in self.shards

    def names_under(self, prefix: str) -> list[str]:
        return sorted(name for name in self.shards if name.startswith(f"{prefix}."))

    def _file_of(self, name: str) -> Any:
        if name not in self:
            raise ValueError(f"{self.path}: has no tensor {name}")
        shard, *others = self.shards[name]
        if others:
            raise ValueError(f"{self.path}: {name} is in {shard.name} and {others[0].name}, and no {INDEX} says which")
        if name not in self._names_in(shard):
            raise ValueError(f"{shard}: has no tensor {name}, though {INDEX} says so")
        self.read_names.add(name)
        return self._open(shard)

    def header(self, name: str) -> Any:
        """The tensor's shape and dtype. Indexing it reads the values."""
        return self._file_of(name).get_slice(name)

    def stacked(self, name: str, experts: range) -> torch.Tensor:
        """Those experts' part of a tensor that has them all. A single number is every expert's."""
        if not (shape := self.header(name).get_shape()):
            return self._file_of(name).get_tensor(name).expand(len(experts))
        if experts.stop > shape[0]:
            raise ValueError(f"{self.path}: {name} has {shape[0]} experts, too few for {experts}")
        return self.header(name)[experts.start : experts.stop]

    def stack(self, names: list[str]) -> torch.Tensor:
        tensors = [self._file_of(name).get_tensor(name) for name in names]
        tensors = [tensor.reshape(()) if tensor.shape == (1,) else tensor for tensor in tensors]
        for name, tensor in zip(names, tensors, strict=True):
            if (tensor.shape, tensor.dtype) != (tensors[0].shape, tensors[0].dtype):
                raise ValueError(f"{self.path}: {name} differs from {names[0]} in its shape or dtype")
        return torch.stack(tensors)
