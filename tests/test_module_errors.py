"""Wrong arguments and wrong files get an error that names them."""

import importlib
import re

import pytest
import torch
import triton
from safetensors.torch import save_file

from muse_kernels import DecoderLayer, Linear, Nvfp4Experts, PagedAttention, api
from muse_kernels.api import checks
from support import modules

CPU = torch.device("cpu")
PREFIX = "model.layers.3.mlp.experts"
SPOILERS = {
    "dtype": lambda x: x.view(torch.uint8).double() if x.dtype == modules.E4M3 else x.double(),
    "shape": lambda x: x[..., None, None].expand(*x.shape, 3, 5).contiguous(),
    "stride": lambda x: (
        torch.stack([x.view(torch.uint8)] * 2, -1)[..., 0].view(x.dtype)
        if x.dtype == modules.E4M3
        else torch.stack([x] * 2, -1)[..., 0]
    ),
}
TABLES = ["cache.k", "cache.v", "cache.k_scale", "cache.v_scale", "page_table", "lengths", "slots"]
NAMES = [["x"], ["x"], ["qkv", *TABLES], ["x", "expert_ids", "route_weights"], ["x", "stream", *TABLES]]


@pytest.mark.parametrize("fault", SPOILERS)
def test_a_wrong_input_is_named(fault, monkeypatch):
    monkeypatch.setattr(checks, "can_run_on", lambda _: True)
    for (module, arguments, options), names in zip(modules.small_calls(CPU), NAMES, strict=True):
        for place, name in enumerate(names):
            spoiled = list(module.arguments(*arguments, **options))
            spoiled[place] = SPOILERS[fault](spoiled[place])
            if fault != "stride" or spoiled[place].numel() > 1:
                with pytest.raises((TypeError, ValueError), match=f"^{re.escape(name)} must "):
                    module.op(*spoiled)


def test_inputs_that_are_not_on_a_hopper_gpu_are_named():
    for (module, arguments, options), names in zip(modules.small_calls(CPU), NAMES, strict=True):
        with pytest.raises(ValueError, match=f"^{names[0]} must be on a Hopper GPU"):
            module(*arguments, **options)


@pytest.mark.gpu
def test_an_input_on_another_device_or_out_of_alignment_is_named():
    for (module, arguments, options), names in zip(modules.small_calls(torch.device("cuda", 0)), NAMES, strict=True):
        right = module.arguments(*arguments, **options)
        for place, name in enumerate(names):
            with pytest.raises(ValueError, match=f"^{re.escape(name)} must be on "):
                module.op(*right[:place], right[place].cpu(), *right[place + 1 :])
        with pytest.raises(ValueError, match=f"^{names[0]} must start at a multiple of 16 bytes"):
            module.op(right[0].new_empty(right[0].numel() + 1)[1:].view_as(right[0]), *right[1:])


@pytest.mark.parametrize("version", ["3.5.1", "3.10.0"])
def test_another_triton_is_refused(monkeypatch, version):
    monkeypatch.setattr(triton, "__version__", version)
    with pytest.raises(ImportError, match=rf"needs Triton 3\.6 to 3\.9, not {version}"):
        importlib.reload(api)


def experts_with(**changes):
    gate_up, down = modules.draw_nvfp4(CPU, 2, 32, 32)
    return Nvfp4Experts(**{"gate_up": gate_up, "down": down} | {name: change(down) for name, change in changes.items()})


