"""The public modules give right answers, as operators, compiled, in graphs and on several streams."""

from unittest import mock

import pytest
import torch
import triton

from muse_kernels import Linear, Nvfp4Experts, PagedAttention
from muse_kernels.api import eager
from support import modules
from support.archives import REPOSITORY
from support.interpreted import run_interpreted, run_python
from support.manual import commands_of, named_example

GPU = torch.device("cuda", 0)
CHECKS = ["linears", "biases", "attentions", "experts", "layers", "boards_layer", "operators", "compiled", "saved"]
CHECKS += ["padded_rows", "freed_pages", "wide_ids", "autocast", "negative_lengths", "strided_inputs"]
EXAMPLES = [script.removeprefix("examples/") for _, script in commands_of(named_example("examples"))]


@pytest.mark.parametrize("check", CHECKS)
def test_under_the_interpreter(check):
    run_interpreted(f"support.modules:{check}")


@pytest.mark.gpu
@pytest.mark.parametrize("check", CHECKS)
def test_on_the_gpu(check):
    getattr(modules, check)(GPU)


@pytest.mark.parametrize(("n", "k", "dtype"), [(512, 4096, torch.bfloat16), (5, 7, torch.float32)])
def test_a_linear_has_the_sizes_of_torchs_whether_packed_or_loaded(n, k, dtype, tmp_path):
    theirs = torch.nn.Linear(k, n, dtype=dtype)
    (ours := Linear(theirs.weight, theirs.bias)).save(tmp_path / "linear")
    for module in (ours, Linear.load(tmp_path / "linear", "cpu")):
        assert (module.in_features, module.out_features) == (theirs.in_features, theirs.out_features)


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_under_the_interpreter(example):
    assert run_interpreted(str(REPOSITORY / "examples" / example))


@pytest.mark.gpu
@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_on_the_gpu(example):
    assert run_python(REPOSITORY / "examples" / example)


@pytest.mark.gpu
def test_the_compilers_own_graphs_leave_the_scratch_memory_alone():
    for module, arguments, options in modules.small_calls(GPU):
        compiled = torch.compile(module, fullgraph=True, mode="reduce-overhead")
        for _ in range(4):
            torch.testing.assert_close(compiled(*arguments, **options), module(*arguments, **options), atol=0, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 40])
def test_the_compilers_own_graph_holds_the_tuned_experts(tokens):
    gate_up, down = modules.draw_nvfp4(GPU, 32, 1024, 512)
    experts = Nvfp4Experts(gate_up=gate_up, down=down)
    torch.compiler.reset()
    compiled = torch.compile(experts, fullgraph=True, mode="reduce-overhead")
    for seed in range(4):
        arguments = modules.draw_routes(GPU, tokens, 1024, 32, 8, seed)
        torch.testing.assert_close(compiled(*arguments), experts(*arguments), atol=0, rtol=0)
    with mock.patch.object(eager, "_call") as call:
        compiled(*arguments)
    assert not call.called


@pytest.mark.gpu
def test_a_replay_gives_what_the_operator_gives_for_other_tensors_and_skips_triton():
    for module, arguments, options in modules.small_calls(GPU):
        first, *rest = arguments
        for _ in range(2):
            module(*arguments, **options)
        other = first.flip(-1)
        expected = module.op(*module.arguments(other, *rest, **options))
        with mock.patch.object(triton.JITFunction, "run", autospec=True, side_effect=triton.JITFunction.run) as run:
            torch.testing.assert_close(module(other, *rest, **options), expected, atol=0, rtol=0)
        if first.shape[-1] >= 1024 or isinstance(module, PagedAttention):  # torch pads the smallest experts' inputs
            assert not run.called


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 30, 100, 700])
def test_replays_of_each_dense_kernel_follow_their_input_and_their_module(tokens):
    weight, x = modules.draw_linear(GPU, 2304, 4096, tokens)
    for sign in (1, 1, 1, -1, 1):
        x, module = x.roll(1, 1), Linear(sign * weight)
        assert torch.equal(module(x), module.op(*module.arguments(x)))


@pytest.mark.gpu
def test_packing_takes_at_most_a_gigabyte_beside_the_weights_and_their_packed_copy():
    gate_up, down = modules.draw_nvfp4(GPU, 8, 4096, 14336)
    weight = torch.randn(151_936, 4096, dtype=torch.bfloat16, device=GPU)
    for build in (lambda: Nvfp4Experts(gate_up=gate_up, down=down), lambda: Linear(weight)):
        torch.cuda.reset_peak_memory_stats()
        module = build()
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 1e9, module


def whole_gpu_calls():
    """Two of each kernel whose CTAs fill the GPU and wait for one another, on different inputs."""
    gate_up, down = modules.draw_nvfp4(GPU, 8, 4096, 4096)
    experts, attention = Nvfp4Experts(gate_up=gate_up, down=down), PagedAttention(q_heads=16, kv_heads=2)

    def call_for(seed):
        routes = modules.draw_routes(GPU, 16, 4096, 24, 8, seed)
        qkv, cache, tables = modules.draw_step(GPU, [20_000] * 4, 1, 16, 2, 64, seed=seed)
        return lambda: (experts(*routes), attention(qkv, cache, **tables))

    return [call_for(seed) for seed in (1, 2)]


@pytest.mark.gpu
@pytest.mark.parametrize("in_graphs", [False, True], ids=["eagerly", "in graphs captured on one stream"])
def test_two_streams_that_run_the_same_modules_at_once_do_not_disturb_each_other(in_graphs):
    calls, streams = whole_gpu_calls(), [torch.cuda.Stream() for _ in range(2)]
    expected = [call() for call in calls]

    def captured(call):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = call()
        return lambda: graph.replay() or [output.clone() for output in outputs]

    calls, found = list(map(captured, calls)) if in_graphs else calls, []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)  # so that both queues are full before either starts
    for _ in range(100):
        for call, stream, due in zip(calls, streams, expected, strict=True):
            with torch.cuda.stream(stream):
                found += zip(call(), due, strict=True)
    torch.cuda.synchronize()
    assert all(torch.equal(*pair) for pair in found)


@pytest.mark.gpu
@pytest.mark.parametrize("sms", [16, 64])
def test_a_green_context_gives_the_same_answers_and_does_not_hang(sms):
    assert f"{sms} SMs hold" in run_python("-m", "support.green_context", sms)


@pytest.mark.gpu
def test_each_stream_and_each_capture_has_scratch_memory_of_its_own():
    from muse_kernels.api.streams import launching_on
    from muse_kernels.hopper.scratch import zeroed_scratch

    def scratch():
        with launching_on(GPU):
            return zeroed_scratch(5000, GPU)

    held, graphs = [zeroed_scratch(5000, GPU), scratch()], [torch.cuda.CUDAGraph() for _ in range(2)]
    with torch.cuda.stream(torch.cuda.Stream()):
        held.append(scratch())
    for graph in graphs:
        with torch.cuda.graph(graph):
            held.append(scratch())
            assert scratch() is held[-1]
    assert len({buffer.data_ptr() for buffer in held}) == 5
