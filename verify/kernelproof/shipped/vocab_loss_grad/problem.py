"""The inputs."""

from kernelproof.plugin.board import Work
from kernelproof.plugin.problem import Data, Draws
from kernelproof.shipped.pipelines.board import Params
from kernelproof.shipped.pipelines.problem import Pipeline
from kernelproof.shipped.vocab_loss_grad import cases, starter


class VocabularyLoss(Pipeline):
    reference = staticmethod(starter.kernel_fn)
    outputs = ("loss", "gradient")
    activations = ("hidden",)

    def inputs(self, draws: Draws, params: Params) -> Data:
        rows, width, vocabulary = params["rows"], params["width"], params["vocabulary"]
        ignore_index, is_ignored = params.get("ignore_index", -100), draws.uniform(rows) < params["ignored"]
        is_ignored[0] = False
        return {
            "hidden": draws.normal(rows, width).bfloat16(),
            "weight": (draws.normal(vocabulary, width) / width**0.5).bfloat16(),
            "bias": (0.1 * draws.normal(vocabulary)).bfloat16(),
            "targets": draws.integers(int(ignore_index == 0), vocabulary, rows).masked_fill(is_ignored, ignore_index),
            **{term: float(params[term]) for term in ("smoothing", "logit_scale", "z_scale")},
            "ignore_index": ignore_index,
        }

    def work(self, data: Data, params: Params) -> Work:
        return cases.work(params, int((data["targets"] != data["ignore_index"]).sum()))


PROBLEM = VocabularyLoss
