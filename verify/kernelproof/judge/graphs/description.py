"""A CUDA graph as data. A submission's process writes it. If it is false, the replays give wrong outputs."""

from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from kernelproof.judge.link.tensors import Count, Node

GPU_MEMORY = "GPU memory"  # the block of a described tensor, whose offset is then its address

# What a program can set on a kernel's function and on one launch of it, in the driver's names. A window of
# persisting L2 is left out on purpose.
FunctionAttribute = Literal[
    "MAX_DYNAMIC_SHARED_SIZE_BYTES",
    "PREFERRED_SHARED_MEMORY_CARVEOUT",
    "NON_PORTABLE_CLUSTER_SIZE_ALLOWED",
    "CLUSTER_SCHEDULING_POLICY_PREFERENCE",
    "REQUIRED_CLUSTER_WIDTH",
    "REQUIRED_CLUSTER_HEIGHT",
    "REQUIRED_CLUSTER_DEPTH",
]
LaunchAttribute = Literal[
    "COOPERATIVE",
    "CLUSTER_DIMENSION",
    "CLUSTER_SCHEDULING_POLICY_PREFERENCE",
    "PRIORITY",
    "MEM_SYNC_DOMAIN_MAP",
    "MEM_SYNC_DOMAIN",
    "PREFERRED_SHARED_MEMORY_CARVEOUT",
]
LAUNCH_ATTRIBUTE_BYTES = 12  # of the longest of those values, a cluster's three sizes
FILL_FIELDS = "pitch", "value", "elementSize", "width", "height"
COPY_FIELDS = (
    *(f"{end}{field}" for end in ("src", "dst") for field in ("XInBytes", "Y", "Z", "Pitch", "Height")),
    *("WidthInBytes", "Height", "Depth"),
)


class Part(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class Span(NamedTuple):
    address: Count
    size: Count

    @property
    def end(self) -> int:
        return self.address + self.size


class Kernel(Part):
    kind: Literal["kernel"] = "kernel"
    cubin: Count  # its number, in the order of loading
    name: str
    grid: tuple[Count, Count, Count]
    block: tuple[Count, Count, Count]
    shared_bytes: Count
    parameters: bytes  # all of them, as the kernel sees them
    cache_config: Count | None
    function_attributes: dict[FunctionAttribute, int]
    launch_attributes: dict[
        LaunchAttribute, Annotated[bytes, Field(min_length=LAUNCH_ATTRIBUTE_BYTES, max_length=LAUNCH_ATTRIBUTE_BYTES)]
    ]


class Copy(Part):
    kind: Literal["copy"] = "copy"
    source: Count
    destination: Count
    fields: list[Count]  # in the order of `COPY_FIELDS`


class Fill(Part):
    kind: Literal["fill"] = "fill"
    destination: Count
    fields: list[Count]  # in the order of `FILL_FIELDS`


class Empty(Part):
    """It only joins other nodes."""

    kind: Literal["empty"] = "empty"


class Edge(NamedTuple):
    """The last three are those of `CUgraphEdgeData`. They let a kernel start before the one before it ends."""

    before: Count
    after: Count
    from_port: Count
    to_port: Count
    type: Count


class Graph(Part):
    kind: Literal["graph"] = "graph"
    nodes: list["GraphNode"]
    edges: list[Edge]


GraphNode = Annotated[Kernel | Copy | Fill | Empty | Graph, Field(discriminator="kind")]
Graph.model_rebuild()


class Variable(Part):
    """A `__device__` or `__constant__` variable. It has another address wherever its cubin is loaded."""

    cubin: Count
    name: str
    span: Span


class Description(Part):
    graph: Graph
    cubins: list[Count]
    allocations: list[Span]
    temporaries: list[Span]  # that the graph allocates itself, and which hold nothing between replays
    variables: list[Variable]
    inputs: Node
    output: Node

    @property
    def contents(self) -> list[Span]:
        """All the memory whose bytes move with the graph."""
        return [*self.allocations, *(variable.span for variable in self.variables)]
