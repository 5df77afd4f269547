"""The pipelines in plain torch with BF16 products. Each takes its board's `data`, and waits for nothing on the host.

Those with INT4 weights are given them in BF16, decoded beforehand, which is the quickest that plain torch can be.
"""

import torch
import torch.nn.functional as F

from kernelproof.plugin.problem import Data
from kernelproof.shipped.int4_swiglu_experts.starter import decoded
from kernelproof.shipped.paged_sparse_gqa.starter import entries_taking_part
from kernelproof.shipped.rmsnorm_fp8_linear.starter import quantised
from kernelproof.shipped.variable_route_experts.starter import prefix_sums

Tensors = tuple[torch.Tensor, ...]
DECODED_GROUP = 32


def with_decoded_matrix(data: Data) -> Data:
    scales = data["scales"].repeat_interleave(data["group"] // DECODED_GROUP, dim=1)
    return data | {"weight": decoded(data["packed"][None], scales[None])[0]}


def int4_linear_silu(data: Data) -> torch.Tensor:
    return F.silu(F.linear(data["x"], data["weight"], data["bias"]))


def rmsnorm_fp8_linear(data: Data) -> torch.Tensor:
    """BF16 holds every E4M3 value."""
    normed = F.rms_norm(data["x"].float(), data["gamma"].shape, data["gamma"].float(), eps=1e-6)
    (rows, row_scales), (columns, column_scales) = quantised(normed, 1), quantised(data["weight"].float(), 0)
    return (rows.bfloat16() @ columns.bfloat16() * row_scales * column_scales + data["bias"]).bfloat16()


def gated_causal_conv(data: Data) -> torch.Tensor:
    steps, taps = data["x"].shape[1], data["taps"].float().T
    padded = F.pad(data["x"], (0, 0, len(taps) - 1, 0))
    mixed = sum((padded[:, tap : tap + steps] * taps[tap] for tap in range(len(taps))), data["bias"])
    output = (F.silu(mixed) * data["gate"]).bfloat16() @ data["projection"] + data["residual"]
    is_past = torch.arange(steps, device=output.device) >= data["lengths"][:, None]
    return output.masked_fill(is_past[..., None], 0)


def paged_sparse_gqa(data: Data) -> Tensors:
    takes_part, block = entries_taking_part(data), data["block"]
    indices = data["indices"].where(takes_part, 0)
    pages, offsets = data["page_table"][data["request"][:, None], indices // block], indices % block
    keys, values = (
        (data[x][pages, offsets].view(torch.float8_e4m3fn).float() * data[f"{x}_scale"][pages][..., None]).bfloat16()
        for x in "kv"
    )
    queries, counts = data["q"].unflatten(1, (keys.shape[2], -1)), takes_part.sum(dim=1, dtype=torch.int32)
    is_empty = (counts == 0)[:, None]  # such a query sees every entry, so that no softmax is of nothing
    mask = (takes_part | is_empty)[:, None, None]
    output = F.scaled_dot_product_attention(queries, keys.transpose(1, 2), values.transpose(1, 2), mask)
    return output.flatten(1, 2).masked_fill(is_empty[..., None], 0), counts


def vocab_loss(data: Data) -> torch.Tensor:
    """In the precision of its inputs up to the logits, and in FP32 from there."""
    logits = F.linear(data["hidden"], data["weight"], data["bias"]).float()
    return F.cross_entropy(logits, data["targets"], label_smoothing=data["smoothing"])


def _inverse(order: torch.Tensor) -> torch.Tensor:
    places = torch.arange(len(order), dtype=torch.int32, device=order.device)
    return torch.empty_like(places).scatter_(0, order, places)


def with_decoded_experts(data: Data) -> Data:
    gate, up, down = (decoded(data[name], data[f"{name}_scales"]) for name in ("gate", "up", "down"))
    return data | {"gate_up": torch.cat([gate, up], dim=1), "down": down}


def int4_swiglu_experts(data: Data) -> Tensors:
    ids = data["expert_ids"]
    sorted_ids, order = ids.flatten().sort(stable=True)
    experts = torch.arange(len(data["down"]) + 1, dtype=torch.int32, device=ids.device)
    offsets = torch.searchsorted(sorted_ids, experts, out_int32=True)
    gate, up = F.grouped_mm(data["tokens"][order // ids.shape[1]], data["gate_up"].mT, offs=offsets[1:]).chunk(2, dim=1)
    rows = F.grouped_mm(F.silu(gate) * up, data["down"].mT, offs=offsets[1:])
    output = (rows[_inverse(order)].unflatten(0, ids.shape) * data["route_weights"][..., None]).sum(dim=1)
    return output.bfloat16(), offsets, order.int()


def variable_route_experts(data: Data) -> Tensors:
    tokens, token_ids, weight = data["tokens"], data["token_ids"], data["weight"]
    counts, offsets = prefix_sums(data["expert_ids"], len(weight))
    sorted_experts, order = data["expert_ids"].sort(stable=True)
    sorted_tokens = token_ids[order]
    products = F.grouped_mm(tokens[sorted_tokens], weight, offs=offsets[1:])
    weighted = (products + data["bias"][sorted_experts]) * data["edge_weights"][order, None]
    output = F.silu(weighted.new_zeros(len(tokens), weight.shape[2]).index_add_(0, sorted_tokens, weighted))
    token_offsets = prefix_sums(token_ids, len(tokens))[1]
    return counts, offsets, sorted_tokens, order.int(), _inverse(order), token_offsets, output.bfloat16()
