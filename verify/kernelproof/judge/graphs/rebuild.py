"""The part in the replayer: it builds a graph from its description, and times it."""

import ctypes
import itertools
import struct
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from kernelproof.judge import driver
from kernelproof.judge.graphs import description as parts
from kernelproof.judge.graphs.description import GPU_MEMORY, Description, Span
from kernelproof.judge.graphs.edges import add_edge
from kernelproof.judge.graphs.mirror import Mirror
from kernelproof.judge.guards.memory import copy_into, poison
from kernelproof.judge.link import blocks
from kernelproof.judge.link.tensors import Place, rebuilt, span_bytes
from kernelproof.judge.protocols.replay import ColdTimer
from kernelproof.judge.runner.state import Runner


class Piece(NamedTuple):
    """A part of one of a description's `contents`."""

    content: int
    offset: int
    size: int


class Moves(NamedTuple):
    """The variables are the only memory that has another address here."""

    addresses: dict[Span, int]

    def address(self, old: int) -> int:
        moved = (new + old - span.address for span, new in self.addresses.items() if span.address <= old < span.end)
        return next(moved, old)

    def parameters(self, old: bytes) -> bytes:
        words = struct.Struct(f"{len(old) // 8}Q")
        return words.pack(*map(self.address, words.unpack_from(old))) + old[words.size :]


class Builder:
    def __init__(self, modules: dict[int, Any], moves: Moves) -> None:
        self.modules, self.moves = modules, moves
        self.cuda, self.context = driver.bindings(), driver.call("cuCtxGetCurrent")

    def _function(self, kernel: parts.Kernel) -> Any:
        function = driver.call("cuModuleGetFunction", self.modules[kernel.cubin], kernel.name.encode())
        for name, value in kernel.function_attributes.items():
            present = driver.call("cuFuncGetAttribute", attribute := driver.function_attribute(name), function)
            if name == "MAX_DYNAMIC_SHARED_SIZE_BYTES":  # which a launcher may have lowered again for a later launch
                value = max(value, kernel.shared_bytes, present)
            if value != present:  # one that the compiler has fixed cannot be set, even to the value that it has
                driver.call("cuFuncSetAttribute", function, attribute, value)
        if kernel.cache_config is not None:
            driver.call("cuFuncSetCacheConfig", function, self.cuda.CUfunc_cache(kernel.cache_config))
        return function

    def _add_kernel(self, graph: Any, kernel: parts.Kernel) -> Any:
        launch = self.cuda.CUDA_KERNEL_NODE_PARAMS()
        launch.func, launch.sharedMemBytes = self._function(kernel), kernel.shared_bytes
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = kernel.grid
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = kernel.block
        buffer = ctypes.create_string_buffer(self.moves.parameters(kernel.parameters))
        size = ctypes.c_size_t(len(kernel.parameters))
        extra = (ctypes.c_size_t * 5)(
            *(self.cuda.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT, ctypes.addressof(buffer)),
            *(self.cuda.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT, ctypes.addressof(size)),
            self.cuda.CU_LAUNCH_PARAM_END_AS_INT,
        )
        if kernel.parameters:
            launch.extra = ctypes.addressof(extra)
        node = driver.call("cuGraphAddKernelNode", graph, None, 0, launch)
        for name, wanted in kernel.launch_attributes.items():
            value = driver.call("cuGraphKernelNodeGetAttribute", node, attribute := driver.launch_attribute(name))
            if wanted != ctypes.string_at(value.getPtr(), len(wanted)):
                ctypes.memmove(value.getPtr(), wanted, len(wanted))
                driver.call("cuGraphKernelNodeSetAttribute", node, attribute, value)
        return node

    def _add_copy(self, graph: Any, described: parts.Copy) -> Any:
        copy = self.cuda.CUDA_MEMCPY3D()
        copy.srcMemoryType = copy.dstMemoryType = self.cuda.CUmemorytype.CU_MEMORYTYPE_DEVICE
        copy.srcDevice, copy.dstDevice = map(self.moves.address, (described.source, described.destination))
        for field, value in zip(parts.COPY_FIELDS, described.fields, strict=True):
            setattr(copy, field, value)
        return driver.call("cuGraphAddMemcpyNode", graph, None, 0, copy, self.context)

    def _add_fill(self, graph: Any, described: parts.Fill) -> Any:
        fill = self.cuda.CUDA_MEMSET_NODE_PARAMS()
        fill.dst = self.moves.address(described.destination)
        for field, value in zip(parts.FILL_FIELDS, described.fields, strict=True):
            setattr(fill, field, value)
        return driver.call("cuGraphAddMemsetNode", graph, None, 0, fill, self.context)

    def _add(self, graph: Any, node: parts.GraphNode) -> Any:
        match node:
            case parts.Kernel():
                return self._add_kernel(graph, node)
            case parts.Copy():
                return self._add_copy(graph, node)
            case parts.Fill():
                return self._add_fill(graph, node)
            case parts.Graph():
                added = driver.call("cuGraphAddChildGraphNode", graph, None, 0, child := self.graph(node))
                driver.call("cuGraphDestroy", child)
                return added
        return driver.call("cuGraphAddEmptyNode", graph, None, 0)

    def graph(self, described: parts.Graph) -> Any:
        graph = driver.call("cuGraphCreate", 0)
        nodes = [self._add(graph, node) for node in described.nodes]
        for edge in described.edges:
            add_edge(graph, nodes, edge)
        return graph


