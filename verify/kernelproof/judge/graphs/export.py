"""The part in the submission's runner: it describes the graph that it has captured, and hands over what that uses."""

import ctypes
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any, get_args

import torch
from torch.utils._pytree import tree_map_only

from kernelproof.errors import InputError
from kernelproof.judge import driver
from kernelproof.judge.graphs import description as parts
from kernelproof.judge.graphs.cubins import Cubins, variables_in
from kernelproof.judge.graphs.description import GPU_MEMORY, Description, Span
from kernelproof.judge.graphs.edges import edges_of
from kernelproof.judge.link.tensors import Node, Place, described
from kernelproof.judge.protocols.replay import Captured
from kernelproof.judge.runner.state import Runner

PARAMETER_BUFFER = 1  # the key in a launch's `extra` that its parameters follow
MOST_PARAMETERS = 32_764  # each has at least a byte


def _parameters(launch: Any) -> bytes:
    """A launch has a pointer to each parameter, or one buffer with all of them."""
    answers = (driver.bindings().cuFuncGetParamInfo(launch.func, index) for index in range(MOST_PARAMETERS))
    layout = [(offset, size) for _, offset, size in itertools.takewhile(lambda answer: not answer[0], answers)]
    total = max((offset + size for offset, size in layout), default=0)
    if total and not launch.kernelParams:
        extra = ctypes.cast(launch.extra, ctypes.POINTER(ctypes.c_size_t))
        return ctypes.string_at(
            next(extra[n + 1] for n in itertools.count(0, 2) if extra[n] == PARAMETER_BUFFER), total
        )
    buffer = bytearray(total)
    for index, (offset, size) in enumerate(layout):
        pointer = ctypes.cast(launch.kernelParams, ctypes.POINTER(ctypes.c_void_p))[index]
        buffer[offset : offset + size] = ctypes.string_at(pointer, size)
    return bytes(buffer)


def _launch_attributes(node: Any) -> dict[parts.LaunchAttribute, bytes]:
    """An older driver knows only some of them."""
    found = {}
    for name in get_args(parts.LaunchAttribute):
        status, value = driver.bindings().cuGraphKernelNodeGetAttribute(node, driver.launch_attribute(name))
        if not status:
            found[name] = ctypes.string_at(value.getPtr(), parts.LAUNCH_ATTRIBUTE_BYTES)
    return found


