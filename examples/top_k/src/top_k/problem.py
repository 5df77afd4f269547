"""The inputs, the reference, the probe and the baseline."""

from typing import Any

import torch

from kernelproof.plugin.board import Case
from kernelproof.plugin.problem import Ask, Baseline, Check, Data, Draws, Rival, Setting, Trial, compare_exactly
from top_k.cases import CHOSEN, EXPERTS, work


def _negative_scores(trial: Trial, _: Draws, ask: Ask) -> list[Check]:
    """Finds a kernel that marks an expert as taken by zeroing its score."""
    trial.data["scores"] -= 2 * EXPERTS
    return trial.check(*ask(trial.data))


class Routing:
    def __init__(self, setting: Setting) -> None:
        self.device = setting.device
        # Scores are whole numbers, and no two biases have the same fraction, so there are no ties.
        self.weights = {"bias": Draws(setting.seed, self.device).permutation(EXPERTS) / EXPERTS}
        self.helpers: dict[str, Any] = {}
        self.probes = {"negative scores": _negative_scores}
        self.setup: dict[str, Any] = {}

    def draw(self, case: Case, seed: int) -> Trial:
        data = {"scores": Draws(seed, self.device).integers(0, EXPERTS, case.params["tokens"], EXPERTS).float()}

        def check(_: Data, output: Any) -> list[Check]:
            ranking = (data["scores"] + self.weights["bias"]).argsort(dim=1, descending=True)
            return compare_exactly("experts", output, ranking[:, :CHOSEN])

        return Trial(data, work(**case.params), check)

    def baseline(self) -> Rival:
        about = Baseline(name="PyTorch", version=torch.__version__)
        return Rival(about, lambda data: (data["scores"] + self.weights["bias"]).topk(CHOSEN).indices)

    def peer(self) -> None:
        return None
