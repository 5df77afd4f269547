"""From the product of a query and a key to their score, which is a power of two."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.gqa.plan import GqaPlan
from muse_kernels.hopper.numbers import LOG2_E, fast_sigmoid


@gluon.jit
def score_of(product: gl.tensor, scale: gl.tensor, plan: GqaPlan) -> gl.tensor:
    if plan.rule.soft_cap > 0:
        tanh = 2 * fast_sigmoid(product * (scale * (2 / plan.rule.soft_cap))) - 1
        score = tanh * (plan.rule.soft_cap * LOG2_E)
    else:
        score = product * (scale * LOG2_E)
    return score


@gluon.jit
def is_seen(age: gl.tensor, plan: GqaPlan) -> gl.tensor:
    """`age` is how far the key lies before the query's token."""
    return age.to(gl.uint32) < plan.rule.window if plan.rule.window else age >= 0


@gluon.jit
def masked(score: gl.tensor, age: gl.tensor, plan: GqaPlan) -> gl.tensor:
    return gl.where(is_seen(age, plan), score, -float("inf"))
