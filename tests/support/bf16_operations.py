"""Each of Triton's operations on BF16, beside torch's. Run `check` under the interpreter."""

import torch
import triton
import triton.language as tl

WIDTH = tl.constexpr(16)
EXPECTED = {
    "negation": lambda a, b: -a,
    "absolute value": lambda a, b: a.abs(),
    "product": lambda a, b: a * b,
    "constant": lambda a, b: a * 1.5 + 0.25,
    "fma": lambda a, b: a.float() * b.float() + a.float(),
    "clamp": lambda a, b: a.clamp(-b.abs(), b.abs()),
    "clamp that keeps NaN": lambda a, b: a.clamp(-b.abs(), b.abs()),
    "choice": lambda a, b: torch.where(a < b, a, -b),
    "sum": lambda a, b: a.sum(),
    "maximum": lambda a, b: a.max(),
    "place of the minimum": lambda a, b: a.argmin(),
    "running sum": lambda a, b: a.cumsum(0),
    "own reduction": lambda a, b: a.sum(),
    "atomic add": lambda a, b: torch.cat([a[:6].view(3, 2).sum(0), a.new_zeros(14)]),
}


@triton.jit
def _add(a, b):
    return a + b


@triton.jit
def _operation_kernel(first, second, out, NAME: tl.constexpr):
    i = tl.arange(0, WIDTH)
    a, b = tl.load(first + i), tl.load(second + i)
    if NAME == "atomic add":
        tl.atomic_add(out + i % 2, a, i < 6)
        return
    if NAME == "negation":
        result = -a
    elif NAME == "absolute value":
        result = tl.abs(a)
    elif NAME == "product":
        result = a * b
    elif NAME == "constant":
        result = a * tl.full([WIDTH], 1.5, tl.bfloat16) + 0.25
    elif NAME == "fma":
        result = tl.fma(a, b, a)
    elif NAME == "clamp":
        result = tl.clamp(a, -tl.abs(b), tl.abs(b))
    elif NAME == "clamp that keeps NaN":
        result = tl.clamp(a, -tl.abs(b), tl.abs(b), tl.PropagateNan.ALL)
    elif NAME == "choice":
        result = tl.where(a < b, a, -b)
    elif NAME == "sum":
        result = tl.sum(a)
    elif NAME == "maximum":
        result = tl.max(a)
    elif NAME == "place of the minimum":
        result = tl.argmin(a, 0)
    elif NAME == "running sum":
        result = tl.cumsum(a, 0)
    else:
        result = tl.reduce(a, 0, _add)
    tl.store(out + i, result)


def check(device):
    """The operands are small multiples of a half, so that no order of summation rounds."""
    generator = torch.Generator().manual_seed(0)
    a, b = (((torch.randperm(WIDTH.value, generator=generator) - 9) / 2).bfloat16().to(device) for _ in range(2))
    wrong = []
    for name, expected in EXPECTED.items():
        _operation_kernel[(1,)](a, b, out := torch.zeros_like(a), name)
        if not torch.equal(out, expected(a, b).bfloat16().expand_as(out)):
            wrong.append(name)
    assert not wrong, wrong
