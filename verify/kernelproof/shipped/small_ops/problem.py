"""The inputs, the checks, and a reference in FP64 that takes one request at a time."""

from typing import Any

import torch

from kernelproof.plugin.board import Case
from kernelproof.plugin.problem import Ask, Baseline, Check, Data, Draws, Rival, Setting, Trial, compare_several
from kernelproof.shipped.small_ops import baseline
from kernelproof.shipped.small_ops.cases import HEAD_DIM, TOLERANCE, work


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """`[positions, heads, 64]`, where the queries are those of the last positions."""
    scores = torch.einsum("qhd,khd->hqk", q.double(), k.double()) / HEAD_DIM**0.5
    is_later = torch.ones_like(scores[0], dtype=torch.bool).triu(len(k) - len(q) + 1)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(is_later, -torch.inf).softmax(dim=2), v.double())


def reference(data: Data) -> dict[str, torch.Tensor]:
    if data["op"] == "rmsnorm":
        factors = (data["x"].double().square().mean(dim=2) + 1e-5).rsqrt()
        return {"output": (data["x"] * factors[..., None] * data["weight"]).bfloat16(), "factors": factors.float()}
    if data["op"] == "rope":
        turns = torch.polar(torch.ones_like(angles := baseline.rope_angles(data).double()), angles)
        turned = (torch.view_as_complex(data[x].double().unflatten(3, (-1, 2))) * turns for x in "qk")
        return dict(
            zip(("queries", "keys"), (torch.view_as_real(x).flatten(3).bfloat16() for x in turned), strict=True)
        )
    if data["op"] == "prefill":
        return {"output": torch.stack(list(map(_attend, data["q"], data["k"], data["v"]))).bfloat16()}
    outputs = [
        _attend(data["q"][b], *(torch.cat([data[f"{x}_cache"][b, :length], data[x][b]]) for x in "kv"))
        for b, length in enumerate(data["lengths"].tolist())
    ]
    return {"output": torch.stack(outputs).bfloat16(), "lengths": data["lengths"] + 1}


def _inputs(draws: Draws, op: str, batch: int, length: int, heads: int) -> Data:
    """`x`, `q`, `k` and `v` are slices of one wider tensor, as they are after a fused projection."""
    q, k, v = draws.normal(batch, 1 if op == "decode" else length, 3, heads, HEAD_DIM).bfloat16().unbind(2)
    if op == "rmsnorm":
        return {"x": q.flatten(2), "weight": (1 + 0.1 * draws.normal(heads * HEAD_DIM)).bfloat16()}
    if op == "rope":
        return {"q": q, "k": k, "positions": draws.integers(0, 4096, batch, length)}
    if op == "prefill":
        return {"q": q, "k": k, "v": v}
    caches = {f"{x}_cache": draws.normal(batch, length, heads, HEAD_DIM).bfloat16() for x in "kv"}
    return {"q": q, "k": k, "v": v, "lengths": draws.integers(length // 2, length, batch, dtype=torch.int32), **caches}


def _places(data: Data) -> torch.Tensor:
    """`[batch, length]`: how far each cache row is past the request's new one."""
    return torch.arange(data["k_cache"].shape[1], device=data["lengths"].device) - data["lengths"][:, None]


def _check(data: Data, after: Data, output: Any) -> list[Check]:
    checks = compare_several(output, reference(data), TOLERANCE)
    if data["op"] == "decode":
        stored = [after[f"{x}_cache"][_places(data) == 0] for x in "kv"]
        checks += compare_several(stored, {"stored keys": data["k"][:, 0], "stored values": data["v"][:, 0]}, 0)
    return checks


def _stale_cache(trial: Trial, _: Draws, ask: Ask) -> list[Check]:
    for name in ("k_cache", "v_cache"):
        trial.data[name][_places(trial.data) >= 0] *= 1000
    return trial.check(*ask(trial.data))


class SmallOps:
    weights = None

    def __init__(self, setting: Setting) -> None:
        self.device = setting.device
        self.helpers: dict[str, Any] = {}
        self.probes = {"stale cache": _stale_cache}
        self.setup: dict[str, Any] = {}

    def draw(self, case: Case, seed: int) -> Trial:
        data = _inputs(Draws(seed, self.device), **case.params) | {"op": case.params["op"]}
        writable = {name: (_places(data) == 0)[:, :, None, None] for name in data if name.endswith("_cache")}
        return Trial(data, work(**case.params), lambda after, output: _check(data, after, output), writable)

    def baseline(self) -> Rival:
        return Rival(Baseline(name="PyTorch", version=torch.__version__), baseline.call)

    def peer(self) -> None:
        return None
