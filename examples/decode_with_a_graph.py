"""Decodes token after token with `PagedAttention`, replaying one CUDA graph while the cache grows."""

import torch

from muse_kernels import KVCache, PagedAttention

device = "cuda" if torch.cuda.is_available() else "cpu"
REQUESTS, Q_HEADS, KV_HEADS, PAGE, PAGES_EACH, STEPS = 2, 16, 2, 2, 3, 5

attention = PagedAttention(q_heads=Q_HEADS, kv_heads=KV_HEADS, window=2048, rope_theta=500_000.0)
k, v = torch.zeros(2, REQUESTS * PAGES_EACH, PAGE, KV_HEADS, 64, device=device).to(torch.float8_e4m3fn)
cache = KVCache(k, v, k_scale=torch.ones((), device=device), v_scale=torch.ones((), device=device))
page_table = torch.randperm(len(k), device=device).int().view(REQUESTS, PAGES_EACH)
lengths = torch.zeros(REQUESTS, dtype=torch.int32, device=device)
qkv = torch.zeros(REQUESTS, 1, 2 * (Q_HEADS + KV_HEADS) * 64, dtype=torch.bfloat16, device=device)


def step() -> torch.Tensor:
    positions = lengths.long()
    slots = page_table.gather(1, positions[:, None] // PAGE)[:, 0] * PAGE + positions % PAGE
    return attention(qkv, cache, page_table=page_table, lengths=lengths, slots=slots)


out = step()  # once outside the graph, to compile
if device == "cuda":
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()

for _ in range(STEPS):
    qkv.normal_()
    if device == "cuda":
        graph.replay()
    else:
        out = step()
    lengths += 1

assert out.isfinite().all() and k.float().flatten(0, 1).any(dim=(1, 2)).sum() == REQUESTS * STEPS
print("Tokens in the cache:", lengths.tolist())
