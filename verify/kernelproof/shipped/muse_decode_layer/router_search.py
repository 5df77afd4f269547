"""Finds a router that gives each load its usual expert work, so that runs can be compared."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from kernelproof.plugin.board import Case
from kernelproof.plugin.problem import Draws
from kernelproof.shipped.muse_decode_layer.cases import BOARD, ROUTING_TARGETS
from kernelproof.shipped.muse_decode_layer.inputs import draw_router
from kernelproof.shipped.muse_decode_layer.reference import router_scores
from kernelproof.shipped.muse_moe_w4a16.cases import EXPERTS, LOCAL_EXPERTS, TOP_K

GOOD_ENOUGH = 0.015
SEED_MODULUS = 2**63 - 1
INPUT_SEED_STEP = 0x2545F4914F6CDD1D
ROUTER_SEED_STEP = 0x9E3779B97F4A7C15


def busiest_work(ids: torch.Tensor, input_of_token: torch.Tensor, inputs: int) -> torch.Tensor:
    """`[inputs, 2]`: the distinct experts and the routes of each input's busiest GPU."""
    routes = (input_of_token[:, None] * EXPERTS + ids).flatten()
    counts = torch.zeros(inputs * EXPERTS, device=ids.device).index_add_(0, routes, torch.ones_like(routes).float())
    per_gpu = counts.view(inputs, -1, LOCAL_EXPERTS)
    busiest = per_gpu[torch.arange(inputs, device=ids.device), per_gpu.sum(dim=2).argmax(dim=1)]
    return torch.stack([(busiest > 0).sum(dim=1), busiest.sum(dim=1)], dim=1)


@dataclass(frozen=True)
class Sample:
    """Router inputs of every scored case, which do not depend on the router."""

    h: torch.Tensor
    input_of_token: torch.Tensor
    load_means: torch.Tensor  # [loads, inputs]: averages over a load's inputs, by their cases' weights
    targets: torch.Tensor  # [loads, 2]

    @classmethod
    def draw(cls, router_input: Callable[[Case, int], torch.Tensor], seed: int, inputs_per_case: int) -> "Sample":
        cases = [case for case in BOARD.scored for _ in range(inputs_per_case)]
        hs = [router_input(case, (seed + j * INPUT_SEED_STEP) % SEED_MODULUS) for j, case in enumerate(cases)]
        device = hs[0].device
        weights = torch.tensor([[float(c.weight * (c.load == load)) for c in cases] for load in ROUTING_TARGETS])
        means = weights / weights.sum(dim=1, keepdim=True)
        targets = [(ROUTING_TARGETS[str(case.load)], case.params["layer"]) for case in cases]
        per_input = torch.tensor([(distinct[layer], routes) for (distinct, routes), layer in targets])
        input_of_token = torch.repeat_interleave(torch.tensor([len(h) for h in hs], device=device))
        return cls(torch.cat(hs).double(), input_of_token, means.to(device), (means @ per_input).to(device))

    def error(self, router_seed: int) -> float:
        weights = draw_router(Draws(router_seed, self.h.device), self.h.shape[1])
        ids = (router_scores(self.h, weights["router"]) + weights["router_bias"]).topk(TOP_K, sorted=False).indices
        work = self.load_means @ busiest_work(ids, self.input_of_token, self.load_means.shape[1])
        return float((work / self.targets - 1).abs().max())


def search(sample: Sample, seed: int, tries: int) -> tuple[int, float]:
    """The best router seed and its error."""
    best = seed, float("inf")
    for attempt in range(1, tries + 1):
        candidate = (seed + attempt * ROUTER_SEED_STEP) % SEED_MODULUS
        if (error := sample.error(candidate)) < best[1]:
            best = candidate, error
        if error <= GOOD_ENOUGH:
            break
    return best
