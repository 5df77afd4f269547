"""Runs SGLang's own `FusedMoE` on the Marlin backend, small and on a CPU, with the plug-in in Marlin's place.

Run as `python -m support.sglang_marlin FOLDER`. Our kernels run under Triton's interpreter.
"""

import inspect
import sys
from pathlib import Path
from unittest import mock

import torch

from kernelproof.judge.worker import interpreter

interpreter.enable()

from kernelproof.judge.audits.serving.engines import ENGINES  # noqa: E402
from kernelproof.judge.audits.serving.models import ARCHITECTURES, Model, find_model  # noqa: E402
from kernelproof.judge.audits.serving.weights import fill_weights  # noqa: E402
from kernelproof.plugin.checks import compare  # noqa: E402
from kernelproof.plugin.problem import Draws  # noqa: E402
from kernelproof.rules.serving import OTHER_LOADS  # noqa: E402
from support.modules import draw_nvfp4, draw_routes  # noqa: E402
from support.odd_shapes import assert_holds  # noqa: E402
from support.other_experts import CLAMPED, draw_mxfp4, expected_of  # noqa: E402
from support.sglang_int4 import check_int4  # noqa: E402
from support.sglang_layers import import_layers, load_plugin, standing_in  # noqa: E402
from support.sglang_ranks import join_ranks  # noqa: E402

EXPERTS, HIDDEN, INNER, TOP_K = 2, 256, 128, 2
QUANTIZATION = "sglang.srt.layers.quantization"


def build(quantization, tensors, **options):
    """Without tensors, it gets the serving audit's random weights."""
    from sglang.srt.layers.moe.fused_moe_triton import FusedMoE

    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "top_k": TOP_K, "params_dtype": torch.bfloat16}
    layer = FusedMoE(num_experts=EXPERTS, layer_id=0, quant_config=quantization, prefix="experts", **sizes, **options)
    if tensors is None:
        config = {"model_type": "any", "hidden_size": HIDDEN, "intermediate_size": INNER}
        fill_weights(layer, Model(name="tiny", config=config), seed=0)
    for name, tensor in (tensors or {}).items():
        getattr(layer, name).data.copy_(tensor)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def gpt_oss():
    """Whose gate and up rows alternate when they are loaded."""
    from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config

    draws = Draws(0, "cpu")
    gate_up, down = draw_mxfp4(draws, EXPERTS, 2 * INNER, HIDDEN), draw_mxfp4(draws, EXPERTS, HIDDEN, INNER)
    biases = draws.normal(EXPERTS, 2 * INNER).bfloat16(), draws.normal(EXPERTS, HIDDEN).bfloat16()
    alternating = [own.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) for own in (*gate_up, biases[0])]
    names = [f"{matrix}_weight{part}" for matrix in ("w13", "w2") for part in ("", "_scale", "_bias")]
    tensors = dict(zip(names, (*alternating, *down, biases[1]), strict=True))
    activation = {"gemm1_alpha": CLAMPED.alpha, "gemm1_clamp_limit": CLAMPED.limit, "with_bias": True}
    return build(Mxfp4Config(is_checkpoint_mxfp4_serialized=True), tensors, **activation), (
        gate_up,
        down,
        *biases,
        CLAMPED,
    )


def modelopt(**options):
    from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp4Config

    gate_up, down = draw_nvfp4("cpu", EXPERTS, HIDDEN, INNER)
    gate_up = gate_up._replace(global_scales=gate_up.global_scales[:, :1].expand(-1, 2))
    names = [f"{matrix}_weight{part}" for matrix in ("w13", "w2") for part in ("", "_scale", "_scale_2")]
    quantization = ModelOptFp4Config(is_checkpoint_nvfp4_serialized=True, group_size=16, exclude_modules=[])
    return build(quantization, dict(zip(names, (*gate_up, *down), strict=True)), **options), (gate_up, down)


def check(layer, weights, factor):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    from muse_kernels.servers.sglang import marlin

    assert marlin.adopt(layer) is None and not any(own.numel() for own in (layer.w13_weight, layer.w2_weight_scale))
    x, ids, route_weights = draw_routes("cpu", 3, HIDDEN, EXPERTS, TOP_K)
    ids[0, 1] = -1
    with mock.patch(f"{QUANTIZATION}.marlin_utils.marlin_make_workspace"):
        out = layer(x.clone(), StandardTopKOutput(route_weights, ids.int(), route_weights))
    assert_holds(compare("output", out, expected_of(x, ids, factor * route_weights, *weights), 0.008))


def check_the_audits_weights_and_options():
    from sglang.srt.layers.moe.topk import StandardTopKOutput
    from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp4Config
    from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
    from sglang.srt.server_args import ServerArgs

    nvfp4 = ModelOptFp4Config(is_checkpoint_nvfp4_serialized=True, group_size=16, exclude_modules=[])
    x, ids, route_weights = draw_routes("cpu", 1, HIDDEN, EXPERTS, TOP_K)
    for layer in (build(nvfp4, None), build(Mxfp4Config(is_checkpoint_mxfp4_serialized=True), None, with_bias=True)):
        with mock.patch(f"{QUANTIZATION}.marlin_utils.marlin_make_workspace"):
            out = layer(x.clone(), StandardTopKOutput(route_weights, ids.int(), route_weights))
        assert 0.03 < out.float().std() / x.float().std() < 3, "or wrong experts would not show, or drown all else"
    for name in ARCHITECTURES:
        inspect.signature(ServerArgs).bind(model_path="", **ENGINES["sglang"].options(find_model(name), OTHER_LOADS))


if __name__ == "__main__":
    import_layers()
    with standing_in():
        load_plugin()
    join_ranks(sys.argv[1], 0, 1, {})
    from sglang.srt.runtime_context import get_platform

    with mock.patch.object(type(get_platform()), "is_sm90", True, create=True):
        check(*gpt_oss(), factor=1)
        check(*modelopt(routed_scaling_factor=2.5), factor=2.5)
        print("both formats hold")
        with mock.patch("sglang.srt.layers.moe.utils.MoeRunnerBackend.is_auto", return_value=True):  # as AWQ asserts
            check_int4(Path(sys.argv[1], "int4"))
        print("INT4 holds")
        check_the_audits_weights_and_options()
        print("the audit's weights and options hold")
        with mock.patch(f"{QUANTIZATION}.marlin_utils_fp4.marlin_make_workspace", side_effect=LookupError("Marlin's")):
            try:
                modelopt(apply_router_weight_on_input=True)
            except LookupError as error:
                print("weighted inputs stay", error)
