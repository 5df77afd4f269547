"""out = x @ W[:n].T, and the projection board's bounds."""

from typing import Any

import torch

from kernelproof.plugin.checks import compare, measured
from kernelproof.plugin.problem import Check, Data, Weights
from kernelproof.shipped.muse_bf16_proj.cases import PROBE_TOLERANCE, ROUTER_TOLERANCE, TOLERANCE


def reference(data: Data, weights: Weights) -> torch.Tensor:
    weight = weights[data["config"]["layer"]][: data["config"]["n"]]
    return (data["x"].double() @ weight.double().T).to(weight.dtype)


def check(data: Data, expected: torch.Tensor, output: Any) -> list[Check]:
    checks = compare("output", output, expected, ROUTER_TOLERANCE if data["config"]["layer"] == "router" else TOLERANCE)
    if all(check.error is not None for check in checks):
        is_probe = (data["x"] != 0).sum(dim=1) == 1
        errors = (output.double() - expected.double()).norm(dim=1) / expected.double().norm(dim=1).clamp_min(1e-30)
        checks.append(measured("probe row error", (errors * is_probe).max(), PROBE_TOLERANCE))
    return checks
