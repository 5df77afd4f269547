"""A call's launches, made again on other tensors of the same shapes, straight by the CUDA driver.

Planning a call and Triton's parsing of its arguments take hundreds of microseconds. Here all the launches of a call
point into one array of values. A replay allocates as Inductor's code does, writes its addresses once, and then makes
one call to the driver for each launch.
"""

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from muse_kernels.hopper.compile_time import rounded_up
from muse_kernels.hopper.driver import TensorMap, cuda_driver, driver_error, launch_config
from muse_kernels.hopper.launch import KernelLaunch
from muse_kernels.hopper.torch_products import ProductReplay, TorchProduct

SLOT_BYTES = 8  # of a value. A narrower parameter reads its first bytes, which are the low ones.
SCRATCH_ALIGNMENT = 512  # as torch's own
DATA_PTR = torch.Tensor.data_ptr


class Recording(NamedTuple):
    """One call. No two of its tensors share a storage, and any other that a kernel was given must never change."""

    launches: Sequence[KernelLaunch]
    inputs: Sequence[torch.Tensor]
    outputs: Sequence[torch.Tensor]  # each has all of its storage
    scratch: Sequence[torch.Tensor]
    scalars: Sequence[float] = ()  # Each replay gives these anew. They are recognised by identity.
    products: Sequence[TorchProduct] = ()

    def is_replayable(self) -> bool:
        """Returns false if a launch was skipped, or needs memory from Triton, as it may under a profiler."""
        compiled = [launch.compiled for launch in self.launches]
        return all(k and not (k.metadata.global_scratch_size or k.metadata.profile_scratch_size) for k in compiled)


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def with_own_storage(tensor: torch.Tensor) -> torch.Tensor:
    """Wraps the same memory in a new storage. A caller's tensors may share a storage in one call and not the next."""
    storage = tensor.untyped_storage()[:]
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _run_time_arguments(kinds: Any, values: Any) -> Iterator[Any]:
    """Yields the kernel's parameters, flattened as Triton flattens its arguments."""
    if isinstance(kinds, tuple):
        for kind, value in zip(kinds, values, strict=True):
            yield from _run_time_arguments(kind, value)
    elif kinds.startswith("tensordesc"):
        yield from (values, *values.shape, *values.strides)
    elif kinds != "constexpr":
        yield values


def _kernel_parameters(launch: KernelLaunch) -> list[Any]:
    """Triton adds two pointers to scratch memory of its own."""
    return [*_run_time_arguments(tuple(launch.compiled.src.signature.values()), launch.arguments), 0, 0]


class Replay:
    """Launches a recorded call again. It serves one stream and one thread.

    Its values are the addresses of the inputs, the outputs and the scratch memory, then addresses that lie at an offset
    from those, then the scalars, and last the constants.
    """

    def __init__(self, call: Recording, stream: int) -> None:
        parameters = [_kernel_parameters(launch) for launch in call.launches]
        tensors = [getattr(value, "base", value) for values in parameters for value in values]
        tensors += [tensor for product in call.products for tensor in product.tensors()]
        used = {storage_id(tensor) for tensor in tensors if isinstance(tensor, torch.Tensor)}
        call = call._replace(scratch=[buffer for buffer in call.scratch if storage_id(buffer) in used])
        self.outputs = [(tuple(output.shape), output.stride(), output.dtype) for output in call.outputs]
        sizes = [rounded_up(buffer.untyped_storage().nbytes(), SCRATCH_ALIGNMENT) for buffer in call.scratch]
        *starts, self.scratch_bytes = itertools.accumulate(sizes, initial=0)
        bases = [*call.inputs, *call.outputs]
        # A storage -> its base's number, and the address that stood for that base in the recording.
        origins = {storage_id(tensor): (number, tensor.data_ptr()) for number, tensor in enumerate(bases)}
        origins |= {storage_id(b): (len(bases), b.data_ptr() - at) for b, at in zip(call.scratch, starts, strict=True)}

        places = {}  # for each tensor that moves, its base's number and its offset from that base
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and (origin := origins.get(storage_id(tensor))):
                places[id(tensor)] = origin[0], tensor.data_ptr() - origin[1]
        self.offsets = list({place for place in places.values() if place[1]})
        moving = [*((number, 0) for number in range(len(bases) + bool(self.scratch_bytes))), *self.offsets]
        self.pack = struct.Struct("Q" * len(moving) + "f4x" * len(call.scalars)).pack_into
        self.values = (ctypes.c_int64 * (len(moving) + len(call.scalars) + len(tensors)))()
        self.tensor_maps: list[tuple[TensorMap, int]] = []  # each with the slot of its matrix's address
        self.held: list[Any] = [launch.compiled for launch in call.launches]  # all that the addresses here point into
        slots = {key: moving.index(place) for key, place in places.items() if place in moving}
        slots |= {id(scalar): len(moving) + number for number, scalar in enumerate(call.scalars)}
        free_slots = itertools.count(len(moving) + len(call.scalars))

        self.steps: list[Callable[[], int | None]] = []  # each gives the driver's error, if there is one
        for launch, values in zip(call.launches, parameters, strict=True):
            pointers = [self._pointer_to(value, slots, free_slots) for value in values]
            self.held.append(config := launch_config(launch, stream))
            handles = ctypes.c_void_p(config.getPtr()), ctypes.c_void_p(launch.compiled.function)
            array = (ctypes.c_void_p * len(values))(*pointers)
            self.steps.append(functools.partial(cuda_driver().cuLaunchKernelEx, *handles, array, None))
        for product in reversed(call.products):
            product_slots = [self._slot_of(tensor, slots, free_slots) for tensor in product.tensors()]
            self.steps.insert(product.earlier_launches, ProductReplay(product, self.values, product_slots))

    def _slot_of(self, value: Any, slots: dict[int, int], free_slots: Iterator[int]) -> int:
        if id(value) in slots:
            return slots[id(value)]
        slot = next(free_slots)
        if isinstance(value, float):
            struct.pack_into("f", self.values, SLOT_BYTES * slot, value)
        elif isinstance(value, torch.Tensor):
            self.values[slot] = value.data_ptr()
            self.held.append(value)
        else:
            self.values[slot] = value
        return slot

    def _pointer_to(self, value: Any, slots: dict[int, int], free_slots: Iterator[int]) -> int | None:
        if not hasattr(value, "block_shape"):
            return ctypes.addressof(self.values) + SLOT_BYTES * self._slot_of(value, slots, free_slots)
        self.tensor_maps.append((tensor_map := TensorMap(value), self._slot_of(value.base, slots, free_slots)))
        return tensor_map.pointer.value

    def __call__(self, addresses: list[int], scalars: Sequence[float] = ()) -> tuple[torch.Tensor, ...]:
        """Launches on the inputs at `addresses`, and returns the outputs. It appends to that list."""
        allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
        outputs = tuple(itertools.starmap(allocate, self.outputs))
        addresses += map(DATA_PTR, outputs)
        if self.scratch_bytes:
            addresses.append((scratch := allocate((self.scratch_bytes,), (1,), torch.uint8)).data_ptr())  # noqa: F841
        if self.offsets:
            addresses += [addresses[base] + offset for base, offset in self.offsets]
        self.pack(self.values, 0, *addresses, *scalars)
        for tensor_map, slot in self.tensor_maps:
            tensor_map.move_to(self.values[slot])
        for step in self.steps:
            if error := step():
                raise driver_error("cuLaunchKernelEx", error)
        return outputs
