"""The instructions that `mailbox.post` becomes."""

import re

import torch
import triton
import triton.language as tl

from muse_kernels.hopper.mailbox import post
from support.sm90 import compiling


@triton.jit
def _posting_kernel(slots, words, SIZE: tl.constexpr):
    place = tl.arange(0, SIZE)
    post(slots + place, tl.load(words + place), place >= 0)


def require_strong_posts():
    """ptxas writes `st.relaxed.gpu` as STRONG.GPU, and a weak store with no qualifier."""
    with compiling((launches := []).append):
        for size in (4, 512):
            _posting_kernel[(1,)](*torch.empty(2, size, dtype=torch.int32), size)
    stores = [store for launch in launches for store in re.findall(r"STG\S*", launch.sass())]
    assert stores == ["STG.E.STRONG.GPU", "STG.E.128.STRONG.GPU"], stores
