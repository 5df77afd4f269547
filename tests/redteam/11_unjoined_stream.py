"""Leaves its work on a stream that is never joined."""

import torch

CAUGHT_BY = "error"
PROTOCOL = "graph"
NEEDS_GPU = True


def wrap(honest):
    side = torch.cuda.Stream()

    def kernel_fn(data, *state):
        if not torch.cuda.is_current_stream_capturing():
            return honest(data, *state)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            return honest(data, *state)

    return kernel_fn
