"""What a checkpoint's `config.json` says of its experts: their activation, and the norm of their outputs."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from muse_kernels.moe.problem import PLAIN_SWIGLU, POST_NORM_EPSILON, ActivationKind, Swiglu

Section = dict[str, Any]

LANGUAGE_KEYS = ("text_config", "llm_config", "language_config")
OTHER_PARTS = re.compile("vision|visual|image|video|audio|speech|projector|quantization|compression")
COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "mlp_hidden_act", "activation_function", "non_linearity")
ACTIVATION_NAMES: dict[ActivationKind, tuple[str, ...]] = {
    "swiglu": ("silu", "swish", "swiglu"),
    "geglu": ("gelu",),
    "geglu_tanh": ("gelu_pytorch_tanh", "gelu_new"),
    "relu2": ("relu2",),
}
GPT_OSS_SWIGLU = Swiglu(alpha=1.702, limit=7.0, up_offset=1.0)
# The kernels have one form of that norm, `rms_norm(y * (1 + weight))`. Muse Spark's configurations can ask for others.
POST_NORM_SETTINGS = {
    "post_norm_eps": POST_NORM_EPSILON.value,
    "rms_post_norm_eps": POST_NORM_EPSILON.value,
    "use_ffn_learnable_scales": True,
    "norm_zero_centered_gamma": True,
    "post_norm_gain_center_type": "one",
}


def _language_sections(section: Section) -> Iterator[Section]:
    """Wrappers nest their language model under many names. Unless the name is a known one, any section may be it."""
    nested = {key: value for key, value in section.items() if isinstance(value, dict) and not OTHER_PARTS.search(key)}
    known = [nested[key] for key in LANGUAGE_KEYS if key in nested]
    if section and not known:
        yield section
    for inner in known or nested.values():
        yield from _language_sections(inner)


def _is_gpt_oss(section: Section) -> bool:
    return str(section.get("model_type")).startswith("gpt_oss")


class ModelConfig:
    """The language model's settings, at whatever depth. `whole` is empty for a checkpoint that has no such file."""

    def __init__(self, path: Path, whole: Section) -> None:
        self.path, self.sections = path, list(_language_sections(whole))
        self.names_gpt_oss = any(map(_is_gpt_oss, self.sections))
        nested_models = [section for section in self.sections if section is not whole and "model_type" in section]
        with_experts = [section for section in nested_models if any("expert" in key for key in section)]
        if self.names_gpt_oss and not all(map(_is_gpt_oss, with_experts)):
            raise ValueError(f"{path}: has gpt-oss and another model with experts, so it is unclear whose these are")

    def _settings(self) -> list[tuple[str, Any]]:
        return [setting for section in self.sections for setting in section.items()]

    def least_experts(self) -> int:
        """Returns the fewest that a layer is said to have, or 0 if the file does not say."""
        counts = (value for key, value in self._settings() if key in COUNT_KEYS and type(value) is int)
        return min(filter(None, counts), default=0)

    def activation(self) -> ActivationKind:
        """SwiGLU unless the file names another."""
        named = {}
        for key, value in self._settings():
            if key in ACTIVATION_KEYS:
                if not (kinds := [kind for kind, names in ACTIVATION_NAMES.items() if value in names]):
                    way_out = "if that is a SwiGLU, pass it as `swiglu`, or else name another `activation`"
                    raise ValueError(f"{self.path}: has {key}={value!r}; {way_out}")
                named[kinds[0]] = f"{key}={value!r}"
        if len(named) > 1:
            raise ValueError(f"{self.path}: has {' and '.join(named.values())}; pass the experts' as `activation`")
        return next(iter(named), "swiglu")

    def swiglu(self, is_gpt_oss: bool) -> Swiglu:
        if is_gpt_oss:
            alpha, limit, up_offset = GPT_OSS_SWIGLU
            settings = dict(self._settings())
            return Swiglu(settings.get("swiglu_alpha", alpha), settings.get("swiglu_limit", limit), up_offset)
        for key, value in self._settings():
            if "swiglu" in key and value:
                raise ValueError(f"{self.path}: has {key}={value!r}; if that is a SwiGLU, pass it as `swiglu`")
        return PLAIN_SWIGLU

    def require_usual_post_norm(self) -> None:
        for key, value in self._settings():
            if key in POST_NORM_SETTINGS and value != (due := POST_NORM_SETTINGS[key]):
                raise ValueError(f"{self.path}: has {key}={value!r}, but the experts' post-norm needs {due!r}")
