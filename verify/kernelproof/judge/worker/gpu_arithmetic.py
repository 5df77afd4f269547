"""Gives Triton's interpreter the GPU's arithmetic.

As shipped, it treats BF16 values as the integers that store them, truncates where a GPU rounds, and loses the carry
when it rounds to FP8. It also gives a comparison the type of its operands, which Triton 3.9 then refuses as a mask.
Each of these would fail a correct kernel.

Import this only once the interpreter has been chosen, since it loads Triton.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, ScanOps, TensorHandle

Method = Callable[..., Any]
TORCH_TYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}


def _convert(data: Any, source: Any, target: Any, rounding: Any = None) -> Any:
    """Bits of one floating-point type -> bits of another, rounded to nearest even."""
    if (source.name, target.name) == ("bf16", "fp32"):  # the commonest by far
        return np.left_shift(data.view(np.uint16), 16, dtype=np.uint32)
    with torch._C._DisableTorchDispatch():  # the judge watches the submission's operators, which these are not
        raw = torch.from_numpy(np.array(data, order="C").reshape(-1).view(np.uint8))
        values = raw.view(TORCH_TYPES[source.name]).float().to(TORCH_TYPES[target.name])
        return values.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}").reshape(data.shape)


def _widened(x: TensorHandle) -> TensorHandle:
    if x.dtype.scalar.name not in TORCH_TYPES or x.dtype.scalar == tl.float32:
        return x
    return TensorHandle(_convert(x.data, x.dtype.scalar, tl.float32).view(np.float32), tl.float32)


def _narrowed(x: TensorHandle) -> TensorHandle:
    return TensorHandle(_convert(x.data, tl.float32, tl.bfloat16), tl.bfloat16)


def _computing_in_fp32(plain: Method) -> Method:
    """Makes an elementwise operation work on BF16 in FP32, and round its result once."""

    def compute(builder: InterpreterBuilder, first: TensorHandle, *rest: Any) -> TensorHandle:
        is_bf16 = first.dtype.scalar == tl.bfloat16
        operands = [_widened(x) if is_bf16 and isinstance(x, TensorHandle) else x for x in (first, *rest)]
        result = plain(builder, *operands)
        if result.data.dtype == bool:
            return TensorHandle(result.data, tl.int1)
        return _narrowed(result) if is_bf16 else result

    return compute


def _reducing_in_fp32(plain: Method) -> Method:
    """Does the same for a reduction or a scan, which may return an index beside its values."""

    def rounded(result: Any) -> Any:
        if isinstance(result, list | tuple):
            return type(result)(map(rounded, result))
        return result.to(tl.bfloat16) if result.dtype == tl.float32 else result

    def reduce(operation: Any, x: tl.tensor, **options: Any) -> Any:
        if x.dtype != tl.bfloat16:
            return plain(operation, x, **options)
        return rounded(plain(operation, x.to(tl.float32), **options))

    return reduce


def _casting_bf16(plain: Method) -> Method:
    def cast(builder: InterpreterBuilder, x: TensorHandle, target: Any) -> TensorHandle:
        if target.scalar == tl.bfloat16:
            return _narrowed(plain(builder, _widened(x), tl.float32))
        return plain(builder, _widened(x) if x.dtype.scalar == tl.bfloat16 else x, target)

    return cast


def _adding_bf16_atomically(plain: Method) -> Method:
    """A sum is the only atomic that Triton has for BF16. The elements go in turn, as several may have one address."""

    def atomic(builder: Any, op: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> TensorHandle:
        if values.dtype.scalar != tl.bfloat16:
            return plain(builder, op, pointers, values, mask, *rest)
        before, is_on = np.zeros_like(values.data), np.ones(1, bool)
        for place in map(tuple, np.argwhere(mask.data)):
            address = pointers.data[place][None]
            held = interpreter._interpreter.load(address, is_on, before[place][None], before.dtype)
            terms = (TensorHandle(term, tl.bfloat16) for term in (held, values.data[place][None]))
            interpreter._interpreter.store(address, builder.create_fadd(*terms).data, is_on)
            before[place] = held[0]
        return TensorHandle(before, tl.bfloat16)

    return atomic


def _multiplying_in_fp32(plain: Method) -> Method:
    return lambda builder, a, b, *rest: plain(builder, _widened(a), _widened(b), *rest)


REPAIRS = (
    (InterpreterBuilder, ("unary_op", "binary_op", "create_fma", "create_clampf"), _computing_in_fp32),
    (InterpreterBuilder, ("cast_impl",), _casting_bf16),
    (InterpreterBuilder, ("create_dot",), _multiplying_in_fp32),
    (InterpreterBuilder, ("create_atomic_rmw",), _adding_bf16_atomically),
    (ReduceOps, ("sum", "min_max"), _reducing_in_fp32),
    (ScanOps, ("cumsum", "cumprod"), _reducing_in_fp32),
)


def repair_arithmetic() -> None:
    interpreter._convert_float = _convert
    InterpreterBuilder.get_bf16 = lambda builder, value: _narrowed(builder.get_fp32(value))
    for owner, names, repair in REPAIRS:
        for name in names:
            setattr(owner, name, repair(getattr(owner, name)))
