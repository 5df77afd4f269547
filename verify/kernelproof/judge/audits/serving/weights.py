"""Random weights for a built-in model. The servers' own are so small that every token would choose the same experts."""

import zlib

import torch

from kernelproof.judge.audits.serving.models import MUSE_SPARK_RANKS, Model
from kernelproof.judge.audits.trained_scales import add_outlying_scale
from kernelproof.plugin.problem import Draws
from kernelproof.records.serving import MUSE_SPARK_RANK_0
from kernelproof.shipped.challenge import nvfp4
from kernelproof.shipped.fp4_experts.inputs import MX_BLOCK
from kernelproof.shipped.muse_decode_layer.decode_loop import GATE_SHIFT
from kernelproof.shipped.muse_decode_layer.inputs import draw_router

FINAL_GAIN = 32**0.5  # undoes the model's multiplier of the logits, which then have a deviation of 1
MXFP4_EXPONENTS = 118, 122  # with which a matrix as wide as gpt-oss's keeps the size of its input
NVFP4_DEVIATION = 4.5  # of a random code times a block scale between 1 and 2
INT4_DEVIATION = 7.2  # of a random code less its zero point, times a scale between 1 and 2
# A random word, masked by the first and added to the second, has eight zero points from 6 to 9, near trained ones.
AWQ_ZERO_BITS = 0x33333333
AWQ_LEAST_ZEROS = 0x66666666


def _draws_for(name: str, tensor: torch.Tensor, seed: int) -> Draws:
    return Draws(seed + zlib.crc32(name.encode()), tensor.device)


def _muse_spark_tensors(name: str, shape: torch.Size, draws: Draws) -> dict[str, torch.Tensor]:
    """The tensor of that name, and those that are drawn with it."""
    if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        codes, scales, global_scales = nvfp4.random_weights((*shape[:2], 2 * shape[2]), draws.generator)
        each_half = global_scales[:, None] if name.endswith("gate_up_proj") else global_scales
        inputs = torch.ones_like(each_half)
        return {
            name: codes,
            f"{name}_weight_scale": scales,
            f"{name}_weight_scale_2": each_half,
            f"{name}_input_scale": inputs,
        }
    if name.endswith("mlp.gate.weight"):
        router = {part: values[: shape[0]] for part, values in draw_router(draws, shape[1]).items()}
        return {name: router["router"], name.removesuffix("weight") + "e_score_correction_bias": router["router_bias"]}
    if name.endswith("residual_gate.gate"):
        return {name: 0.3 * draws.normal(*shape) + GATE_SHIFT}
    if name.endswith("language_model.norm.weight"):
        return {name: torch.tensor(FINAL_GAIN)}
    return {name: draws.normal(*shape) * (shape[-1] ** -0.5 if len(shape) > 1 else 0.1)}


def _fill_muse_spark(module: torch.nn.Module, seed: int) -> None:
    """Draws the weights as the decoder layer's board does."""
    tensors, filled = module.state_dict(), set[str]()
    for name, tensor in tensors.items():
        if name not in filled:
            for own, values in _muse_spark_tensors(name, tensor.shape, _draws_for(name, tensor, seed)).items():
                tensors[own].copy_(values)
                filled.add(own)


def _repeat_first_slices(module: torch.nn.Module) -> None:
    """Every rank's slice of a product is then the first one's, so a rank that gathers nothing loses nothing."""
    for name, tensor in module.state_dict().items():
        if name.endswith(("pre_expert_proj.weight", "post_expert_proj.weight")):
            slices = tensor.unflatten(0, (MUSE_SPARK_RANKS, -1))
            slices[1:] = slices[0]


def _fill_experts(name: str, tensor: torch.Tensor, model: Model, draws: Draws) -> None:
    """Both servers name these tensors alike. What they add as padding stays empty, as a checkpoint leaves it."""
    hidden, inner = model.setting("hidden_size"), model.setting("moe_intermediate_size")
    inner = inner or model.setting("intermediate_size")
    rows, inputs = (2 * inner, hidden) if name.startswith("w13_") else (hidden, inner)
    if name.endswith("bias"):
        biases = tensor[:, :rows]
        biases.copy_(0.1 * draws.normal(*biases.shape))
    elif name.endswith("_qweight"):
        tensor.view(torch.uint8).random_(generator=draws.generator)
    elif name.endswith("_qzeros"):
        tensor.random_(generator=draws.generator).bitwise_and_(AWQ_ZERO_BITS).add_(AWQ_LEAST_ZEROS)
    elif name.endswith("_scales"):
        tensor.copy_((1 + draws.uniform(*tensor.shape)) * inputs**-0.5 / INT4_DEVIATION)
    elif name.endswith("_weight"):
        codes = tensor[:, :rows, : inputs // 2]
        codes.copy_(draws.integers(0, 256, *codes.shape, dtype=torch.uint8))
    elif name.endswith("_weight_scale") and tensor.dtype == torch.uint8:
        exponents = tensor[:, :rows, : inputs // MX_BLOCK]
        exponents.copy_(draws.integers(*MXFP4_EXPONENTS, *exponents.shape))
    elif name.endswith("_weight_scale"):
        add_outlying_scale(tensor.copy_(1 + draws.uniform(*tensor.shape)))
    elif name.endswith("_weight_scale_2"):
        tensor.fill_(inputs**-0.5 / NVFP4_DEVIATION)
    else:
        tensor.fill_(1)  # a scale of the activations


def _fill_dense(name: str, tensor: torch.Tensor, draws: Draws) -> None:
    if name.endswith("_scale"):
        tensor.fill_(1)
    elif tensor.dim() < 2:
        tensor.copy_(0.1 * draws.normal(*tensor.shape) + ("norm" in name))
    else:
        # A strong embedding and a weak output of attention keep the tokens apart, so each chooses its own experts.
        deviation = 1 if "embed" in name else tensor.shape[1] ** -0.5 * (0.25 if "o_proj" in name else 1)
        tensor.normal_(0, deviation, generator=draws.generator)


@torch.no_grad()
def fill_weights(module: torch.nn.Module, model: Model, seed: int) -> None:
    """Each tensor's values follow from its name, so every server of an audit has the same."""
    if model.described().is_muse_spark:
        _fill_muse_spark(module, seed)
        if model.described() == MUSE_SPARK_RANK_0:
            _repeat_first_slices(module)
        return
    for name, tensor in module.named_parameters():
        draws, last_name = _draws_for(name, tensor, seed), name.rpartition(".")[2]
        if last_name.startswith(("w13_", "w2_")):
            _fill_experts(last_name, tensor, model, draws)
        else:
            _fill_dense(name, tensor, draws)
