"""The ways in which the formats compare an output with the reference's."""

from dataclasses import dataclass
from typing import Literal

WORST_ELEMENT = "output worst element"  # as a multiple of what is allowed for it
WRONG_SHARE = "output share of wrong elements"
LARGEST_ERROR = "output largest error"
OWN_CHECK = "the problem's own check"
# The further checks of varied inputs.
SENSITIVITY = "output error over the reference's sensitivity"
NOT_VARIED = "not run, since the problem takes no such inputs"

NonFinite = Literal["nan", "inf", "-inf"]


@dataclass(frozen=True)
class Tolerance:
    atol: float
    rtol: float
    adds_them: bool = True  # an element may be off by `atol + rtol * |expected|`, or else by the larger of the two
    matched_share: float = 1  # of an output's elements, which must be within that
    error_cap: float | None = None  # on every element
    non_finite: tuple[NonFinite, ...] = ()  # the values that an output may have, where the reference has them
    refuses_zeros: bool = False  # an output that is all zeros, unless the reference's is

    @property
    def bounds(self) -> dict[str, float]:
        bounds = {WORST_ELEMENT: 1.0} if self.matched_share == 1 else {WRONG_SHARE: round(1 - self.matched_share, 12)}
        return bounds if self.error_cap is None else bounds | {LARGEST_ERROR: self.error_cap}

    def __str__(self) -> str:
        elements = "Every element" if self.matched_share == 1 else f"{100 * self.matched_share:g}% of the elements"
        allowed = f"{self.atol:g} {'plus' if self.adds_them else 'or'} {self.rtol:g} times its expected size"
        cap = "" if self.error_cap is None else f", and all within {self.error_cap:g}"
        return f"{elements} of an output must be within {allowed}{cap}."
