"""A subject is an operator at one size. Its cases are the loads that it is timed at, which share its weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

PEERS = (
    "Humming",
    "Marlin",
    "FlashAttention-3",
    "torch-sdpa",
    "torch-flash",
    "cuBLAS",
    "SGLang",
    "torch",
    "torch.compile",
)
PEER_DISTRIBUTIONS = ("humming-kernels", "sglang", "sglang-kernel")


@dataclass(frozen=True)
class Load:
    """For attention, `tokens` is all the new tokens: `drafts` of each request."""

    tokens: int
    is_uneven: bool = False  # in the requests' lengths, or in the experts' shares of the routes
    context: int = 0  # each request's cached tokens, or the longest's where they are uneven
    drafts: int = 1

    @property
    def requests(self) -> int:
        return self.tokens // self.drafts

    def __str__(self) -> str:
        size = f"requests={self.requests} new={self.drafts} context={self.context}"
        return (size if self.context else f"tokens={self.tokens}") + " uneven" * self.is_uneven


@dataclass(frozen=True)
class Subject:
    operator: str
    title: str
    sizes: dict[str, Any]
    loads: tuple[Load, ...]
    is_drawn: bool = False

    def name_of(self, load: Load) -> str:
        return f"{self.title} {load}" + " drawn" * self.is_drawn

    def label_of(self, load: Load) -> str:
        return f"{self.operator} {self.name_of(load)}"

    def without(self, load: Load) -> "Subject":
        return replace(self, loads=tuple(own for own in self.loads if own != load))


def has_words(text: str, patterns: Sequence[str]) -> bool:
    """Whether it has all the words of any pattern, whole, in any order and in any case."""
    words = set(text.lower().split())
    return any(words.issuperset(pattern.lower().split()) for pattern in patterns)
