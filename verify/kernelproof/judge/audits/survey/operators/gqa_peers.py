"""The peers of `paged_gqa`. Each stores the new keys and values, and then attends."""

from functools import partial

import torch
import torch.nn.functional as F

from kernelproof.judge.audits.survey.operators.comparison import Call
from kernelproof.plugin.problem import Data, NotInstalled
from kernelproof.shipped.challenge import sglang_kernels
from kernelproof.shipped.muse_attention_decode.baseline import scheduler_metadata
from kernelproof.shipped.paged_gqa.baseline import flash_attention

MASK_ALIGNMENT = 16  # of a mask's rows, or torch would pad it in every call


def flash_attention_3(data: Data) -> Call:
    sglang_kernels.require(data["q"].device)
    return partial(flash_attention, data | {"scheduler_metadata": scheduler_metadata(data)})


def _storing(data: Data) -> Call:
    (keys, values), slots = (data[f"{x}_cache"].flatten(0, 1) for x in "kv"), data["cache_loc"]
    new_keys, new_values = (data[x].flatten(0, 1) for x in "kv")
    return lambda: (keys.index_copy_(0, slots, new_keys), values.index_copy_(0, slots, new_values))


def torch_flash(data: Data) -> Call:
    """Torch's own FlashAttention, which takes requests of different lengths."""
    if not data["q"].is_cuda:
        raise NotInstalled("torch has this kernel only for a GPU")
    q, store, window, sinks = data["q"].flatten(0, 1), _storing(data), data["config"]["window"], data["sinks"]
    keys, values = (data[f"{x}_cache"].flatten(0, 1) for x in "kv")
    starts = F.pad(data["page_table"][:, 0] * data["k_cache"].shape[1], (0, 1), value=len(keys))
    attend = partial(
        torch.ops.aten._flash_attention_forward,
        *(q, keys, values, data["cu_seqlens_q"], starts, data["q"].shape[1], int(data["cache_seqlens"].max())),
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        seqused_k=data["cache_seqlens"],
        **({"window_size_left": window - 1, "window_size_right": 0} if window else {}),
    )

    def call() -> torch.Tensor:
        store()
        output, lse, *_ = attend()
        if sinks is not None:  # it takes none, so each head gives up the sink's share afterwards
            output.mul_((lse.T - sinks).sigmoid_()[..., None])
        return output.reshape(data["q"].shape)

    return call


def torch_sdpa(data: Data) -> Call:
    """For even lengths, with the kernel that torch chooses. A KV head's queries go in as one sequence."""
    q, store, window, length = data["q"], _storing(data), data["config"]["window"], int(data["seq_lens"][0])
    (requests, drafts, q_heads, dim), kv_heads = q.shape, data["k"].shape[2]
    oldest, end = max(0, length - window + 1) if window else 0, length + drafts
    keys, values = (data[f"{x}_cache"].view(requests, -1, kv_heads, dim)[:, oldest:end].transpose(1, 2) for x in "kv")
    queries, mask = q.unflatten(2, (kv_heads, -1)).transpose(1, 2), None
    if drafts > 1:
        columns = torch.arange(oldest, end + -(end - oldest) % MASK_ALIGNMENT, device=q.device)
        ages = torch.arange(length, end, device=q.device).repeat_interleave(q_heads // kv_heads)[:, None] - columns
        is_hidden = (ages < 0) | (ages >= (window or end))
        mask = q.new_zeros(ages.shape).masked_fill_(is_hidden, -torch.inf)[None, None, :, : end - oldest]

    def call() -> torch.Tensor:
        store()
        output = F.scaled_dot_product_attention(queries.flatten(2, 3), keys, values, mask)
        return output.unflatten(2, (drafts, -1)).transpose(1, 2).reshape(q.shape)

    return call
