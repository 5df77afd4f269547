"""The steps that `from_pretrained` takes for us, before and after it loads the weights that are not quantized."""

import contextlib
import logging
import re
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from muse_kernels.api.checkpoints.dense import read_dense
from muse_kernels.api.checkpoints.files import Checkpoint
from muse_kernels.api.checks import BF16, FP16
from muse_kernels.servers.transformers.experts import Experts
from muse_kernels.servers.transformers.names import quantized_modules

METHOD = "muse_kernels"
CACHE_SCALES = r"\.[kv]_scale$"  # for an FP8 cache, which Transformers does not have
WIDENED_BYTES = 2 * BF16.itemsize  # of the two weights in a byte of codes


@register_quantization_config(METHOD)
class PackedExpertsConfig(QuantizationConfigMixin):
    """It has no settings, since the checkpoint's tensors show their formats."""

    def __init__(self, **_: Any) -> None:
        self.quant_method = METHOD


def _checkpoint_path(files: list[str] | None) -> Path:
    if not files or not all(str(file).endswith(".safetensors") for file in files):
        raise ValueError("our experts load only from a checkpoint of safetensors files")
    return Path(files[0]) if len(files) == 1 else Path(files[0]).parent


def _expect_no_loading(model: Any, names: list[str]) -> None:
    """Transformers would report the tensors that we read ourselves as missing from the model or the checkpoint."""
    stems = [re.escape(name.removeprefix(f"{model.base_model_prefix}.")) for name in names]
    patterns = {rf"(^|\.)({'|'.join(stems)})\.(?!bias$)", CACHE_SCALES}
    for attribute in ("_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_load_unexpected"):
        setattr(model, attribute, {*(getattr(model, attribute) or ()), *patterns})


@register_quantizer(METHOD)
class PackedExpertsQuantizer(HfQuantizer):
    requires_calibration = True  # so it takes only checkpoints that are quantized already
    is_trainable = False
    is_compileable = True

    def is_serializable(self) -> bool:
        """Transformers asks only in `save_pretrained`, whose error then points to the log."""
        logging.getLogger(__name__).warning("our experts are repacked, so save the checkpoint's own files instead")
        return False

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError("a model with our experts cannot be offloaded, but device_map has the CPU or the disk")

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in (BF16, FP16):
            raise ValueError(f"our experts take 16-bit activations, not {dtype}; pass dtype=torch.bfloat16")
        self.dtype = dtype
        return dtype

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        """What it will take once we have loaded it, so that `device_map="auto"` leaves room."""
        owner = param_name.rpartition(".")[0]
        if owner in self.experts:
            return model.get_submodule(owner).packed_bytes
        return WIDENED_BYTES if owner in self.dense and param.dtype == torch.uint8 else param.element_size()

    def _make_room_for_codes(self, linear: Any, checkpoint: Checkpoint, stem: str) -> None:
        """ModelOpt gives the codes the weight's name, so Transformers will load them as the weight."""
        if not isinstance(linear, torch.nn.Linear):
            raise ValueError(f"{self.path}: has quantized {stem}, which is no plain linear layer in this model")
        if f"{stem}.weight" in checkpoint:
            codes = torch.empty(checkpoint.header(f"{stem}.weight").get_shape(), dtype=torch.uint8)
            linear.weight = torch.nn.Parameter(codes, requires_grad=False)

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        if getattr(model.config, "distributed_config", None):
            raise ValueError("our experts cannot be split by distributed_config; give each GPU whole layers instead")
        self.path, modules = _checkpoint_path(checkpoint_files), dict(model.named_modules())
        with contextlib.ExitStack() as opened:
            checkpoint = Checkpoint(self.path, opened)
            self.experts, self.dense = quantized_modules(model, checkpoint.shards)
            if not self.experts:
                raise ValueError(f"{self.path}: has no NVFP4, MXFP4 or INT4 experts")
            for name, prefix in self.experts.items():
                model.set_submodule(name, Experts(modules.get(name), self.path, prefix))
            for name, stem in self.dense.items():
                self._make_room_for_codes(modules.get(name), checkpoint, stem)
        _expect_no_loading(model, [*self.experts, *self.dense])

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        with contextlib.ExitStack() as opened:
            checkpoint = Checkpoint(self.path, opened)
            for name, stem in self.dense.items():
                linear = model.get_submodule(name)
                weight = read_dense(checkpoint, stem, linear.weight.device, self.dtype)
                linear.weight = torch.nn.Parameter(weight, requires_grad=False)
        for name in self.experts:
            model.get_submodule(name).load(self.dtype)
        return model
