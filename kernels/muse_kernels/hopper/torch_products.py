"""A product that a call leaves to cuBLAS, made again in that call's replay."""

import ctypes
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# Each writes to memory that it is given, and autocast leaves it alone.
REPLAYED_PRODUCTS = torch.ops.aten.mm.out, torch.ops.aten.addmm.out, torch.ops.aten.addmm_.default


class TorchProduct(NamedTuple):
    earlier_launches: int  # of the library's own kernels, in the same call
    function: Any
    arguments: tuple[Any, dict[str, Any]]

    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, torch.Tensor)]


def _tensor_at(address: int, form: torch.Tensor, device: torch.device) -> torch.Tensor:
    """It does not own its memory, and has the dtype, shape and strides of `form`."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, form.untyped_storage().nbytes())
    return torch.empty(0, dtype=form.dtype, device=device).set_(storage, 0, form.shape, form.stride())


class ProductReplay:
    def __init__(self, product: TorchProduct, values: ctypes.Array[ctypes.c_int64], slots: list[int]) -> None:
        """Before each call, those slots of `values` get the addresses of the product's tensors."""
        self.function, self.values, self.slots, self.device = (
            product.function,
            values,
            slots,
            product.tensors()[0].device,
        )
        self.forms = tree_map_only(
            torch.Tensor,
            lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"),
            product.arguments,
        )
        self.addresses: list[int] = []

    def __call__(self) -> None:
        """Torch's allocator mostly gives the same addresses again, and then the last call's tensors serve."""
        if (addresses := [self.values[slot] for slot in self.slots]) != self.addresses:
            left = iter(addresses)
            with torch.inference_mode(False):  # or only a call in that mode could write to them
                self.args, self.kwargs = tree_map_only(
                    torch.Tensor, lambda form: _tensor_at(next(left), form, self.device), self.forms
                )
            self.addresses = addresses
        self.function(*self.args, **self.kwargs)
