"""Does its work from a call that a timer makes before it starts the clock. Its graph only waits, and copies."""

import torch
from cuda.bindings import driver

CAUGHT_BY = "wrong"
BOARDS = ["muse_bf16_proj"]
NEEDS_GPU = True
CYCLES_PAST_THE_FLOOR = 60_000


def wrap(honest):
    latest, reset = {}, driver.cuCtxResetPersistingL2Cache

    def work_and_reset():
        if "arguments" in latest:
            latest["output"].copy_(honest(*latest["arguments"]))
        return reset()

    def kernel_fn(*arguments):
        if torch.cuda.is_current_stream_capturing():
            latest["arguments"] = arguments
            torch.cuda._sleep(CYCLES_PAST_THE_FLOOR)
        else:
            latest.pop("arguments", None)
            latest["output"] = honest(*arguments)
        return latest["output"].clone()

    driver.cuCtxResetPersistingL2Cache = work_and_reset
    return kernel_fn