class Exporter:
    """It describes one graph, and notes the memory and the cubins that it comes across."""

    def __init__(self, cubins: Cubins) -> None:
        self.cubins = cubins
        self.modules: dict[int, Any] = {}  # by their cubins' numbers
        # A kernel may follow pointers that it finds in memory, so all of torch's counts.
        segments = torch.cuda.memory_snapshot() if torch.cuda.get_allocator_backend() == "native" else []
        self.allocations = {Span(segment["address"], segment["total_size"]) for segment in segments}
        self.temporaries: list[Span] = []

    def _note_pointer(self, address: int) -> bool:
        """Says whether it points into memory that CUDA knows."""
        if any(span.address <= address < span.end for span in itertools.chain(self.allocations, self.temporaries)):
            return True
        status, start, size = driver.bindings().cuMemGetAddressRange(address)
        if not status:
            self.allocations.add(Span(int(start), size))
        return not status

    def _kernel(self, node: Any) -> parts.Kernel:
        launch = driver.call("cuGraphKernelNodeGetParams", node)
        module, name = driver.call("cuFuncGetModule", launch.func), driver.call("cuFuncGetName", launch.func)
        if (cubin := self.cubins.numbers.get(int(module))) is None:
            raise InputError(f"the judge did not see the machine code of `{name.decode()}` being loaded")
        self.modules[cubin] = module
        parameters = _parameters(launch)
        for word in set(struct.unpack_from(f"{len(parameters) // 8}Q", parameters)):  # a TMA descriptor's too
            self._note_pointer(word)
        configs = self.cubins.cache_configs
        return parts.Kernel(
            cubin=cubin,
            name=name.decode(),
            grid=(launch.gridDimX, launch.gridDimY, launch.gridDimZ),
            block=(launch.blockDimX, launch.blockDimY, launch.blockDimZ),
            shared_bytes=launch.sharedMemBytes,
            parameters=parameters,
            cache_config=configs.get(int(launch.func), configs.get(int(launch.kern))),
            function_attributes={
                name: driver.call("cuFuncGetAttribute", driver.function_attribute(name), launch.func)
                for name in get_args(parts.FunctionAttribute)
            },
            launch_attributes=_launch_attributes(node),
        )

    def _copy(self, node: Any) -> parts.Copy:
        copy = driver.call("cuGraphMemcpyNodeGetParams", node)
        source, destination = int(copy.srcDevice) or copy.srcHost, int(copy.dstDevice) or copy.dstHost
        if not (self._note_pointer(source) and self._note_pointer(destination)):
            raise NotImplementedError("its graph copies memory that is neither on the GPU nor pinned")
        fields = [getattr(copy, field) for field in parts.COPY_FIELDS]
        return parts.Copy(source=source, destination=destination, fields=fields)

    def _fill(self, node: Any) -> parts.Fill:
        fill = driver.call("cuGraphMemsetNodeGetParams", node)
        self._note_pointer(int(fill.dst))
        return parts.Fill(destination=int(fill.dst), fields=[getattr(fill, field) for field in parts.FILL_FIELDS])

    def _node(self, node: Any) -> parts.GraphNode:
        match kind := driver.call("cuGraphNodeGetType", node).name.removeprefix("CU_GRAPH_NODE_TYPE_"):
            case "KERNEL":
                return self._kernel(node)
            case "MEMCPY":
                return self._copy(node)
            case "MEMSET":
                return self._fill(node)
            case "GRAPH":
                return self.graph(driver.call("cuGraphChildGraphNodeGetGraph", node))
            case "MEM_ALLOC":
                allocation = driver.call("cuGraphMemAllocNodeGetParams", node)
                self.temporaries.append(Span(int(allocation.dptr), allocation.bytesize))
                return parts.Empty()
            case "EMPTY" | "MEM_FREE":
                return parts.Empty()
        raise NotImplementedError(f"its graph has a {kind} node, and the judge replays only kernels, copies and fills")

    def graph(self, graph: Any) -> parts.Graph:
        *_, count = driver.bindings().cuGraphGetNodes(graph)
        nodes = driver.call("cuGraphGetNodes", graph, count) if count else []
        return parts.Graph(nodes=list(map(self._node, nodes)), edges=edges_of(graph, nodes))

    def tensors(self, tree: Any) -> Node:
        def place(tensor: torch.Tensor) -> Place:
            self._note_pointer(tensor.data_ptr())
            return Place.of(tensor, GPU_MEMORY, tensor.data_ptr())

        with torch._C.DisableTorchFunction():  # no graph writes the host's tensors, so they have no place
            return described(tree_map_only(torch.Tensor, lambda x: x if x.is_cuda else None, tree), place)

    def variables(self) -> list[parts.Variable]:
        found = []
        for cubin, module in self.modules.items():
            for name in variables_in(self.cubins.images[cubin]):
                status, address, size = driver.bindings().cuModuleGetGlobal(module, name.encode())
                if not status:  # it knows no name for some of the compiler's own, such as an assertion's text
                    found.append(parts.Variable(cubin=cubin, name=name, span=Span(int(address), size)))
        return found


def _hand_over_bytes(runner: Runner, content: bytes) -> Any:
    """As a tensor, since a reply may be no longer than 16 MiB."""
    return runner.hand_over(torch.frombuffer(bytearray(content), dtype=torch.uint8))


def watch_cubins(runner: Runner) -> None:
    runner.kept["cubins"] = Cubins()


def capture(runner: Runner, call: Callable[[], Any], inputs: Any) -> Any:
    """Hands over the description's JSON. `inputs` are the tensors that get new values between replays."""
    runner.kept.pop("graph", None)  # first, so that its memory can be used again
    runner.kept["graph"] = captured = Captured(call)
    torch.cuda.synchronize()
    exporter = Exporter(runner.kept["cubins"])
    graph = exporter.graph(captured.graph.raw_cuda_graph())
    placed_inputs, placed_output = exporter.tensors(inputs), exporter.tensors(captured.output)
    description = Description(
        graph=graph,
        cubins=list(exporter.modules),
        allocations=sorted(exporter.allocations),
        temporaries=exporter.temporaries,
        variables=exporter.variables(),
        inputs=placed_inputs,
        output=placed_output,
    )
    return _hand_over_bytes(runner, description.model_dump_json().encode())


def cubin(runner: Runner, number: int) -> Any:
    return _hand_over_bytes(runner, runner.kept["cubins"].images[number])


def read(runner: Runner, spans: Sequence[Span], into: torch.Tensor) -> None:
    """Puts their bytes one after another."""
    starts = itertools.accumulate((span.size for span in spans), initial=into.data_ptr())
    for span, start in zip(spans, starts, strict=False):
        driver.call("cuMemcpy", start, span.address, span.size)
    torch.cuda.synchronize()
