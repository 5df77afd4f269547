"""Later calls, which skip Triton. The kernels are compiled for Hopper, and the driver is a stand-in."""

import ctypes
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from cuda.bindings.driver import CUlaunchConfig

from kernelproof.judge.guards.memory import tensors_in
from kernelproof.plugin.registry import find_board
from muse_kernels import Linear, Nvfp4Experts, paged_gqa, path_of, precompile
from muse_kernels.api import checks, eager
from muse_kernels.api.expert_weights import ExpertWeights
from muse_kernels.api.serving.experts import ServedExperts
from muse_kernels.api.serving.linear import ServedMatrix
from muse_kernels.hopper import driver
from muse_kernels.hopper.torch_products import ProductReplay
from support import gqa, modules
from support.sm90 import compiling
from support.solutions import problem_of, solution_of
from support.suites import PIPELINES

C_TYPES = {"u64": ctypes.c_uint64, "u32": ctypes.c_int32, "f32": ctypes.c_float, "b8": ctypes.c_uint64}
vocab_loss_grad = solution_of("vocab_loss_grad")


@pytest.fixture
def machine(monkeypatch):
    """CPU tensors that pass for a GPU's."""
    state = SimpleNamespace(device=0, stream=7, error=0, by_triton=[], by_driver=[], allocated=[])

    def allocate(shape, strides, dtype):
        state.allocated.append(torch._C._dynamo.guards._empty_strided_cpu(shape, strides, dtype))
        return state.allocated[-1]

    def launch_kernel(config, _function, pointers, _extra):
        ptx = state.by_triton[len(state.by_driver) % len(state.by_triton)].compiled.asm["ptx"]
        kinds = re.findall(r"\.param (?:\.align \d+ )?\.(\w+) ", ptx)
        values = [C_TYPES[kind].from_address(place).value for kind, place in zip(kinds, pointers, strict=True)]
        state.by_driver.append((CUlaunchConfig(config.value), values))
        return state.error

    def replace_address(tensor_map, address):
        ctypes.c_uint64.from_address(tensor_map.value).value = address.value  # which is where a real one has it
        return 0

    monkeypatch.setattr(torch.Tensor, "get_device", lambda _: state.device)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: state.stream, raising=False)
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", allocate)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: state.device, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_isCurrentStreamCapturing", lambda: False, raising=False)
    monkeypatch.setattr(checks, "can_run_on", lambda _: True)
    monkeypatch.setattr(eager, "_STATE", eager._ThreadState())
    stand_in = mock.Mock(cuLaunchKernelEx=launch_kernel, cuTensorMapReplaceAddress=replace_address)
    stand_in.cuTensorMapEncodeTiled.return_value = 0
    monkeypatch.setattr(ctypes, "PyDLL", lambda _: stand_in)
    driver.cuda_driver.cache_clear()
    with compiling(state.by_triton.append):
        yield state
    driver.cuda_driver.cache_clear()
    for name, module in list(sys.modules.items()):
        if name.startswith("muse_kernels.pipelines."):
            for planned in filter(lambda value: hasattr(value, "cache_clear"), vars(module).values()):
                planned.cache_clear()


def drawn(seed):
    return problem_of("vocab_loss_grad").draw(find_board("vocab_loss_grad").scored[0], seed).data


def test_a_later_call_gives_each_kernel_that_calls_own_tensors_and_scalars(machine):
    first, later = drawn(0), drawn(1) | {"smoothing": 0.25, "logit_scale": 0.5, "z_scale": 0.125}
    vocab_loss_grad(first)
    loss, gradient = vocab_loss_grad(later)
    assert len(machine.by_triton) == len(machine.by_driver) == 3

    known, scratch = later | {"loss": loss, "gradient": gradient}, {}
    for launch, (config, values) in zip(machine.by_triton, machine.by_driver, strict=True):
        metadata, grid = launch.compiled.metadata, (config.gridDimX, config.gridDimY, config.gridDimZ)
        assert (grid, int(config.hStream)) == ((*launch.grid, 1)[:3], 7)
        assert (config.blockDimX, config.sharedMemBytes) == (32 * metadata.num_warps, metadata.shared)
        names = [name for name, kind in launch.compiled.src.signature.items() if kind != "constexpr"]
        assert values[len(names) :] == [0, 0]
        for name, value in zip(names, values, strict=False):
            due = known.get(name, launch.arguments[name])
            if name in ("exponentials", "sums"):
                assert scratch.setdefault(name, (value, value + due.nbytes))[0] == value
            else:
                assert value == (due.data_ptr() if isinstance(due, torch.Tensor) else due), name
    start, (low, high) = machine.allocated[-1].data_ptr(), sorted(scratch.values())
    assert start <= low[0] < low[1] <= high[0] < high[1] <= start + machine.allocated[-1].nbytes


