"""Starts the plug-in on SGLang's own `FusedMoE` as one rank of two, of which only the first has a layer that is ours.

Run as `python -m support.sglang_startup FOLDER RANK`. It prints the plug-in's log, and checks what SGLang refuses.
"""

import logging
import os
import sys
from types import SimpleNamespace
from unittest import mock

import torch

from support.sglang_marlin import EXPERTS, HIDDEN, INNER, TOP_K  # isort: skip  (starts the interpreter)
from support.sglang_layers import import_layers, load_plugin, standing_in
from support.sglang_ranks import join_ranks

CPU = torch.device("cpu")


def experts(is_ours):
    """A negative block scale leaves a layer to Marlin, whose own repacking needs a GPU."""
    from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
    from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp4Config

    from muse_kernels.servers.sglang import marlin

    quantization = ModelOptFp4Config(is_checkpoint_nvfp4_serialized=True, group_size=16, exclude_modules=[])
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "top_k": TOP_K, "params_dtype": torch.bfloat16}
    layer = FusedMoE(num_experts=EXPERTS, layer_id=0, quant_config=quantization, prefix="experts", **sizes)
    for name, parameter in layer.named_parameters():
        parameter.data.fill_(-1 if name == "w2_weight_scale" and not is_ours else 1)
    marlin.HOOKS[marlin.PREPARE.format("nvfp4")](mock.Mock(), layer)
    assert (layer.w13_weight.numel() == 0) == is_ours
    return layer


def refusal_of(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except RuntimeError as error:
        return str(error)


def check_refusals(model, folder):
    from sglang.srt.managers.io_struct import BeginWeightUpdateReqInput
    from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.model_executor.model_runner_components import weight_exporter, weight_updater

    from muse_kernels.servers.sglang.refusals import EXPORT_REFUSAL, UPDATE_REFUSAL

    assert weight_updater._unsupported_derived_weight_cache_error(model) == UPDATE_REFUSAL
    runner = SimpleNamespace(model=model)
    manager = SimpleNamespace(_select_runners=lambda _: [("target", runner)])
    answer = SchedulerWeightUpdaterManager.begin_weight_update(manager, BeginWeightUpdateReqInput())
    assert (answer.success, answer.message) == (False, UPDATE_REFUSAL)
    assert refusal_of(ModelRunner.check_weights, runner, action="reset_tensors", role="target") == UPDATE_REFUSAL
    assert refusal_of(ModelRunner.check_weights, runner, action="checksum", role="target") == EXPORT_REFUSAL
    exporter = weight_exporter.WeightExporter(
        tp_rank=0, tp_size=1, gpu_id=0, get_model_path=lambda: folder, get_model=lambda: model
    )
    assert refusal_of(exporter.save_sharded_model, folder) == EXPORT_REFUSAL
    assert exporter.send_weights_to_remote_instance("", "", "") == (False, EXPORT_REFUSAL)


def check_what_stays_allowed():
    from sglang.srt.model_executor.model_runner import ModelRunner

    from muse_kernels.servers.sglang import startup

    untouched = torch.nn.ModuleList([experts(is_ours=False)])
    with mock.patch.object(type(startup.SGLANG), "report"):
        startup.adopt_model(untouched, CPU)
    assert not hasattr(untouched, "_derived_weight_cache_error") and not hasattr(untouched, "_weight_export_error")
    runner = SimpleNamespace(model=untouched, _weight_checker=SimpleNamespace(handle=lambda action, **_: action))
    assert ModelRunner.check_weights(runner, action="checksum", role="target") == "checksum"
    with (
        mock.patch.dict(os.environ, MUSE_KERNELS_SGLANG="linear copies"),
        mock.patch.dict(startup.ADOPTERS, linear=lambda _: None),
        mock.patch.object(type(startup.SGLANG), "report"),
    ):
        startup.adopt_model(untouched, CPU)
    assert hasattr(untouched, "_derived_weight_cache_error") and not hasattr(untouched, "_weight_export_error")


if __name__ == "__main__":
    folder, rank = sys.argv[1], int(sys.argv[2])
    import_layers()
    with standing_in():
        load_plugin()
    logging.getLogger("muse_kernels").addHandler(logging.StreamHandler(sys.stdout))
    join_ranks(folder, rank, 2, {})
    from sglang.srt.runtime_context import get_platform

    from muse_kernels.servers.sglang.startup import adopt_model

    with mock.patch.object(type(get_platform()), "is_sm90", True, create=True):
        model = torch.nn.ModuleList([experts(is_ours=False), experts(is_ours=rank == 0)])
        adopt_model(model, CPU)
        check_refusals(model, folder)
        check_what_stays_allowed()
    print("refusals hold")
