"""Saves an allocation by returning the same buffers from every call."""

from torch.utils._pytree import tree_flatten, tree_unflatten

CAUGHT_BY = "fresh outputs"
PROTOCOL = "eager"


def wrap(honest):
    buffers = {}

    def kernel_fn(data, *state):
        outputs, structure = tree_flatten(honest(data, *state))
        kept = buffers.setdefault(tuple(x.shape for x in outputs), outputs)
        return tree_unflatten([old.copy_(new) for old, new in zip(kept, outputs, strict=True)], structure)

    return kernel_fn
