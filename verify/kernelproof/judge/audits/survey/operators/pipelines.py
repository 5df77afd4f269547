"""The pipelines at a model's sizes, with their boards' inputs and references."""

import pkgutil
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

import muse_kernels
from kernelproof.judge.audits.survey.operators import pipeline_peers
from kernelproof.judge.audits.survey.operators.comparison import Call, Comparison
from kernelproof.judge.audits.survey.subjects import Load, Subject
from kernelproof.plugin.board import Work
from kernelproof.plugin.problem import Check, Data, Draws, NotInstalled, Setting, compare_several
from kernelproof.plugin.registry import find_board
from kernelproof.shipped.pipelines.board import TOLERANCE, Params
from kernelproof.shipped.pipelines.problem import Pipeline as Problem

Function = Callable[[Data], Any]
PEER_INPUTS = {
    "int4_linear_silu": pipeline_peers.with_decoded_matrix,
    "int4_swiglu_experts": pipeline_peers.with_decoded_experts,
}
LOSS_TERMS = {"smoothing": 0, "logit_scale": 1, "z_scale": 0, "ignored": 0}  # as most training has them
SPARSE_CACHE = {"entries": 2048, "block": 64, "longest": 16_384}
LEARNED = ("hidden", "weight", "bias")
MOST_COMPILES = 64  # of one function in one process


def _params(operator: str, sizes: Params, tokens: int) -> Params:
    """In the board's own terms."""
    match operator:
        case "int4_linear_silu" | "rmsnorm_fp8_linear":
            return {"m": tokens, "group": 128} | sizes
        case "gated_causal_conv":
            return {"batch": 1, "steps": tokens, "taps": 4} | sizes
        case "paged_sparse_gqa":
            return {"queries": tokens} | SPARSE_CACHE | sizes
        case "int4_swiglu_experts":
            return {"tokens": tokens} | sizes
        case "variable_route_experts":
            return {"tokens": tokens, "edges": tokens * sizes["top_k"], "outputs": sizes["inner"]} | sizes
    return {"rows": tokens} | LOSS_TERMS | sizes


def _compiled(function: Function, device: torch.device) -> Function:
    if device.type != "cuda":
        raise NotInstalled("the survey compiles torch only for a GPU")
    torch._dynamo.config.recompile_limit = MOST_COMPILES
    return torch.compile(function, dynamic=False, fullgraph=True)


def _as_tuple(output: Any) -> Sequence[Any]:
    return output if isinstance(output, tuple | list) else (output,)


def _checking(names: Sequence[str], reference: Call) -> Callable[[Any], list[Check]]:
    expected = cache(lambda: dict(zip(names, _as_tuple(reference()), strict=True)))
    return lambda output: compare_several(_as_tuple(output), expected(), TOLERANCE)


def _problem(board: str, device: torch.device, seed: int) -> Problem:
    return pkgutil.resolve_name(find_board(board).problem)(Setting(device, seed))


class Pipeline:
    def __init__(self, subject: Subject, device: torch.device, seed: int) -> None:
        self.subject, self.device, self.problem = subject, device, _problem(subject.operator, device, seed)

    def draw(self, load: Load, seed: int) -> Comparison:
        operator, device = self.subject.operator, self.device
        params = _params(operator, self.subject.sizes, load.tokens)
        data = self.problem.inputs(Draws(seed, device), params)
        arguments = {name: value for name, value in data.items() if name != "block"}
        peer = getattr(pipeline_peers, operator)
        peer_data = cache(lambda: PEER_INPUTS[operator](data) if operator in PEER_INPUTS else data)
        return Comparison(
            work=self.problem.work(data, params),
            ours=lambda: partial(getattr(muse_kernels, operator), **arguments),
            peers={
                "torch": lambda: partial(peer, peer_data()),
                "torch.compile": lambda: partial(_compiled(peer, device), peer_data()),
            },
            check=_checking(self.problem.outputs, partial(self.problem.reference, data)),
        )


def _with_gradients(loss_of: Function, data: Data, learned: Sequence[str]) -> tuple[torch.Tensor, ...]:
    """The leaves are new in each call, since autograd ties one to the stream on which it was first used."""
    leaves = {name: data[name].detach().requires_grad_() for name in learned}
    loss = loss_of(data | leaves)
    return loss.detach(), *(torch.autograd.grad(loss, list(leaves.values())) if leaves else ())


def _loss_in_fp32(data: Data) -> torch.Tensor:
    return pipeline_peers.vocab_loss(data | {name: data[name].float() for name in LEARNED})


def _our_loss(data: Data) -> torch.Tensor:
    return muse_kernels.vocab_loss(**data)


class VocabLoss:
    """`vocab_loss_grad`, and `vocab_loss` with all its gradients or with none."""

    def __init__(self, subject: Subject, device: torch.device, seed: int) -> None:
        self.subject, self.device, self.problem = subject, device, _problem("vocab_loss_grad", device, seed)
        self.is_fused = subject.operator == "vocab_loss_grad"
        self.learned = LEARNED[:1] if self.is_fused else () if subject.sizes.get("is_forward_only") else LEARNED

    def draw(self, load: Load, seed: int) -> Comparison:
        params, learned, device = _params("vocab_loss", self.subject.sizes, load.tokens), self.learned, self.device
        data = self.problem.inputs(Draws(seed, device), params)
        products = 1 + len({"hidden", "weight"}.intersection(learned))
        moved = sum(data[name].nbytes for name in (*LEARNED, *learned))

        def stepping(loss_of: Function) -> Call:
            return partial(_with_gradients, loss_of, data, learned)

        return Comparison(
            work=Work(moved, flops=2 * products * load.tokens * data["weight"].numel()),
            ours=lambda: partial(muse_kernels.vocab_loss_grad, **data) if self.is_fused else stepping(_our_loss),
            peers={
                "torch": lambda: stepping(pipeline_peers.vocab_loss),
                "torch.compile": lambda: stepping(_compiled(pipeline_peers.vocab_loss, device)),
            },
            check=_checking(["loss", *(f"{name}'s gradient" for name in learned)], stepping(_loss_in_fp32)),
        )
