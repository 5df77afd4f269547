"""Times the kernels at the sizes of two other open models, with random weights, on a cold L2. Needs a Hopper GPU."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from kernelproof.boards.nvfp4 import random_weights
from kernelproof.judge.protocols.replay import Captured, ColdTimer
from muse_kernels import KVCache, Linear, Nvfp4Experts, Nvfp4Weight, PagedAttention

BATCHES, CONTEXT, LOCAL_EXPERTS, REPLAYS = (1, 16, 32), 8192, 32, 30


class Model(NamedTuple):
    hidden: int
    q_heads: int
    kv_heads: int
    head_dim: int
    inner: int
    experts: int
    top_k: int


MODELS = {"gpt-oss-120b": Model(2880, 64, 8, 64, 2880, 128, 4), "Qwen3-30B-A3B": Model(2048, 32, 4, 128, 768, 128, 8)}


def microseconds(call: Callable[[], object]) -> float:
    captured = Captured(call)
    return (statistics.median(TIMER.replay_ns(captured) for _ in range(REPLAYS)) - TIMER.overhead().overhead_ns) / 1000


def with_bandwidth(call: Callable[[], object], size: float) -> str:
    """The time includes zeroing the scratch memory, which a model's graph does once for all its layers."""
    time = microseconds(call)
    return f"{time:.1f} us, {size / time / 1e6:.2f} TB/s"


def linear_cells(n: int, k: int) -> list[str]:
    weight = (torch.randn(n, k, device="cuda") / k**0.5).bfloat16()
    layer, cells = Linear(weight), []
    for x in (torch.randn(batch, k, device="cuda").bfloat16() for batch in BATCHES):
        ours, cublas = microseconds(partial(layer, x)), microseconds(partial(F.linear, x, weight))
        cells.append(f"{ours:.1f} us, {cublas / ours:.2f}x cuBLAS")
    return cells


def experts_cells(model: Model) -> list[str]:
    """Tokens are routed evenly over the GPUs, and within this one at random."""
    generator = torch.Generator("cuda").manual_seed(0)
    shapes = (LOCAL_EXPERTS, 2 * model.inner, model.hidden), (LOCAL_EXPERTS, model.hidden, model.inner)
    gate_up, down = (Nvfp4Weight(*random_weights(shape, generator)) for shape in shapes)
    experts, cells = Nvfp4Experts(gate_up=gate_up, down=down), []
    for batch in BATCHES:
        weights, ids = torch.rand(batch, LOCAL_EXPERTS, device="cuda", generator=generator).topk(model.top_k)
        ids[:, model.top_k * LOCAL_EXPERTS // model.experts :] += LOCAL_EXPERTS
        size = len(ids[ids < LOCAL_EXPERTS].unique()) * 3 * model.hidden * model.inner * 9 / 16
        x = torch.randn(batch, model.hidden, device="cuda").bfloat16()
        cells.append(with_bandwidth(partial(experts, x, ids.int(), weights), size))
    return cells


def attention_cells(model: Model) -> list[str]:
    attention, cells = PagedAttention(q_heads=model.q_heads, kv_heads=model.kv_heads, head_dim=model.head_dim), []
    for batch in BATCHES:
        k, v = torch.randn(2, batch * CONTEXT, 1, model.kv_heads, model.head_dim, device="cuda").to(torch.float8_e4m3fn)
        cache, table = (
            KVCache(k, v, *torch.ones(2, device="cuda")),
            torch.randperm(len(k), device="cuda").view(batch, -1),
        )
        lengths = torch.full((batch,), CONTEXT - 1, dtype=torch.int32, device="cuda")
        qkv = torch.randn(batch, 1, 2 * (model.q_heads + model.kv_heads) * model.head_dim, device="cuda").bfloat16()
        call = partial(attention, qkv, cache, page_table=table.int(), lengths=lengths, slots=table[:, -1].contiguous())
        cells.append(with_bandwidth(call, 2 * k.numel()))
    return cells


TIMER = ColdTimer()
print("| Model | Operation |", *(f"Batch {batch} |" for batch in BATCHES))
print("| --- | --- |" + " --: |" * len(BATCHES))
for name, model in MODELS.items():
    q_width, kv_width = model.q_heads * model.head_dim, model.kv_heads * model.head_dim
    rows = {
        f"QKV, {q_width + 2 * kv_width} x {model.hidden}": linear_cells(q_width + 2 * kv_width, model.hidden),
        f"Output, {model.hidden} x {q_width}": linear_cells(model.hidden, q_width),
        f"Experts, {model.hidden} x {model.inner}": experts_cells(model),
        f"Attention, {model.q_heads} / {model.kv_heads} heads of {model.head_dim}": attention_cells(model),
    }
    for operation, cells in rows.items():
        print(f"| {name} | {operation} | {' | '.join(cells)} |", flush=True)
