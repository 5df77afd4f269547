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
MOST_REPLAYS = 4096  # of one thread
FORM = operator.attrgetter("shape", "dtype", "requires_grad")
NBYTES = operator.attrgetter("nbytes")
STRIDE, GET_DEVICE = Tensor.stride, Tensor.get_device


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


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.replays: dict[Hashable, Callable[[list[int]], Any] | None] = {}  # None for a call that has no replay
        self.seen: set[Hashable] = set()
        self.identity = (ctypes.c_uint64 * 2)()  # of the context, and of the stream
        self.pointers = ctypes.byref(self.identity), ctypes.byref(self.identity, 8)

    def identify(self, stream: int) -> bytes:
        """A stream's handle is not enough: the default stream has the same in every context, and handles are reused."""
        driver, (context, stream_id) = cuda_driver(), self.pointers
        driver.cuCtxGetCurrent(context)
        driver.cuStreamGetId(ctypes.c_void_p(stream), stream_id)
        return bytes(self.identity)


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


def _is_plain_eager_call(device: int) -> bool:
    """Whether it is on the current GPU, and nothing is tracing or capturing it."""
    return (
        not (torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active())
        and not torch._C._is_tracing()
        and device >= 0
        and device == torch._C._cuda_getDevice()
        and not torch._C._cuda_isCurrentStreamCapturing()
    )


def _replay_of(call: Recording, result: Any, stream: int) -> Callable[[list[int]], Any]:
    replay = Replay(call, stream)
    return (lambda addresses: replay(addresses)[0]) if isinstance(result, Tensor) else replay


def _record(function: Callable[..., Any], args: Any, kwargs: Any, key: Hashable, stream: int) -> Any:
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
    _STATE.replays[key] = _replay_of(call, result, stream) if has_replay else None
    return result


def _call(function: Callable[..., Any], operation: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    values = (*args, *kwargs.values()) if kwargs else args
    if not (places := _places_among(types := tuple(map(type, values)))):
        return operation(*args, **kwargs)
    tensors = places.tensors(values)
    weights: list[Tensor] = functools.reduce(operator.add, places.lists(values), [])
    try:
        if is_plain := _is_plain_eager_call(device := tensors[0].get_device()):
            stream = torch._C._cuda_getCurrentRawStream(device)
            addresses = [*map(DATA_PTR, tensors), *map(DATA_PTR, weights)]
            alignment = math.gcd(16, *addresses) == 16 or tuple(address % 16 == 0 for address in addresses)
            forms = *map(FORM, tensors), *map(STRIDE, tensors), *map(GET_DEVICE, (*tensors, *weights[:1]))
            settings = function, types, *kwargs, *places.settings(values), *map(NBYTES, weights)
            key = settings, forms, alignment, torch.is_grad_enabled(), _STATE.identify(stream)
            replay = _STATE.replays.get(key)
    except (TypeError, RuntimeError):  # an argument of the wrong kind, which the checks will name
        is_plain = False
    if is_plain and replay:
        return replay(addresses)
    if not is_plain or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return operation(*args, **kwargs)
    if key in _STATE.seen and key not in _STATE.replays:
        return _record(function, args, kwargs, key, stream)
    if len(_STATE.seen) >= MOST_REPLAYS:
        _STATE.seen.clear()
        _STATE.replays.clear()
    _STATE.seen.add(key)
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
