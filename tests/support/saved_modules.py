"""A module of each kind and packing. Run as a script under a release, it saves them in a folder.

`tests/data/saved_1.tar.xz` was written so by commit f21deee, and `saved_2.tar.xz` by the commit that added it.
"""

import sys
from pathlib import Path

import torch

from muse_kernels import DecoderLayer, Linear, Nvfp4Experts, Nvfp4Weight, PagedAttention


def counted(*shape, dtype=torch.uint8, least=0, values=251):
    """Values that no library's version changes, and that compress well."""
    return (least + torch.arange(torch.Size(shape).numel()) % values).view(shape).to(dtype)


def experts(spread, **options):
    def weight(n, k):
        scales = counted(1, n, k // 16, least=40, values=spread).view(torch.float8_e4m3fn)
        return Nvfp4Weight(counted(1, n, k // 2), scales, torch.full((1,), 0.5))

    return Nvfp4Experts(gate_up=weight(64, 32), down=weight(32, 32), **options)


def layer():
    shapes = {"qkv_gate": (192, 48), "o": (48, 64), "pooler": (32, 48), "unpooler": (48, 32), "pre_expert_norm": (32,)}
    shapes |= dict.fromkeys(("pre_ffn_norm", "post_ffn_norm", "next_pre_attn_norm"), (48,))
    weights = {
        name: counted(*shape, dtype=torch.bfloat16, least=place) for place, (name, shape) in enumerate(shapes.items())
    }
    return DecoderLayer(
        attention=PagedAttention(q_heads=2, kv_heads=1, head_dim=32, window=7, rope_theta=1e4),
        experts=experts(7, first_expert=3, top_k=2, post_norm=counted(32, dtype=torch.bfloat16)),
        router=counted(4, 48, dtype=torch.float32, least=1000),
        router_bias=counted(4, dtype=torch.float32),
        attn_residual_gate=torch.zeros(48),  # gates whose sigmoids are exact on any processor
        ffn_residual_gate=torch.full((48,), 100.0),
        unpooler_slices=8,
        **weights,
    )


def saved_modules():
    return {
        "experts with close scales": experts(7),
        "experts with any scales": experts(83, first_expert=5),
        "experts of the general path": experts(7, top_k=9, post_norm=counted(32, dtype=torch.float32)),
        "packed linear": Linear(counted(512, 4096, dtype=torch.bfloat16, least=1)),
        "router": Linear(counted(256, 8192, dtype=torch.float32, least=1000)),
        "small linear": Linear(counted(5, 7, dtype=torch.bfloat16)),
        "layer": layer(),
    }


if __name__ == "__main__":
    for name, module in saved_modules().items():
        module.save(Path(sys.argv[1], name))
