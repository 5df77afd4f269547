"""A server's BF16 matrices."""

import torch

from muse_kernels.api.checks import aligned
from muse_kernels.api.eager import replayed
from muse_kernels.api.linear import with_shape
from muse_kernels.api.prepared import flattened, unpacked
from muse_kernels.api.streams import launching_on
from muse_kernels.projections.heuristics import is_packed_shape, prefers_rows_alone
from muse_kernels.projections.linear import prepare_linear
from muse_kernels.projections.packed import has_rows, packed_linear, without_rows


def is_tuned_for_small_batches(n: int, k: int) -> bool:
    """Whether a BF16 `[n, k]` matrix has a tuned kernel for a few tokens. Larger batches may want `keep_rows`."""
    return is_packed_shape(n, k, 1)


def is_tuned_for_all_decoding(n: int, k: int) -> bool:
    """Whether a BF16 `[n, k]` matrix has a tuned kernel for every batch that decodes, even without its rows."""
    return is_packed_shape(n, k, 1) and not prefers_rows_alone(n, k, 1)


@replayed
def _served_product(
    x: torch.Tensor, bias: torch.Tensor | None, weights: list[torch.Tensor], layout: str
) -> torch.Tensor:
    """The weights are arguments, so that all the layers share the replay of a batch whose size is new."""
    with launching_on(x.device):
        return packed_linear(x, with_shape(unpacked(weights, layout)["weight"])._replace(bias=bias))


class ServedMatrix:
    """A contiguous BF16 `weight [n, k]`, packed without loss. `keep_rows` holds the original too, for large batches."""

    def __init__(self, weight: torch.Tensor, *, keep_rows: bool = False) -> None:
        self.shape = weight.shape
        prepared = prepare_linear(weight)
        self.prepared = prepared if keep_rows else without_rows(prepared)
        rows = self.prepared.rows if has_rows(self.prepared) else self.prepared.rows[..., :0]
        self.flattened = flattened(weight=self.prepared._replace(rows=rows))

    @property
    def stand_in(self) -> torch.Tensor:
        """`[n, k]`, to put in the original's place. Unless the rows are kept, it is one NaN with strides of zero."""
        return self.prepared.rows[:, 0]

    @property
    def awaits_earlier_kernels(self) -> bool:
        """Whether a product lets the next kernel start only once all the kernels before it have finished."""
        return not has_rows(self.prepared)

    def __call__(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """BF16 `x [..., k]` and `bias [n]`, with any strides -> `x @ weight.T + bias`."""
        bias = None if bias is None else aligned(bias.to(x.dtype))
        out = _served_product(aligned(x.reshape(-1, x.shape[-1])), bias, *self.flattened)
        return out.view(*x.shape[:-1], -1)
