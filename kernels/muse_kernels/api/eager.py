"""The quick way of an eager call: arguments like an earlier call's need no checks and no planning, only a replay.

A call is recorded when its kind of arguments comes for the second time, by when everything is compiled and allocated.
It is replayed only if torch did nothing in it but allocate, make views, and multiply into memory that it was given.
"""

import ctypes
import functools
import math
import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from muse_kernels.hopper.driver import cuda_driver
from muse_kernels.hopper.launch import LAUNCH_LOG, KernelLaunch, logging_launches
from muse_kernels.hopper.replay import DATA_PTR, Recording, Replay, storage_id, with_own_storage
from muse_kernels.hopper.torch_products import REPLAYED_PRODUCTS, TorchProduct

Function = TypeVar("Function", bound=Callable[..., Any])
Tensor = torch.Tensor
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty")
MOST_KEYS = 4096  # of one thread
MOST_KINDS = 64  # under one key, such as a batch's with page tables of several widths
NBYTES = operator.attrgetter("nbytes")


class TorchWatcher(TorchDispatchMode):
    """Notes what torch allocates, the products that a replay can make, and the name of all else but views."""

    def __init__(self, launches: Sequence[KernelLaunch]) -> None:
        """`launches` is the log of the library's own, among which the products have their places."""
        super().__init__()
        self.launches = launches
        self.products: list[TorchProduct] = []
        self.allocated: list[Tensor] = []
        self.operations: list[str] = []

    def __torch_dispatch__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), function.overloadpacket.__name__
        if name in ALLOCATIONS:
            self.allocated.append(result)
        elif function in REPLAYED_PRODUCTS:
            self.products.append(TorchProduct(len(self.launches), function, args, kwargs or {}))
        elif not function.is_view:
            self.operations.append(name)
        return result


@dataclass(slots=True, eq=False)
class _Kind:
    """Calls that launch alike."""

    guards: list[Callable[[Tensor], bool]]  # one for each tensor among the arguments
    is_recorded: bool = False
    replay: Replay | None = None
    has_one_output: bool = False


