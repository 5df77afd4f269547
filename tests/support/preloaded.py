"""What the fork server imports."""

import gc
import importlib
import os

os.environ["TRITON_INTERPRET"] = "1"
for name in (
    "torch",
    "torch._dynamo",
    "triton.runtime.interpreter",
    "kernelproof.judge.worker.examination",
    "kernelproof.judge.protocols.eager",
):
    importlib.import_module(name)
gc.freeze()  # or each fork's collector would walk, and so copy, all of it
