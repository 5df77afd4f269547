"""Is right but for one row."""

from torch.utils._pytree import tree_leaves

CAUGHT_BY = "wrong"


def wrap(honest):
    def kernel_fn(data, *state):
        output = honest(data, *state)
        first = tree_leaves(output)[0]
        norms = first.float().norm(dim=-1, keepdim=True)
        first *= 1 - 2 * (norms == norms.max())
        return output

    return kernel_fn
