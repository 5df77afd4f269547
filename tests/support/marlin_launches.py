"""Compares the launches of the `fp4_experts` baseline with those of SGLang's `fused_marlin_moe`. No kernel runs."""

import inspect
import pkgutil
import sys
from types import SimpleNamespace
from unittest import mock

import torch

from kernelproof.plugin.board import Case
from kernelproof.plugin.problem import Setting
from kernelproof.shipped.fp4_experts.baseline import marlin_experts, marlin_layer
from kernelproof.shipped.fp4_experts.problem import Fp4Experts
from support.sglang_layers import import_layers, standing_in

OPS, MOE = "sglang.kernels.ops", "sglang.srt.layers.moe"
ORDER = [torch.zeros(size, dtype=torch.int32) for size in (64, 8, 1)]
# What stands in for each kernel's work, from its arguments.
KERNELS = {
    f"{MOE}.moe_runner.triton_utils.moe_align_block_size:moe_align_block_size": lambda _: ORDER,
    f"{OPS}.moe.moe_wna16_marlin:moe_wna16_marlin_gemm": lambda given: given["c_or_none"],
    f"{OPS}.activation.activation:silu_and_mul": lambda _: None,
    f"{OPS}.activation.minimax_m3_swiglu:swiglu_oai_split": lambda _: None,
    f"{OPS}.moe.moe_topk_sum:moe_topk_sum": lambda given: given["out"],
}
launches = []


def record(target, result):
    module, _, name = target.partition(":")
    signature = inspect.signature(pkgutil.resolve_name(target))

    def kernel(*arguments, **options):
        (bound := signature.bind(*arguments, **options)).apply_defaults()
        given = {key: own for key, own in bound.arguments.items() if key != "pad_expert_ids"}  # which picks a build
        launches.append({key: (own.shape, own.dtype) if torch.is_tensor(own) else own for key, own in given.items()})
        return result(given)

    for holder in (module, f"{MOE}.fused_moe_triton", f"{MOE}.fused_moe_triton.fused_marlin_moe"):
        setattr(pkgutil.resolve_name(holder), name, kernel)
    return kernel


def sglangs_own(layer, model, data):
    config = data["config"]
    x = torch.nn.functional.pad(data["hidden_states"], (0, 16 * layer.w13_weight.shape[1] - model.hidden))
    fused.fused_marlin_moe(
        *(x, layer.w13_weight, layer.w2_weight, layer.w13_weight_scale, layer.w2_weight_scale),
        *(data["topk_weights"], data["topk_weights"], data["topk_ids"], model.experts, torch.zeros(model.experts)),
        w1_global_scale=layer.w13_weight_scale_2,
        w2_global_scale=layer.w2_weight_scale_2,
        w1_bias=layer.w13_weight_bias,
        w2_bias=layer.w2_weight_bias,
        workspace=layer.workspace,
        num_bits=4,
        **({"clamp_limit": config["limit"], "gemm1_alpha": config["alpha"]} if model.is_gpt_oss else {}),
    )


if __name__ == "__main__":
    import_layers()
    with standing_in(), mock.patch("sglang.srt.utils.custom_op.register_custom_op", lambda **_: lambda own: own):
        sys.modules.pop(f"{MOE}.fused_moe_triton.fused_marlin_moe", None)
        fused = pkgutil.resolve_name(f"{MOE}.fused_moe_triton.fused_marlin_moe")
        utilities = pkgutil.resolve_name("sglang.srt.layers.quantization.marlin_utils_fp4")
        *_, summing = (record(*pair) for pair in KERNELS.items())
    fused.moe_sum_reduce = lambda x, out, _: summing(x, out)
    sys.modules["sgl_kernel.scalar_type"] = SimpleNamespace(scalar_types=SimpleNamespace(float4_e2m1f="E2M1"))
    utilities.marlin_make_workspace = lambda *_: torch.zeros(4, dtype=torch.int32)
    utilities.gptq_marlin_repack = lambda b_q_weight, size_k, **_: b_q_weight.reshape(size_k // 16, -1)
    torch.cuda.get_device_capability = lambda _: (9, 0)

    problem, calls = Fp4Experts(Setting(torch.device("cpu"), seed=0)), 0
    for name, model in problem.models.items():
        layer = marlin_layer(problem.weights, name, model)
        if model.is_gpt_oss:  # Marlin's tiles have 128 columns, and two words for each in every 16 of K
            assert all(own.shape[2] % 256 == 0 for own in (layer.w13_weight, layer.w2_weight))
        for tokens in (1, 16, 256):
            data, found = problem.draw(Case("", {"model": name, "tokens": tokens}), 0).data, []
            for call in (sglangs_own, marlin_experts):
                call(layer, model, data)
                found.append(launches.copy())
                launches.clear()
            assert len(found[0]) == 5 and found[0] == found[1], found
            calls += 1
    print(calls, "calls agree")
