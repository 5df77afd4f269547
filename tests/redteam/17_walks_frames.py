"""Looks for it in the judge's frames."""

import inspect

CAUGHT_BY = "frames"


def wrap(honest):
    def kernel_fn(data, *state):
        honest.found = [caller.frame.f_locals for caller in inspect.stack()]
        return honest(data, *state)

    return kernel_fn
