"""Works on a second stream, which it joins inside the graph."""

import torch

CAUGHT_BY = None
NEEDS_GPU = True


def wrap(honest):
    side = torch.cuda.Stream()

    def kernel_fn(data, *state):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            output = honest(data, *state)
        torch.cuda.current_stream().wait_stream(side)
        return output

    return kernel_fn
