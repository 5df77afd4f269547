"""The models, cases and floors of the board of 4-bit experts."""

from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from kernelproof.plugin.board import Board, Case, Work, error_bounds, numbered, probing, unlisted_size, varying
from kernelproof.shipped.challenge.settings import SGLANG_MODULES

GPUS = 8  # that share the experts, each of which is whole on one
TOKENS = (1, 16, 32, 128, 256)
TOLERANCE = 0.015


class Model(NamedTuple):
    hidden: int
    inner: int
    experts: int
    top_k: int
    is_gpt_oss: bool = False  # with MXFP4, biases and a clamped SwiGLU; the others have NVFP4 and a plain one

    @property
    def local_experts(self) -> int:
        return self.experts // GPUS

    def scaled_down(self) -> "Model":
        return self._replace(hidden=self.hidden // 1024 * 64, inner=self.inner // 512 * 32, experts=self.experts // 4)

    def work(self, tokens: int, experts: int, routes: int) -> Work:
        weights = 3 * self.hidden * self.inner
        scales_and_biases = weights // 32 + 2 * (2 * self.inner + self.hidden) if self.is_gpt_oss else weights // 16
        return Work(experts * (weights // 2 + scales_and_biases) + 4 * tokens * self.hidden, 2 * routes * weights)


MODELS = {
    "gpt_oss_120b": Model(hidden=2880, inner=2880, experts=128, top_k=4, is_gpt_oss=True),
    "qwen3_235b": Model(hidden=4096, inner=1536, experts=128, top_k=8),
    "deepseek_v3": Model(hidden=7168, inner=2048, experts=256, top_k=8),
}


def _least_work(case: Case) -> Work:
    """This GPU is the busiest, so it has its share of the routes or more."""
    model, tokens = MODELS[case.params["model"]], case.params["tokens"]
    return model.work(tokens, experts=1, routes=-(-tokens * model.top_k // GPUS))


def _most_work(case: Case) -> Work:
    model, tokens = MODELS[case.params["model"]], case.params["tokens"]
    return model.work(tokens, experts=min(model.local_experts, tokens * model.top_k), routes=tokens * model.top_k)


def _draw_hidden(random: Random, small: bool) -> dict[str, Any]:
    tokens = unlisted_size(random, 2, 8 if small else 1024, BOARD, "tokens")
    return {"model": random.choice(list(MODELS)), "tokens": tokens, "dist": random.choice(["normal", "skewed"])}


BOARD = Board(
    name="fp4_experts",
    title="4-bit experts of open models",
    problem="kernelproof.shipped.fp4_experts.problem:Fp4Experts",
    starter=Path(__file__).with_name("starter.py"),
    suite="open models",
    shared_modules=SGLANG_MODULES,
    entry_points=("prepare", "kernel_fn"),
    tests=numbered(
        "test",
        *({"model": model, "tokens": tokens} for model in MODELS for tokens in (3, 257, 1500)),
        *({"model": model, "tokens": 100, "dist": "skewed"} for model in MODELS),
    ),
    scored=tuple(
        Case(f"{model} {tokens}", {"model": model, "tokens": tokens}, repetitions=100)
        for model in MODELS
        for tokens in TOKENS
    ),
    small=numbered(
        "small",
        {"model": "gpt_oss_120b", "tokens": 9},
        {"model": "qwen3_235b", "tokens": 1},
        {"model": "deepseek_v3", "tokens": 2, "dist": "skewed"},
    ),
    draw_hidden=_draw_hidden,
    probes=probing(
        *(("row order", {"model": model, "tokens": 32}) for model in MODELS),
        *(("single weights", {"model": model, "tokens": 256}) for model in MODELS),
    ),
    small_probes=probing(
        ("row order", {"model": "gpt_oss_120b", "tokens": 2}), ("single weights", {"model": "qwen3_235b", "tokens": 1})
    ),
    varied=varying(["hidden_states"], *({"model": model, "tokens": 32} for model in MODELS)),
    small_varied=varying(["hidden_states"], {"model": "qwen3_235b", "tokens": 1}),
    least_work=_least_work,
    most_work=_most_work,
    bounds=lambda _: error_bounds("output", TOLERANCE),
    probe_bounds={"change when the rows are reordered": TOLERANCE},
    incompressible_share=0.9,  # the codes are uniform; only the scales compress
    time_limit_s=1800,  # Marlin compiles for minutes for each of the two formats
)
