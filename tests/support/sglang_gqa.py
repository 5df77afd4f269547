"""Calls SGLang's own attention layer and FlashAttention backend on a CPU, with the plug-in's `gqa` in FA3's place.

Run as `python -m support.sglang_gqa cpu`. The inputs and checks are those of the board `paged_gqa`.
"""

import functools
from unittest import mock

import torch

from support.sglang_calls import DEVICE, E4M3, bare, server_state, spy  # isort: skip  (which starts the interpreter)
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


def _micro_batch(seed, context):
    """A backend, with a batch and its queries, keys and values, and that backend's cache."""
    data = inputs.make_inputs(DEVICE, seed, cases.FULL, requests=1, context=context, q_len=1, page=4, needles=False)
    data |= {"qkv": torch.cat([data[x] for x in "qkv"], dim=2).flatten(2), "positions": data["cache_loc"]}
    backend, (_, qkv, batch), _, _ = server_state(data | {"config": {"q_len": 1, "page_size": 4, "batch": 1}}, 0)
    backend.token_to_kv_pool = type("MHATokenToKVPool", (), {})()
    vars(batch).update(
        dict.fromkeys(("global_num_tokens_cpu", "moe_num_token_non_padded", "num_token_non_padded")),
        **dict.fromkeys(("tbo_parent_token_range", "tbo_parent_dp_offset")),
        global_dp_buffer_len=1,
        tbo_padded_len=1,
        dp_padding_mode=mock.Mock(),
    )
    return backend, batch, qkv.split([size * data["q"].shape[3] for size in (8, 1, 1)], dim=1)


def check_tables():
    """The lengths and slots that reach the kernel, which `check` holds to the reference."""
    from sglang.srt.batch_overlap import operations
    from sglang.srt.layers.attention.tbo_backend import TboAttnBackend
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context, get_attn_backend

    from muse_kernels.servers.sglang import gqa

    backends, batches, tensors = zip(_micro_batch(0, 10), _micro_batch(1, 50), strict=True)
    head_dim, given = tensors[0][1].shape[1], []
    layers = torch.nn.ModuleList(RadixAttention(8, head_dim, 1.0, 1, index) for index in range(3))
    assert gqa.adopt(layers) is None

    def attend(layer, state, forward_batch):
        with mock.patch.object(gqa, "ordinary_attention") as kernel:
            layer(*tensors[0], forward_batch)
        *_, lengths, slots = kernel.call_args.args[2].paged
        assert torch.equal(lengths + 1, get_attn_backend().forward_metadata.cache_seqlens_int32)
        assert slots.tolist() == forward_batch.out_cache_loc.tolist()
        given.append(lengths)
        return {"forward_batch": forward_batch}

    steps = []
    for layer in layers:
        steps += functools.update_wrapper(functools.partial(attend, layer), attend), operations.YieldOperation()
    with (
        forward_context(ForwardContext(bare(TboAttnBackend, children=backends))),
        mock.patch.object(operations, "set_dp_buffer_len"),
    ):
        operations.execute_overlapped_operations([{"forward_batch": x} for x in batches], [steps[:-1]] * 2, [0, 0])
    assert len(given) == 6 and len(set(map(id, given))) == 2, "each micro-batch makes its tables once"

    with forward_context(ForwardContext(backends[0])):
        backends[0].forward_metadata.cache_seqlens_int32 += 1  # the next pass, in a graph's buffers
        attend(layers[0], None, batches[0])
        backends[0].forward_metadata = backends[1].forward_metadata  # a pass that begins at a later layer
        attend(layers[1], None, batches[1])

    layers.append(RadixAttention(8, 72, 1.0, 1, 3))
    assert gqa.adopt(layers)[:2] == (1, 4)


if __name__ == "__main__":
    import_layers()
    load_plugin("gqa", hooks=3)
    check(cases.SLIDING, 1, is_stored_already=True)
    check(cases.FULL, 1)
    check(cases.FP8_CACHE, 3)
    print("gqa holds")
    check_tables()
    print("micro-batches keep their tables")
