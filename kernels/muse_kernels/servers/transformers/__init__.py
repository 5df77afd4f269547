"""Lets Transformers' `from_pretrained` load a checkpoint's 4-bit experts straight into ours."""

import copy
from typing import Any


def with_fp4_experts(config: Any) -> Any:
    """A copy of a model's configuration, with which `from_pretrained` loads its FP4 or INT4 experts as ours.

    `AutoModelForCausalLM.from_pretrained(path, config=with_fp4_experts(AutoConfig.from_pretrained(path)))`
    """
    from transformers import PreTrainedConfig

    from muse_kernels.servers.transformers.quantizer import METHOD

    if not isinstance(config, PreTrainedConfig):
        raise TypeError(f"config must be what AutoConfig.from_pretrained gives, not a {type(config).__name__}")
    theirs = getattr(config, "quantization_config", None)
    theirs = theirs or getattr(config.get_text_config(decoder=True), "quantization_config", None) or {}
    if dict(theirs).get("transform_config"):
        raise ValueError(f"{config.name_or_path}: has a transform_config, whose rotations we do not apply")
    config = copy.deepcopy(config)
    config.quantization_config = {"quant_method": METHOD}
    return config