class Rebuilt:
    """A submission's graph, with its own copy of all the memory that it uses."""

    def __init__(self, description: Description, mirror: Mirror, modules: dict[int, Any]) -> None:
        self.mirror = mirror
        mirror.cover([*description.allocations, *description.temporaries])
        moves = Moves({each.span: self._address_of(each, modules[each.cubin]) for each in description.variables})
        self.addresses = [span.address for span in description.allocations]  # of the description's `contents`
        self.addresses += [moves.addresses[variable.span] for variable in description.variables]
        self.inputs, self.output = rebuilt(description.inputs, self._tensor), rebuilt(description.output, self._tensor)
        graph = Builder(modules, moves).graph(description.graph)
        # As torch instantiates the baseline's.
        flags = driver.bindings().CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY
        self.executable = driver.call("cuGraphInstantiate", graph, int(flags))
        driver.call("cuGraphDestroy", graph)
        weakref.finalize(self, driver.call, "cuGraphExecDestroy", self.executable).atexit = False

    @staticmethod
    def _address_of(variable: parts.Variable, module: Any) -> int:
        status, address, size = driver.bindings().cuModuleGetGlobal(module, variable.name.encode())
        if status or size != variable.span.size:
            raise ValueError(f"its cubin has no variable `{variable.name}` of that size")
        return int(address)

    def _tensor(self, place: Place) -> torch.Tensor:
        span = Span(place.offset, span_bytes(place.shape, place.stride, place.torch_dtype().itemsize))
        self.mirror.require_covered(span)
        return place.model_copy(update={"offset": 0}).tensor({GPU_MEMORY: blocks.gpu_bytes(*span)})

    def replay(self) -> None:
        driver.call("cuGraphLaunch", self.executable, torch.cuda.current_stream().cuda_stream)


def hold_addresses(runner: Runner) -> None:
    runner.kept["mirror"] = Mirror()


def start(runner: Runner) -> None:
    runner.kept["mirror"].open()
    runner.kept |= {"timer": ColdTimer(), "modules": {}}


def load_cubin(runner: Runner, number: int, image: bytes) -> None:
    runner.kept["modules"][number] = driver.call("cuModuleLoadData", image)


def build(runner: Runner, description: Description) -> None:
    runner.kept["graph"] = Rebuilt(description, runner.kept["mirror"], runner.kept["modules"])


def write(runner: Runner, pieces: Sequence[Piece], values: torch.Tensor) -> None:
    starts = itertools.accumulate((piece.size for piece in pieces), initial=values.data_ptr())
    for piece, start in zip(pieces, starts, strict=False):
        driver.call("cuMemcpy", runner.kept["graph"].addresses[piece.content] + piece.offset, start, piece.size)
    torch.cuda.synchronize()


def upload(runner: Runner) -> None:
    runner.kept["graph"].replay()  # the first replay uploads the graph
    torch.cuda.synchronize()


def replay(runner: Runner, values: Any) -> list[Any]:
    """Times one replay on those values of its inputs, and writes back to them whatever it has changed."""
    graph: Rebuilt = runner.kept["graph"]
    poison(graph.output)
    copy_into(graph.inputs, values)
    elapsed_ns = runner.kept["timer"].replay_ns(graph.replay)
    copy_into(values, graph.inputs)
    torch.cuda.synchronize()
    return [elapsed_ns, runner.hand_over(graph.output)]