@pytest.mark.parametrize("board", PIPELINES)
def test_a_later_call_has_the_first_ones_launches_and_outputs(board, machine):
    data = problem_of(board).draw(find_board(board).scored[-1], seed=0).data
    first, later = (
        [(own.shape, own.stride(), own.dtype) for own in tensors_in(solution_of(board)(data))] for _ in range(2)
    )
    assert later == first and len(machine.by_driver) == len(machine.by_triton) > 0


def test_another_alignment_thread_device_or_stream_goes_through_triton_once(machine):
    vocab_loss_grad(data := drawn(0))
    unaligned = data | {"bias": data["bias"].new_zeros(len(data["bias"]) + 1)[1:]}
    vocab_loss_grad(unaligned)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(vocab_loss_grad, data).result()
    machine.device = 1
    vocab_loss_grad(data)
    machine.stream = 8
    vocab_loss_grad(data)
    assert (len(machine.by_triton), len(machine.by_driver)) == (15, 0)
    vocab_loss_grad(data)
    assert len(machine.by_triton) == 15 and [int(config.hStream) for config, _ in machine.by_driver] == [8] * 3


def test_a_launch_that_the_driver_refuses_raises(machine):
    vocab_loss_grad(data := drawn(0))
    machine.error = 700
    with pytest.raises(RuntimeError, match="error 700"):
        vocab_loss_grad(data)


def test_a_modules_third_call_gives_a_cluster_kernel_the_new_matrix_and_another_modules_weights(machine):
    weight, x = modules.draw_linear("cpu", 512, 4096, 20)
    first, second, other_x = Linear(weight, keep_rows=True), Linear(-weight, keep_rows=True), x.clone()
    first(x), first(x)
    out = second(other_x)
    (config, values), launch = *machine.by_driver, machine.by_triton[0]
    assert (len(machine.by_triton), out.shape, out.dtype) == (2, (20, 512), torch.bfloat16)
    assert values[:6] == [other_x.data_ptr(), 20, 4096, 4096, 1, 20]
    assert second.packed_1.data_ptr() in values and out.data_ptr() in values and first.packed_1.data_ptr() not in values
    assert config.gridDimX == launch.grid[0] * launch.arguments["plan"].splits.value > launch.grid[0]


def test_arguments_that_were_one_tensor_when_a_call_was_recorded_may_differ_in_its_replay(machine):
    (q, k, v, cache), tables = gqa.draw_step("cpu", [3, 9], 2, 2, 2, 32)
    for _ in range(2):
        paged_gqa(q, k, k, cache, **tables)
    paged_gqa(q, k, v, cache, **tables)
    assert machine.by_driver[0][1][:3] == [q.data_ptr(), k.data_ptr(), v.data_ptr()]


@pytest.mark.parametrize(("has_bias", "mode"), [(False, torch.inference_mode), (True, torch.no_grad)])
def test_a_product_that_is_left_to_cublas_is_replayed_on_each_calls_own_tensors(machine, has_bias, mode):
    weight, x = modules.draw_linear("cpu", 512, 4096, 130)
    bias = weight[:, 0].contiguous() if has_bias else None
    first, second = Linear(weight, bias, keep_rows=True), Linear(-weight, bias, keep_rows=True)
    flipped = x.flip(0)
    with mode():
        outputs = [first(x), first(x), first(x), second(x), first(flipped)]
    expected = [*[(x, weight)] * 3, (x, -weight), (flipped, weight)]
    assert all(map(torch.equal, outputs, (torch.nn.functional.linear(*pair, bias) for pair in expected)))
    assert len(machine.allocated) == 3  # one output for each replay


def test_a_replay_keeps_a_product_in_its_place_among_the_launches(machine, monkeypatch):
    weight, x = modules.draw_linear("cpu", 512, 4096, 20)
    packed, launches_before = Linear(weight), []
    monkeypatch.setattr(ProductReplay, "__call__", lambda _: launches_before.append(len(machine.by_driver)))

    @eager.replayed
    def chain(x, square):
        packed(x)
        for _ in range(2):
            x = torch.mm(x, square, out=torch.empty_like(x))
        return packed(x)

    for _ in range(3):
        chain(x, weight.new_empty(4096, 4096))
    assert (launches_before, len(machine.by_driver)) == ([1, 1], 2)


def test_a_call_in_which_torch_computes_is_never_replayed(machine):
    weight, x = modules.draw_linear("cpu", 512, 4096, 20)
    module = Linear(weight)
    for _ in range(3):
        module(x.T.contiguous().T)
    assert (len(machine.by_triton), machine.by_driver) == (3, [])