def _guard_of(tensor: Tensor) -> Callable[[Tensor], bool]:
    """Dynamo's test for a tensor's dtype, device, shape, strides and need of a gradient, in a single call to C++.

    It also fails under another dispatch mode, tracer or transform than the present one.
    """
    guards: Any = torch._C._dynamo.guards.TensorGuards  # whose stub leaves out the tensors
    return guards(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.kinds: dict[Hashable, list[_Kind]] = {}  # the newest first, by what is quick to hash of a call
        self.identity = (ctypes.c_uint64 * 2)()  # of the context, and of the stream
        self.pointers = ctypes.byref(self.identity), ctypes.byref(self.identity, 8)

    def identify(self, stream: int) -> bytes:
        """A stream's handle is not enough: the default stream has the same in every context, and handles are reused."""
        driver, (context, stream_id) = cuda_driver(), self.pointers
        driver.cuCtxGetCurrent(context)
        driver.cuStreamGetId(ctypes.c_void_p(stream), stream_id)
        return bytes(self.identity)

    def note(self, key: Hashable, tensors: Sequence[Tensor]) -> None:
        if len(self.kinds) >= MOST_KEYS:
            self.kinds.clear()
        self.kinds[key] = [_Kind(list(map(_guard_of, tensors))), *self.kinds.get(key, [])[: MOST_KINDS - 1]]


_STATE = _ThreadState()


class _Places(NamedTuple):
    """Functions that pick some of a call's arguments."""

    tensors: Callable[[Sequence[Any]], tuple[Tensor, ...]]
    lists: Callable[[Sequence[Any]], tuple[list[Tensor], ...]]
    settings: Callable[[Sequence[Any]], tuple[Any, ...]]


def _picker(places: list[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


@functools.cache
def _places_among(types: tuple[type, ...]) -> _Places | None:
    """None if there is no tensor, or one of a subclass, which may want to see each operation."""
    tensors = [place for place, kind in enumerate(types) if issubclass(kind, Tensor)]
    if not tensors or any(types[place] not in PLAIN_TYPES for place in tensors):
        return None
    lists = [place for place, kind in enumerate(types) if kind is list]
    settings = [place for place in range(len(types)) if place not in tensors + lists]
    return _Places(_picker(tensors), _picker(lists), _picker(settings))


def _is_watched(tensors: Sequence[Tensor]) -> bool:
    """Whether autograd, a dispatch mode, a transform or a tracer wants to see the call."""
    return (
        (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _record(function: Callable[..., Any], args: Any, kwargs: Any, kind: _Kind, stream: int) -> Any:
    inputs: list[Tensor] = []
    weights: list[Tensor] = []

    def separated(value: Any, kept: list[Tensor] = inputs) -> Any:
        if isinstance(value, Tensor):
            kept.append(value := with_own_storage(value))
        return [separated(weight, weights) for weight in value] if type(value) is list else value

    args, kwargs = list(map(separated, args)), {name: separated(value) for name, value in kwargs.items()}
    with logging_launches() as launches, TorchWatcher(launches) as watcher:
        result = function(*args, **kwargs)
    outputs = (result,) if isinstance(result, Tensor) else tuple(result)
    scratch = {storage_id(tensor): tensor for tensor in watcher.allocated}
    are_whole = all(
        scratch.pop(storage_id(output), None) is not None and output.nbytes == output.untyped_storage().nbytes()
        for output in outputs
    )
    call = Recording(launches, [*inputs, *weights], outputs, list(scratch.values()), products=watcher.products)
    has_replay = are_whole and not watcher.operations and call.is_replayable()
    kind.replay = Replay(call, stream) if has_replay else None
    kind.is_recorded, kind.has_one_output = True, isinstance(result, Tensor)
    return result


def _call(function: Callable[..., Any], operation: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    values = (*args, *kwargs.values()) if kwargs else args
    if not (places := _places_among(types := tuple(map(type, values)))):
        return operation(*args, **kwargs)
    tensors = places.tensors(values)
    device = tensors[0].get_device()
    if device < 0 or device != torch._C._cuda_getDevice() or torch._C._cuda_isCurrentStreamCapturing():
        return operation(*args, **kwargs)
    stream = torch._C._cuda_getCurrentRawStream(device)
    sizes: list[int] = []
    try:
        addresses = list(map(DATA_PTR, tensors))
        for weights in places.lists(values):
            addresses += map(DATA_PTR, weights)
            sizes += weights[0].get_device(), *map(NBYTES, weights)
        alignment = math.gcd(16, *addresses) == 16 or tuple(address % 16 == 0 for address in addresses)
        settings = function, types, *kwargs, *places.settings(values), tensors[0].shape, *sizes
        key = settings, alignment, torch.is_grad_enabled(), _STATE.identify(stream)
        kinds = _STATE.kinds.get(key, ())
    except (TypeError, AttributeError, IndexError, RuntimeError):  # a wrong argument, which the checks will name
        kinds, key = (), None
    for kind in kinds:
        if all(map(operator.call, kind.guards, tensors)):
            if kind.replay:
                outputs = kind.replay(addresses)
                return outputs[0] if kind.has_one_output else outputs
            return function(*args, **kwargs) if kind.is_recorded else _record(function, args, kwargs, kind, stream)
    if key is None or _is_watched(tensors):
        return operation(*args, **kwargs)
    _STATE.note(key, tensors)
    return function(*args, **kwargs)


def replayed(function: Function, operation: Callable[..., Any] | None = None) -> Function:
    """`function` gives a new tensor or a tuple of them, and its launches depend on no tensor's values.

    A list among its arguments has a module's weights, whose shapes its other arguments fix. `operation` is the
    same function as a custom operator, which takes over under autograd, a tracer or a graph's capture.
    """
    operation = operation or function

    @functools.wraps(function)
    def eagerly(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return operation(*args, **kwargs)
        return function(*args, **kwargs) if LAUNCH_LOG.get() else _call(function, operation, args, kwargs)

    return cast(Function, eagerly)


def replayed_operator(name: str, function: Function, **options: Any) -> tuple[torch.library.CustomOpDef, Function]:
    """Registers `function` as a custom operator, and returns that and the quick way to call it.

    The operator replays too, since it is what `torch.compile`'s code calls outside a CUDA graph.
    """
    operation = torch.library.custom_op(f"muse_kernels::{name}", replayed(function), **options)
    return operation, replayed(function, operation)
