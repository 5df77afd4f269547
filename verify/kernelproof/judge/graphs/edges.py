"""Reads and adds a graph's edges. It goes through ctypes, as cuda-bindings before 13.3 frees their data too early."""

import ctypes
from collections.abc import Sequence
from typing import Any

from kernelproof.judge import driver
from kernelproof.judge.graphs.description import Edge


class EdgeData(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_ubyte) for name in ("from_port", "to_port", "type")),
        ("reserved", ctypes.c_ubyte * 5),
    ]


def _call(name: str, graph: Any, *arguments: Any) -> None:
    status = getattr(ctypes.CDLL("libcuda.so.1"), name)(ctypes.c_void_p(int(graph)), *arguments)
    driver.checked(name, driver.bindings().CUresult(status))


def edges_of(graph: Any, nodes: Sequence[Any]) -> list[Edge]:
    count = ctypes.c_size_t()
    _call("cuGraphGetEdges_v2", graph, None, None, None, ctypes.byref(count))
    before, after, data = ((kind * count.value)() for kind in (ctypes.c_void_p, ctypes.c_void_p, EdgeData))
    if count.value:
        _call("cuGraphGetEdges_v2", graph, before, after, data, ctypes.byref(count))
    numbers = {int(node): number for number, node in enumerate(nodes)}
    return [
        Edge(numbers[first], numbers[second], ports.from_port, ports.to_port, ports.type)
        for first, second, ports in zip(before, after, data, strict=True)
    ]


def add_edge(graph: Any, nodes: Sequence[Any], edge: Edge) -> None:
    before, after = (ctypes.c_void_p(int(nodes[number])) for number in (edge.before, edge.after))
    pointers = map(ctypes.byref, (before, after, EdgeData(edge.from_port, edge.to_port, edge.type)))
    _call("cuGraphAddDependencies_v2", graph, *pointers, ctypes.c_size_t(1))
