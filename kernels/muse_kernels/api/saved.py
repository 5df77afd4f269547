"""Format 2 of a saved module: named tensors and plain settings, which say nothing of the classes that hold them.

Dense matrices are stored as they were given, and packed again when they are loaded. The experts take long to pack, so
their bytes are stored, under the number of their packing. A packing that has a number never changes.
"""

from typing import Any, NamedTuple

import torch

from muse_kernels.layer.boundary import Boundary
from muse_kernels.layer.decoder import LayerWeights
from muse_kernels.layer.routing import Routing
from muse_kernels.moe.experts import PreparedExperts
from muse_kernels.moe.formats.fp4 import FULL_SCALE_BYTES, NARROW_SCALE_BYTES, OCTAVE_SCALE_BYTES
from muse_kernels.moe.general import PlanarExperts
from muse_kernels.moe.general_layout import PlanarMatrices
from muse_kernels.moe.layout import StreamMatrices, WeightFormat
from muse_kernels.moe.problem import Activation, PostNorm
from muse_kernels.moe.stream.weights import StreamExperts
from muse_kernels.projections.linear import LinearWeight, linear_from_rows

# A field of ours -> its name in a file, where it must stay whatever the field is called.
STREAM_NAMES = {"packed": "packed", "factors": "factors"}
PLANAR_NAMES = {"words": "packed", "scales": "packed_scales", "factors": "factors"}
OPTIONAL_NAMES = {"row_terms": "row_terms", "zero_points": "zero_points"}
INT4_NAMES = {
    "scale_bytes": "scale_bytes",
    "element": "element",
    "group": "group",
    "has_zero_points": "has_zero_points",
}
BOUNDARY_NAMES = {"post_norm": "post_norm", "alpha": "stream_share", "beta": "branch_share", "pre_norm": "next_norm"}
ROUTING_NAMES = {"bias": "bias", "input_gain": "input_gain"}
MATRIX_NAMES = {"qkv_gate": "qkv_gate", "o": "o", "router": "router", "pooler": "pooler", "unpooler": "unpooler"}
BLOCK_NAMES = {"after_attention": "attention", "after_experts": "ffn"}
PLANAR_PACKING = 1
INT4_STREAM_PACKING = 8  # whose settings say the rest
STREAM_PACKINGS = {  # NVFP4's, by the bytes of a lane's scales and the channels of the lead
    (NARROW_SCALE_BYTES, 0): 2,
    (FULL_SCALE_BYTES, 0): 3,
    (OCTAVE_SCALE_BYTES, 0): 4,
    (NARROW_SCALE_BYTES, 64): 5,
    (FULL_SCALE_BYTES, 64): 6,
    (OCTAVE_SCALE_BYTES, 64): 7,
}


class Saved(NamedTuple):
    tensors: dict[str, torch.Tensor]
    settings: dict[str, Any]

    def put(self, prefix: str, record: Any, names: dict[str, str]) -> None:
        self.tensors.update({f"{prefix}.{name}": getattr(record, field) for field, name in names.items()})

    def fields(self, prefix: str, names: dict[str, str]) -> dict[str, torch.Tensor]:
        return {field: self.tensors[f"{prefix}.{name}"] for field, name in names.items()}


def put_matrix(saved: Saved, name: str, weight: LinearWeight) -> None:
    """An FP32 matrix is the sum of two BF16 ones."""
    saved.tensors.update(zip((name, f"{name}.rest"), weight.rows.unbind(1), strict=False))
    if weight.bias is not None:
        saved.tensors[f"{name}.bias"] = weight.bias


def take_matrix(saved: Saved, name: str) -> LinearWeight:
    high, rest = saved.tensors[name], saved.tensors.get(f"{name}.rest")
    rows = high[:, None] if rest is None else torch.stack([high, rest], dim=1)
    return linear_from_rows(rows)._replace(bias=saved.tensors.get(f"{name}.bias"))


def _put_format(saved: Saved, form: WeightFormat, lead: int) -> int:
    """Returns the number of the packing."""
    if form.kind == "fp4":
        return STREAM_PACKINGS[form.scale_bytes, lead]
    saved.settings.update({name: getattr(form, field) for field, name in INT4_NAMES.items()}, lead=lead)
    return INT4_STREAM_PACKING


def _take_format(saved: Saved) -> tuple[WeightFormat, int]:
    """Returns the format of the units, and the channels of the lead."""
    if (packing := saved.settings["packing"]) == INT4_STREAM_PACKING:
        fields = {field: saved.settings[name] for field, name in INT4_NAMES.items()}
        return WeightFormat(kind="int4", **fields), saved.settings["lead"]
    ((scale_bytes, lead),) = (sizes for sizes, number in STREAM_PACKINGS.items() if number == packing)
    return WeightFormat(scale_bytes), lead


def put_experts(saved: Saved, experts: PreparedExperts) -> None:
    names, packing = PLANAR_NAMES, PLANAR_PACKING
    if isinstance(experts, StreamExperts):
        names, packing = STREAM_NAMES, _put_format(saved, experts.form, experts.lead)
        saved.settings["padded_inner"] = experts.inner
    names = names | {
        field: name for field, name in OPTIONAL_NAMES.items() if getattr(experts.down, field, None) is not None
    }
    saved.put("gate_up", experts.gate_up, names)
    saved.put("down", experts.down, names)
    saved.tensors["post_norm.gain"] = experts.norm.gain
    saved.settings.update(packing=packing, post_norm_width=experts.norm.width, swiglu=experts.activation._asdict())


def take_experts(saved: Saved) -> PreparedExperts:
    norm = PostNorm(saved.tensors["post_norm.gain"], saved.settings["post_norm_width"])
    activation = Activation(**saved.settings.get("swiglu", {}))
    terms = {field: name for field, name in OPTIONAL_NAMES.items() if f"down.{name}" in saved.tensors}
    if saved.settings["packing"] == PLANAR_PACKING:
        gate_up, down = (PlanarMatrices(**saved.fields(name, PLANAR_NAMES | terms)) for name in ("gate_up", "down"))
        return PlanarExperts(gate_up, down, norm, activation)
    form, lead = _take_format(saved)
    first, second = (StreamMatrices(**saved.fields(name, STREAM_NAMES | terms)) for name in ("gate_up", "down"))
    return StreamExperts(first, second, norm, saved.settings["padded_inner"], form, activation, lead)


def put_layer(saved: Saved, layer: LayerWeights) -> None:
    for field, name in MATRIX_NAMES.items():
        put_matrix(saved, name, getattr(layer, field))
    for field, name in BLOCK_NAMES.items():
        saved.put(name, getattr(layer, field), BOUNDARY_NAMES)
    saved.put("routing", layer.routing, ROUTING_NAMES)
    put_experts(saved, layer.experts)
    saved.settings.update(top_k=layer.top_k, unpooler_slices=layer.unpooler_slices)


def take_layer(saved: Saved) -> LayerWeights:
    fields: dict[str, Any] = {field: take_matrix(saved, name) for field, name in MATRIX_NAMES.items()}
    fields |= {field: Boundary(**saved.fields(name, BOUNDARY_NAMES)) for field, name in BLOCK_NAMES.items()}
    return LayerWeights(
        **fields,
        routing=Routing(**saved.fields("routing", ROUTING_NAMES)),
        experts=take_experts(saved),
        top_k=saved.settings["top_k"],
        unpooler_slices=saved.settings["unpooler_slices"],
    )
