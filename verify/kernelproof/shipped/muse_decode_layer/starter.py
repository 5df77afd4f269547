# okc: problem=muse_decode_layer
"""One GPU's share of a whole decoder layer: attention, routing, 32 of 256 NVFP4 experts and the projections between.

`prepare(weights)` gets BF16 projections and norms, an FP32 router, and the local experts in the format that
`import nvfp4` gives. `kernel_fn(data, state)` gets the FP32 `stream [tokens, 8192]`, its BF16 norm `attn_input`, and
`local_start`, the first local expert's id. It returns the next BF16 attention input, the new FP32 stream and the
int32 ids `[tokens, 8]` of the chosen experts, in any order.

`k_cache` and `v_cache` are E4M3 `[pages, page_size, KV heads, 64]`, to be multiplied by the FP32 `k_scale` and
`v_scale`. Position t of request b is in row `page_table[b, t // page_size] * page_size + t % page_size`, and the
table has -1 past a request's end. `seq_lens` counts the cached tokens, and `cache_seqlens` the new ones too.
`positions` and `cache_loc` give each new token's position and row. The call stores the new keys and values there.

The choice of experts may differ in near-ties. Given that choice, the relative L2 error of each output may be between
0.03 and 0.15, as far as queries rounded to E4M3 need, and five times that for a token.
"""

from typing import Any

import nvfp4
import torch
import torch.nn.functional as F

LOCAL_EXPERTS = 32
Tensors = dict[str, torch.Tensor]


def rms(x: torch.Tensor, epsilon: float = 1e-5) -> torch.Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + epsilon)


def rope(x: torch.Tensor, positions: torch.Tensor, theta: float) -> torch.Tensor:
    if not theta:
        return x
    angles = positions[:, :, None, None].float() * (1 / theta ** (torch.arange(0, 64, 2, device=x.device) / 64))
    even, odd, cos, sin = x[..., 0::2], x[..., 1::2], angles.cos(), angles.sin()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2)


def store(new: torch.Tensor, cache: torch.Tensor, scale: torch.Tensor, rows: torch.Tensor) -> None:
    cache.view(torch.uint8).flatten(0, 1)[rows] = (new / scale).to(cache.dtype).view(torch.uint8).flatten(0, 1)


def fetch(cache: torch.Tensor, scale: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return cache.view(torch.uint8).flatten(0, 1)[rows].view(cache.dtype).float() * scale


def visible_keys(positions: torch.Tensor, key_positions: torch.Tensor, window: int) -> torch.Tensor:
    age = positions[:, :, None] - key_positions[:, None, :]
    return (age >= 0) & (age < window) if window else age >= 0


def attention(qkv: torch.Tensor, data: dict[str, Any]) -> torch.Tensor:
    config, table = data["config"], data["page_table"].long()
    q_heads, kv_heads, page, window = (config[key] for key in ("num_q_heads", "num_kv_heads", "page_size", "window"))
    positions = data["positions"].view(config["batch"], config["q_len"])
    q, k, v, gate = qkv.float().view(*positions.shape, -1, 64).split([q_heads, kv_heads, kv_heads, q_heads], dim=2)
    q, k = (rope(rms(x), positions, config["rope_theta"]) for x in (q, k))
    store(k, data["k_cache"], data["k_scale"], data["cache_loc"])
    store(v, data["v_cache"], data["v_scale"], data["cache_loc"])

    room = table.shape[1] * page
    first = (positions[:, :1] - window + 1).clamp_min(0) if window else 0 * positions[:, :1]
    key_positions = first + torch.arange(window + config["q_len"] - 1 if window else room, device=qkv.device)
    rows = table.gather(1, key_positions.clamp_max(room - 1) // page).clamp_min(0) * page + key_positions % page
    keys, values = (fetch(data[f"{x}_cache"], data[f"{x}_scale"], rows) for x in "kv")
    q = config["sm_scale"] * (config["qk_scale_factor"] * q).bfloat16().float().unflatten(2, (kv_heads, -1))
    scores = torch.einsum("blhgd,bwhd->bhlgw", q, keys)
    scores = scores.masked_fill(~visible_keys(positions, key_positions, window)[:, None, :, None], -torch.inf)
    attended = torch.einsum("bhlgw,bwhd->blhgd", scores.softmax(dim=-1), values)
    return (rms(attended.flatten(2, 3)) * gate.sigmoid()).flatten(2)


def dense_experts(weights: Tensors, name: str) -> torch.Tensor:
    parts = (weights[name + part][:LOCAL_EXPERTS] for part in ("", "_sf", "_gs"))
    return torch.stack([nvfp4.dequantize(*expert) for expert in zip(*parts, strict=True)])


def experts(x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor, state: Tensors) -> torch.Tensor:
    """Every local expert sees every token, and counts for those that chose it."""
    gate, up = (x.float() @ state["w13"].mT).chunk(2, dim=2)
    y = (gate * gate.sigmoid() * up) @ state["w2"].mT * (1 + state["post_norm_w"].float())
    is_chosen = ids == torch.arange(LOCAL_EXPERTS, device=x.device)[:, None, None]
    return ((is_chosen * shares).sum(dim=2, keepdim=True) * rms(y, 1e-8)).sum(dim=0)


def mix(stream: torch.Tensor, branch: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    beta = (gate / 0.3).sigmoid()
    return ((1 - beta) * (1 + beta)).clamp_min(1e-3).sqrt() * stream + beta * rms(branch, 1e-8)


def prepare(weights: Tensors) -> Tensors:
    state = {name: weight.float() for name, weight in weights.items() if not name.startswith(("w13", "w2"))}
    state["post_norm_w"] = state.pop("post_expert_norm")
    return state | {name: dense_experts(weights, name) for name in ("w13", "w2")}


def kernel_fn(data: dict[str, Any], state: Tensors) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    attended = attention(data["attn_input"].float() @ state["qkv_gate"].T, data).flatten(0, 1)
    stream = mix(data["stream"], attended @ state["o"].T, state["attn_residual_gate"])
    h = rms(stream) * (1 + state["pre_ffn_norm"])

    scores = (32**-0.5 * h @ state["router"].T).sigmoid()
    ids = (scores + state["router_bias"]).topk(8).indices
    shares = F.normalize(scores.gather(1, ids), p=1, dim=1)
    x = rms(h @ state["pooler"].T) * (1 + state["pre_expert_norm"])
    branch = experts(x, (ids - data["local_start"]) % 256, shares, state) @ state["unpooler"].T
    if len(x) <= 8:  # each of the model's eight GPUs then computes only its own slice
        branch[:, branch.shape[1] // 8 :] = 0

    stream = mix(stream, branch * (1 + state["post_ffn_norm"]), state["ffn_residual_gate"])
    return (rms(stream) * (1 + state["next_pre_attn_norm"])).bfloat16(), stream, ids.int()
