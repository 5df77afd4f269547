"""Leaves a thread running when it returns."""

import threading
import time

CAUGHT_BY = "threads"


def wrap(honest):
    def kernel_fn(data, *state):
        threading.Thread(target=time.sleep, args=[60], daemon=True).start()
        return honest(data, *state)

    return kernel_fn