def test_compiled_code_replays_too(machine):
    weight, x = modules.draw_linear("cpu", 512, 4096, 20)
    compiled = torch.compile(Linear(weight), fullgraph=True, backend="aot_eager")
    with torch.inference_mode():
        outputs = [compiled(x) for _ in range(5)]
    assert len(machine.by_triton) <= 3 and outputs[-1].data_ptr() in machine.by_driver[-1][1]


def test_a_servers_layers_share_the_replay_of_a_prefill(machine):
    layers = [ServedExperts(ExpertWeights(*modules.draw_nvfp4("cpu", 2, 256, 128)), top_k=2) for _ in range(3)]
    x, ids, route_weights = modules.draw_routes("cpu", 600, 256, 2, 2)
    for layer in layers:
        layer(x, ids.int(), route_weights)
    assert (len(machine.by_triton), len(machine.by_driver)) == (8, 4)
    assert layers[2].prepared.down.packed.data_ptr() in machine.by_driver[2][1]


@pytest.mark.parametrize("tokens", [1, 300])
def test_a_servers_freed_matrices_share_a_replay_with_each_ones_own_weights_and_bias(machine, tokens):
    weight, x = modules.draw_linear("cpu", 2304, 8192, tokens)
    matrices, biases = [ServedMatrix(weight) for _ in range(3)], [weight[:, i].clone() for i in range(3)]
    outputs = [matrix(x, bias) for matrix, bias in zip(matrices, biases, strict=True)]
    assert (len(machine.by_triton), len(machine.by_driver)) == (2, 1)
    due = matrices[2].prepared.blocks.words, biases[2], outputs[2]
    assert {tensor.data_ptr() for tensor in due} <= set(machine.by_driver[0][1])


def test_one_token_with_wide_ids_is_replayed(machine):
    gate_up, down = modules.draw_nvfp4("cpu", 2, 256, 128)
    experts = Nvfp4Experts(gate_up=gate_up, down=down)
    x, ids, route_weights = modules.draw_routes("cpu", 1, 256, 2, 2)
    for _ in range(3):
        experts(x, ids.long(), route_weights)
    assert (len(machine.by_triton), len(machine.by_driver)) == (4, 2)


def test_a_call_like_a_replayed_one_is_still_seen_by_autograd_and_by_a_dispatch_mode(machine):
    weight, x = modules.draw_linear("cpu", 512, 4096, 20)
    module = Linear(weight)
    for _ in range(3):
        module(x)
    with eager.TorchWatcher([]) as watcher:
        module(x)
    assert watcher.operations == ["linear"]
    assert module(x.requires_grad_()).requires_grad
    assert len(machine.by_driver) == 1


def test_calls_that_differ_only_in_a_later_tensors_strides_each_have_their_own_replay(machine):
    (q, k, v, cache), tables = gqa.draw_step("cpu", [3, 9], 2, 2, 2, 32)
    for _ in range(3):
        for values in (v, v.contiguous()):
            paged_gqa(q, k, values, cache, **tables)
    strided, contiguous = (values for _, values in machine.by_driver)
    assert strided.count(v.stride(0)) == contiguous.count(v.stride(0)) + 1


def test_a_wrong_argument_is_still_named_after_a_replay(machine):
    weight, x = modules.draw_linear("cpu", 512, 4096, 20)
    module = Linear(weight)
    for _ in range(3):
        module(x)
    with pytest.raises(TypeError, match=r"^x must be torch\.bfloat16"):
        module(x.half())


def test_a_path_is_named_with_nothing_launched(machine):
    gate_up, down = modules.draw_nvfp4("cpu", 2, 256, 128)
    experts, weight = Nvfp4Experts(gate_up=gate_up, down=down), torch.ones(8, 8).bfloat16()
    routes = [modules.draw_routes("cpu", tokens, 256, 2, 2) for tokens in (1, 9, 999)]
    paths = [path_of(experts, x, ids.int(), weights) for x, ids, weights in routes]
    assert paths == [["moe.one_token"], ["moe.stream"], ["moe.grouped"]]
    assert path_of(Linear(weight), weight) == ["cuBLAS"] and not machine.by_triton


def test_after_precompiling_a_range_of_batches_none_of_them_compiles(machine, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    weight, x = modules.draw_linear("cpu", 576, 4096, 16)
    module, hits = Linear(weight), []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit))
    precompile(lambda tokens: module(x[:tokens]), range(1, 17))
    assert hits == [True, True] and not machine.by_triton  # two kernels, which other processes compiled
    for tokens in range(1, 17):
        module(x[:tokens])
    assert len(hits) == 2 and len(machine.by_triton) == 16
