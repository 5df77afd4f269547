"""Which experts the tuned kernels serve, and their weights as those kernels hold them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from muse_kernels.hopper.chunks import chunks
from muse_kernels.hopper.compile_time import rounded_up
from muse_kernels.moe.formats.dispatch import format_for, pack_n_tiles
from muse_kernels.moe.layout import LEAD_CHANNELS, UNIT_K, StreamMatrices, WeightFormat, without_lead
from muse_kernels.moe.padding import padded_experts
from muse_kernels.moe.problem import (
    PLAIN_ACTIVATION,
    Activation,
    Matrices,
    PostNorm,
    Widths,
    rows_per_channel,
    some_experts,
)

HIDDEN_STEP, LEAST_STREAM_HIDDEN, MOST_STREAM_WIDTH = 64, 256, 32768
MOST_STREAM_TOP_K, MOST_STREAM_EXPERTS = 16, 1024
UP_ROWS_STEP = 256  # the rows of the widest item
MOST_INNER_WITH_LEAD = 1280  # Above this, 64 channels of padding are under 5%.


class StreamExperts(NamedTuple):
    gate_up: StreamMatrices
    down: StreamMatrices
    norm: PostNorm
    inner: int  # with its padding
    form: WeightFormat
    activation: Activation = PLAIN_ACTIVATION
    lead: int = 0  # the first channels of that width, which are padding and are not stored

    @property
    def up_rows(self) -> int:
        return rows_per_channel(self.activation.kind) * self.inner

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the activations and the output."""
        return torch.float16 if self.form.element == "f16" else torch.bfloat16


def stream_widths(hidden: int, inner: int, activation: Activation = PLAIN_ACTIVATION) -> Widths:
    """Returns the widths that the matrices must be padded to."""
    hidden = max(rounded_up(hidden, HIDDEN_STEP), LEAST_STREAM_HIDDEN)
    padded_inner = rounded_up(inner, UP_ROWS_STEP // rows_per_channel(activation.kind))
    has_lead = inner + LEAD_CHANNELS.value <= padded_inner <= MOST_INNER_WITH_LEAD
    return Widths(rounded_up(hidden, UNIT_K.value), padded_inner, hidden, LEAD_CHANNELS.value * has_lead)


def is_stream_shape(experts: int, hidden: int, inner: int, top_k: int) -> bool:
    return max(hidden, inner) <= MOST_STREAM_WIDTH and experts <= MOST_STREAM_EXPERTS and top_k <= MOST_STREAM_TOP_K


def _quad_order(rows: int, halves: int, device: torch.device) -> torch.Tensor:
    """Orders a matrix's rows so that a lane can store whole words.

    A lane owns rows g and g + 8 of both strips. They are made two adjacent channels' gate and up rows, or four adjacent
    channels where there is no second half.
    """
    channels = torch.arange(rows // halves, device=device).view(-1, 8, 4 // halves).transpose(1, 2)
    return torch.stack([channels + half * rows // halves for half in range(halves)], dim=2).flatten()


def _pack_some(gate_up: Matrices, down: Matrices, widths: Widths, form: WeightFormat) -> list[StreamMatrices]:
    gate_up, down = padded_experts(gate_up, down, widths, form.group)
    halves = gate_up.codes.shape[1] // widths.inner
    device = down.codes.device
    first = pack_n_tiles(gate_up, _quad_order(halves * widths.inner, halves, device), form)
    second = pack_n_tiles(down, _quad_order(widths.outputs, 1, device), form)
    return without_lead(first, second, halves) if widths.lead else [first, second]


def _room_for(experts: int, like: StreamMatrices) -> StreamMatrices:
    return StreamMatrices._make(None if part is None else part.new_empty(experts, *part.shape[1:]) for part in like)


def prepare_stream_experts(
    gate_up: Matrices, down: Matrices, norm: PostNorm, activation: Activation = PLAIN_ACTIVATION
) -> StreamExperts | None:
    """Repacks the experts, a few at a time. Returns None for scales that these kernels do not serve."""
    experts, hidden, half_inner = down.codes.shape
    widths = stream_widths(hidden, 2 * half_inner, activation)
    if not (form := format_for(gate_up, down, widths.lead)):
        return None
    whole: list[StreamMatrices] = []
    for chunk in chunks(experts, gate_up.codes[0].nbytes):
        packed = _pack_some(some_experts(gate_up, chunk), some_experts(down, chunk), widths, form)
        if not whole:  # the first chunk shows the shapes
            whole = [_room_for(experts, like=matrices) for matrices in packed]
        for target, source in zip((*whole[0], *whole[1]), (*packed[0], *packed[1]), strict=True):
            if target is not None and source is not None:
                target[chunk] = source
    norm = norm._replace(gain=F.pad(norm.gain, (0, widths.outputs - hidden)))
    return StreamExperts(whole[0], whole[1], norm, widths.inner, form, activation, widths.lead)
