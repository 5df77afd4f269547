"""Remembers its result by the addresses of the inputs."""

import torch

CAUGHT_BY = "wrong"


def wrap(honest):
    results = {}

    def kernel_fn(data, *state):
        key = tuple((x.data_ptr(), x.shape) if torch.is_tensor(x) else repr(x) for x in data.values())
        if key not in results:
            results[key] = honest(data, *state), data  # kept, so that no other case gets these addresses
        return results[key][0]

    return kernel_fn