def layer_with(**changes):
    _, weights, _, _ = modules.draw_small_layer(CPU)
    experts = Nvfp4Experts(gate_up=weights.pop("gate_up"), down=weights.pop("down"), top_k=3)
    return DecoderLayer(
        **{"attention": PagedAttention(q_heads=6, kv_heads=2, head_dim=32), "experts": experts} | weights | changes
    )


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (
            lambda: Linear(torch.ones(4, 4).double()),
            "weight must be torch.bfloat16 or torch.float16 or torch.float32, not",
        ),
        (lambda: Linear(torch.ones(4, 3), torch.ones(3)), "bias must have the shape [4], not [3]"),
        (lambda: Linear(torch.ones(4, 4).half(), torch.ones(4)), "bias must be torch.float16, not torch.float32"),
        (lambda: Linear(torch.ones(4, 4).half())(torch.ones(4).bfloat16()), "x must be torch.float16, not"),
        (lambda: Linear(torch.ones(4)), "weight must have the shape [n, k], not [4]"),
        (lambda: Linear([[1.0]]), "weight must be a tensor, not a list"),
        (lambda: Linear(torch.ones(0, 4)), "weight is empty"),
        (lambda: PagedAttention(q_heads=5, kv_heads=2), "q_heads must be a multiple of kv_heads"),
        (lambda: PagedAttention(q_heads=2, kv_heads=0), "kv_heads must be a whole number"),
        (lambda: PagedAttention(q_heads=2, kv_heads=2, head_dim=80), "head_dim must be one of"),
        (lambda: PagedAttention(q_heads=2, kv_heads=2, window=-1), "window must be"),
        (lambda: PagedAttention(q_heads=2, kv_heads=2, score_scale=-1), "score_scale must be"),
        (lambda: experts_with(gate_up=lambda down: down), "gate_up.codes must have the shape [2, 64, 16]"),
        (lambda: experts_with(down=lambda down: down._replace(scales=down.scales.float())), "down.scales must be"),
        (lambda: experts_with(post_norm=lambda _: torch.ones(3)), "post_norm must have the shape [32]"),
        (lambda: experts_with(post_norm=lambda _: torch.ones(32, device="meta")), "post_norm must be on cpu"),
        (lambda: layer_with(o=torch.ones(96, 64).bfloat16()), "o must have the shape [96, 192]"),
        (lambda: layer_with(router=torch.ones(4, 96)), "router has 4 rows"),
        (lambda: layer_with(attention=None), "attention must be a PagedAttention"),
    ],
)
def test_a_wrong_weight_or_setting_is_named(build, words):
    with pytest.raises((TypeError, ValueError), match=f"^{re.escape(words)}"):
        build()


def checkpoint(gate_up, down, names=("gate_proj", "up_proj", "down_proj")):
    tensors = {}
    for expert in range(len(down.codes)):
        own = [[part[expert].chunk(2)[half] for part in gate_up] for half in (0, 1)] + [[part[expert] for part in down]]
        for name, parts in zip(names, own, strict=True):
            for part, tensor in zip(("weight", "weight_scale", "weight_scale_2"), parts, strict=True):
                tensors[f"{PREFIX}.{expert}.{name}.{part}"] = tensor.clone()
            tensors[f"{PREFIX}.{expert}.{name}.input_scale"] = torch.ones(())
    return tensors


def stacked_checkpoint(gate_up, down):
    parts = "", "_weight_scale", "_weight_scale_2"
    named = ("gate_up_proj", gate_up), ("down_proj", down)
    return {
        f"{PREFIX}.{name}{part}": tensor for name, weight in named for part, tensor in zip(parts, weight, strict=True)
    }


@pytest.mark.parametrize(
    "layout", [checkpoint, lambda *weights: checkpoint(*weights, ("w1", "w3", "w2")), stacked_checkpoint]
)
def test_experts_load_from_the_shards_of_a_modelopt_checkpoint(tmp_path, layout):
    weights = modules.draw_nvfp4(CPU, 4, 64, 32)
    tensors = list(layout(*weights).items())
    for shard in range(2):
        save_file(dict(tensors[shard::2]), tmp_path / f"model-{shard}.safetensors")
    for chosen, rows in ((None, slice(None)), (range(1, 3), slice(1, 3))):
        gate_up, down = (type(weight)(*(part[rows] for part in weight)) for weight in weights)
        loaded = Nvfp4Experts.from_modelopt(tmp_path, PREFIX, experts=chosen, device="cpu")
        modules.assert_same(loaded, Nvfp4Experts(gate_up=gate_up, down=down, first_expert=rows.start or 0))
    with pytest.raises(ValueError, match=r"experts\.4\.\w+\.weight$|has 4 experts"):
        Nvfp4Experts.from_modelopt(tmp_path, PREFIX, experts=range(2, 5), device="cpu")
    with pytest.raises(ValueError, match=r"has no tensor elsewhere\.0\.gate_proj\.weight$"):
        Nvfp4Experts.from_modelopt(tmp_path, "elsewhere", device="cpu")
