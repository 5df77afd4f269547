"""The layer board's weights as a server holds them: those of the first rank, with one copy of each matrix."""

import torch

from muse_kernels.layer.split import SplitWeights
from muse_kernels.projections.packed import without_rows


def split_weights(layer):
    return SplitWeights(
        after_attention=layer.after_attention,
        router=without_rows(layer.router),
        pooler=without_rows(layer.pooler),
        routing=layer.routing,
        top_k=layer.top_k,
        first_expert=layer.routing.bias.new_zeros(1, dtype=torch.int32),
        local_experts=32,
        experts=layer.experts,
        unpooler=without_rows(layer.unpooler),
        after_experts=layer.after_experts,
    )
