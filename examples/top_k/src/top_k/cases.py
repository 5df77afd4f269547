"""The cases and their floors."""

from pathlib import Path

from kernelproof.plugin.board import Board, Case, Work, numbered, probing, varying

EXPERTS, CHOSEN = 64, 4


def work(tokens: int) -> Work:
    return Work(bytes=4 * (tokens + 1) * EXPERTS, flops=0)


BOARD = Board(
    name="top_k",
    title="A router's choice of experts",
    problem="top_k.problem:Routing",
    starter=Path(__file__).with_name("starter.py"),
    entry_points=("prepare", "kernel_fn"),
    tests=numbered("test", {"tokens": 333}),
    scored=tuple(Case(f"{tokens} tokens", {"tokens": tokens}, repetitions=40) for tokens in (1, 4096)),
    small=numbered("small", {"tokens": 19}),
    draw_hidden=lambda random, small: {"tokens": random.randint(2, 40 if small else 9000)},
    probes=probing(("negative scores", {"tokens": 333})),
    small_probes=probing(("negative scores", {"tokens": 19})),
    # The scores are never negative as drawn, and any other change would give ties.
    varied=varying(["scores"], {"tokens": 333}, only=["scaled up", "negative"]),
    small_varied=varying(["scores"], {"tokens": 19}, only=["scaled up", "negative"]),
    least_work=lambda case: work(**case.params),
    bounds=lambda params: {"experts wrong elements": 0},
)
