"""A plan's later calls, which skip Triton. The kernels are compiled for Hopper, and the driver is a stand-in."""

import ctypes
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings.driver import CUlaunchConfig

from kernelproof.judge.guards.memory import tensors_in
from kernelproof.plugin.registry import find_board
from muse_kernels.pipelines import driver
from support.sm90 import compiling
from support.solutions import problem_of, solution_of
from support.suites import PIPELINES

C_TYPES = {"u64": ctypes.c_uint64, "u32": ctypes.c_int32, "f32": ctypes.c_float}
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
        kinds = re.findall(r"\.param \.(\w+) ", ptx)
        values = [C_TYPES[kind].from_address(place).value for kind, place in zip(kinds, pointers, strict=True)]
        state.by_driver.append((CUlaunchConfig(config.value), values))
        return state.error

    monkeypatch.setattr(torch.Tensor, "get_device", lambda _: state.device)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: state.stream, raising=False)
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", allocate)
    monkeypatch.setattr(driver, "_launch_kernel", lambda: launch_kernel)
    with compiling(state.by_triton.append):
        yield state
    for name, module in list(sys.modules.items()):
        if name.startswith("muse_kernels.pipelines.") and name.endswith(".launches"):
            module._plan.cache_clear()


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
