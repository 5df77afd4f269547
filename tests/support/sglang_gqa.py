"""Calls SGLang's own attention layer and FlashAttention backend on a CPU, with the plug-in's `gqa` in FA3's place.

Run as `python -m support.sglang_gqa cpu`. The inputs and checks are those of the board `paged_gqa`.
"""

from unittest import mock

import torch

from support.sglang_calls import DEVICE, E4M3, server_state, spy  # isort: skip  (which starts the interpreter)
from kernelproof.judge.guards.memory import cloned
from kernelproof.shipped.paged_gqa import cases, inputs, reference
from support.odd_shapes import assert_holds
from support.sglang_layers import import_layers, load_plugin


def check(layer_name, q_len, is_stored_already=False):
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

    from muse_kernels.servers.sglang.gqa import adopt, forward

    data = inputs.make_inputs(DEVICE, 0, layer_name, requests=2, context=150, q_len=q_len, page=4, needles=True)
    config, tokens = data["config"], len(data["cache_loc"])
    layer = RadixAttention(8, data["q"].shape[3], config["sm_scale"], 1, 0, sliding_window_size=config["window"] - 1)
    if data["k_cache"].dtype == E4M3:
        layer.k_scale, layer.v_scale = data["k_scale"], data["v_scale"]
    state = cloned(data) | {
        "qkv": torch.cat([data[x] for x in "qkv"], dim=2).flatten(2),
        "positions": data["cache_loc"],
    }
    state["config"] = {"q_len": q_len, "page_size": 4, "batch": 2}
    for x in "kv" if is_stored_already else ():
        state[f"{x}_cache"].flatten(0, 1)[data["cache_loc"]] = data[x].flatten(0, 1)
    backend, (_, qkv, batch), after, reserved = server_state(state, padded_rows=1)
    backend.token_to_kv_pool = type("MHATokenToKVPool", (), {})()
    before, (q, k, v) = cloned(reserved), qkv.split([size * layer.head_dim for size in (8, 1, 1)], dim=1)
    options = {} if data["sinks"] is None else {"sinks": data["sinks"]}

    assert adopt(layer) is None
    with forward_context(ForwardContext(backend)), spy("muse_kernels.api.serving.attention", "gqa_attention") as kernel:
        out = layer(
            q, *(x * torch.nan if is_stored_already else x for x in (k, v)), batch, not is_stored_already, **options
        )
    assert kernel.called and all(torch.equal(a.float(), b.float()) for a, b in zip(before, reserved, strict=True))
    assert_holds(reference.check(data, after, out[:tokens].view(data["q"].shape)))
    assert forward(mock.Mock(return_value="FA3"), backend, q, k, v, layer, batch, return_lse=True) == "FA3"


if __name__ == "__main__":
    import_layers()
    load_plugin("gqa", hooks=3)
    check(cases.SLIDING, 1, is_stored_already=True)
    check(cases.FULL, 1)
    check(cases.FP8_CACHE, 3)
    print("gqa holds")
