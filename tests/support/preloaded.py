"""What the fork server imports."""

import gc
import importlib
import os

from support.collector import collect_seldom

os.environ["TRITON_INTERPRET"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the threads of a small product would wait for cores that other tests have
os.environ["TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS"] = "0"  # which pays only where many kernels are compiled
collect_seldom()
for name in (
    "torch",
    "torch._dynamo",
    "triton.runtime.interpreter",
    "kernelproof.judge.worker.examination",
    "kernelproof.judge.worker.enclosure",
    "kernelproof.judge.protocols.eager",
):
    importlib.import_module(name)
# Other tests keep the cores busy, so no measurement would be quieter than the first. test_noise.py tests the repeats.
importlib.import_module("kernelproof.judge.worker.noise").MOST_MEASUREMENTS = 1
gc.freeze()  # or each fork's collector would walk, and so copy, all of it
