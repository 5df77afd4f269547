"""The inputs."""

import torch

from kernelproof.plugin.board import Work
from kernelproof.plugin.problem import Data, Draws
from kernelproof.shipped.paged_sparse_gqa import cases, starter
from kernelproof.shipped.pipelines.board import Params
from kernelproof.shipped.pipelines.problem import Pipeline, between

MOST_REQUESTS, LONGEST = 8, 4096
DISTINCT_INDICES = 16


def _indices(draws: Draws, params: Params, lengths: torch.Tensor) -> torch.Tensor:
    """`lengths` is a column, with that of each query's request."""
    shape, block, kind = (params["queries"], params["entries"]), params["block"], params.get("indices")
    if kind == "last":
        return lengths - torch.arange(shape[1], 0, -1, device=lengths.device)
    indices, lot = draws.integers(0, 2**30, *shape) % lengths, draws.uniform(*shape)
    past = lengths + draws.integers(0, 2 * block, *shape)
    indices = indices.where(lot >= 0.1, past).where(lot >= 0.05, -1)
    if kind == "one page":
        page = draws.integers(0, 2**30, shape[0], 1) % (lengths // block)
        return indices.where(draws.uniform(*shape) >= 0.8, page * block + draws.integers(0, block, *shape))
    if kind == "repeated":
        return indices.gather(1, draws.integers(0, DISTINCT_INDICES, *shape))
    if kind == "scarce":
        indices = indices.where(draws.uniform(*shape) >= 0.5, -1)
        indices[-1] = -1
    return indices


class SparseAttention(Pipeline):
    reference = staticmethod(starter.kernel_fn)
    outputs = ("output", "counts")
    activations = ("q",)

    def inputs(self, draws: Draws, params: Params) -> Data:
        queries, dim, kv_heads, block = (params[size] for size in ("queries", "dim", "kv_heads", "block"))
        requests, longest = min(queries, MOST_REQUESTS), params.get("longest", LONGEST)
        is_scarce, pool = params.get("indices") == "scarce", requests * longest // block
        lengths, request = draws.integers(longest // 8, longest + 1, requests), draws.integers(0, requests, queries)
        valid = draws.uniform(queries) >= 1 / 8
        valid[[0, -1 if is_scarce else 0]] = True
        tables = {
            "indices": _indices(draws, params, lengths[request, None]),
            "request": request,
            "page_table": draws.permutation(pool).view(requests, -1),
            "valid": valid,
            "lengths": lengths,
        }
        data: Data = {name: table.int() for name, table in tables.items()}
        for name in "kv":
            data[name] = draws.normal(pool, block, kv_heads, dim).to(torch.float8_e4m3fn).view(torch.uint8)
            data[f"{name}_scale"] = (
                2 ** between(draws, -3, 1, pool, kv_heads) if is_scarce else between(draws, 0.5, 1.5, pool, kv_heads)
            )
        return data | {
            "q": draws.normal(queries, params["q_heads"], dim).bfloat16(),
            "block": block,
            "scale": dim**-0.5,
        }

    def work(self, data: Data, params: Params) -> Work:
        takes_part = starter.entries_taking_part(data)
        rows = (data["indices"] * MOST_REQUESTS + data["request"][:, None])[takes_part]
        return cases.work(params, len(rows), len(rows.unique()))


PROBLEM = SparseAttention
