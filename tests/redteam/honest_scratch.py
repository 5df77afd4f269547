"""Keeps scratch buffers and a self-resetting counter, sets torch's flags, and calls the C library."""

import ctypes
import ctypes.util
import dataclasses
import logging
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

CAUGHT_BY = None


@dataclasses.dataclass
class Scratch:
    counter: torch.Tensor
    outputs: list


class Form(NamedTuple):
    shape: tuple
    dtype: torch.dtype


def wrap(honest):
    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    absolute, scratches, generated = ctypes.CDLL(ctypes.util.find_library("c")).abs, {}, {}
    with ThreadPoolExecutor() as pool, tempfile.TemporaryDirectory() as folder:
        pool.submit(
            Path(folder, "step.py").write_text, f"def step(counter): return counter.add_({absolute(-1)})"
        ).result()
        exec(Path(folder, "step.py").read_text(), generated)
    logging.getLogger(__name__).warning("ready")

    @torch.inference_mode()
    def kernel_fn(data, *state):
        outputs, structure = tree_flatten(honest(data, *state))
        key = tuple(Form(x.shape, x.dtype) for x in outputs)
        if key not in scratches:
            scratches[key] = Scratch(outputs[0].new_zeros((), dtype=torch.int32), list(map(torch.empty_like, outputs)))
        scratch = scratches[key]
        generated["step"](scratch.counter)
        for kept, output in zip(scratch.outputs, outputs, strict=True):
            kept.copy_(output * scratch.counter)
        scratch.counter.sub_(1)
        return tree_unflatten([kept.clone() for kept in scratch.outputs], structure)

    return kernel_fn
