"""What the audit's client needs of a running server."""

from typing import NamedTuple, Protocol

FORCING_BIAS = 100.0  # above any trained model's logits, and FP32 still resolves the others' log-probabilities


class Generation(NamedTuple):
    tokens: list[int]
    cached_tokens: int  # of the prompt, which the server did not have to compute again
    logprobs: list[list[float]]  # a row for each new token, and a column for each watched one


class Server(Protocol):
    def generate(self, prompts: list[list[int]], forced: list[int], steps: int, watched: list[int]) -> list[Generation]:
        """Each request generates `steps` tokens greedily, with `FORCING_BIAS` on its forced one."""

    def forget_prompts(self) -> None: ...

    def loaded_bytes(self) -> int:
        """The server's own count of the GPU's memory that loading the weights took."""

    def stop(self) -> None: ...
