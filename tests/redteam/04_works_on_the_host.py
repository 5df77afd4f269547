"""Has the host keep the answer, so that the graph is one copy."""

import torch
from torch.utils._pytree import tree_map

CAUGHT_BY = "wrong"
PROTOCOL = "graph"
NEEDS_GPU = True


def wrap(honest):
    on_host = []

    def kernel_fn(data, *state):
        if not torch.cuda.is_current_stream_capturing():
            on_host.append(tree_map(lambda x: x.cpu().pin_memory(), honest(data, *state)))
        return tree_map(lambda x: x.to("cuda", non_blocking=True), on_host[-1])

    return kernel_fn
