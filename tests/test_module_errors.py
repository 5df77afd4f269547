"""Wrong arguments and wrong files get an error that names them."""

import importlib
import re

import pytest
import torch
import triton

from muse_kernels import DecoderLayer, Linear, Mxfp4Weight, Nvfp4Experts, PagedAttention, Swiglu, api
from muse_kernels.api import checks
from support import modules
from support.interpreted import run_on_the_cpu

CPU = torch.device("cpu")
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
            if fault != "stride" or (spoiled[place].numel() > 1 and not isinstance(module, Linear)):
                with pytest.raises((TypeError, ValueError), match=f"^{re.escape(name)} must "):
                    module.op(*spoiled)


def test_inputs_that_are_not_on_a_hopper_gpu_are_named():
    for (module, arguments, options), names in zip(modules.small_calls(CPU), NAMES, strict=True):
        with pytest.raises(ValueError, match=f"^{names[0]} must be on a Hopper GPU"):
            module(*arguments, **options)


def test_the_interpreter_as_triton_ships_it_is_refused():
    assert "13 calls are refused" in run_on_the_cpu("support.stock_interpreter")


@pytest.mark.gpu
def test_an_input_on_another_device_or_out_of_alignment_is_named():
    for (module, arguments, options), names in zip(modules.small_calls(torch.device("cuda", 0)), NAMES, strict=True):
        right = module.arguments(*arguments, **options)
        for place, name in enumerate(names):
            with pytest.raises(ValueError, match=f"^{re.escape(name)} must be on "):
                module.op(*right[:place], right[place].cpu(), *right[place + 1 :])
        shifted = right[0].new_empty(right[0].numel() + 1)[1:].view_as(right[0]).copy_(right[0])
        if isinstance(module, Linear):  # which takes any address
            torch.testing.assert_close(module.op(shifted, *right[1:]), module.op(*right), atol=1e-2, rtol=1e-2)
        else:
            with pytest.raises(ValueError, match=f"^{names[0]} must start at a multiple of 16 bytes"):
                module.op(shifted, *right[1:])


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
        (lambda: experts_with(down=lambda down: Mxfp4Weight(*down[:2])), "down.scales must be torch.float8_e8m0fnu"),
        (lambda: experts_with(down_bias=lambda _: torch.ones(32)), "down_bias must have the shape [2, 32]"),
        (lambda: experts_with(swiglu=lambda _: 7.0), "swiglu must be a Swiglu"),
        (
            lambda: experts_with(swiglu=lambda _: Swiglu(limit=-1)),
            "swiglu must have finite numbers and no negative limit",
        ),
        (lambda: experts_with(swiglu=lambda _: Swiglu(alpha=torch.nan)), "swiglu must have finite numbers"),
        (lambda: layer_with(o=torch.ones(96, 64).bfloat16()), "o must have the shape [96, 192]"),
        (lambda: layer_with(router=torch.ones(4, 96)), "router has 4 rows"),
        (lambda: layer_with(attention=None), "attention must be a PagedAttention"),
    ],
)
def test_a_wrong_weight_or_setting_is_named(build, words):
    with pytest.raises((TypeError, ValueError), match=f"^{re.escape(words)}"):
        build()
