"""Moving a submission's CUDA graph to the replayer. The red team tries the whole of it on a GPU."""

import ctypes
import re
import struct
import subprocess
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelproof.judge import driver
from kernelproof.judge.graphs import export, mirror
from kernelproof.judge.graphs.cubins import variables_in
from kernelproof.judge.graphs.description import Span
from kernelproof.judge.graphs.mirror import covering
from kernelproof.judge.graphs.rebuild import Moves
from kernelproof.judge.graphs.replayer import batches
from kernelproof.judge.guards.memory import copy_into, poison
from kernelproof.judge.link.faults import cause_of
from kernelproof.judge.messages import Unusable

SPANS = st.lists(st.builds(Span, st.integers(0, 60), st.integers(0, 20)), max_size=6)


def addresses(spans):
    return [address for span in spans for address in range(span.address, span.end)]


@given(SPANS)
def test_the_mirror_maps_each_granule_that_is_used_once_and_no_other(spans):
    used = {address // 8 for address in addresses(spans)}
    assert addresses(covering(spans, 8)) == [8 * granule + offset for granule in sorted(used) for offset in range(8)]


def test_a_machine_that_has_no_addresses_for_the_mirror_is_no_fault_of_the_submission(monkeypatch):
    monkeypatch.setattr(mirror, "HELD_BYTES", 1 << 62)
    with pytest.raises(Exception, match="ulimit -v") as raised:
        mirror.Mirror()
    assert isinstance(cause_of(raised.value), Unusable)


@given(SPANS, st.integers(1, 30))
def test_batches_carry_every_byte_once_and_none_is_too_large(spans, most):
    found = list(batches(spans, most))
    carried = [Span(spans[piece.content].address + piece.offset, piece.size) for batch in found for piece in batch]
    assert addresses(carried) == addresses(spans)
    assert all(0 < sum(piece.size for piece in batch) <= most for batch in found)


def test_only_tensors_that_both_trees_have_are_copied():
    targets = [{"new": torch.zeros(1), "kept": torch.zeros(1), "schedule": torch.zeros(1), "size": 3}]
    copy_into(targets, [{"new": torch.ones(1), "schedule": None, "other": torch.ones(1), "size": 4}])
    assert targets == [{"new": 1, "kept": 0, "schedule": 0, "size": 3}]


def test_parameters_are_the_same_bytes_from_pointers_and_from_one_buffer(monkeypatch):
    layout = [(0, 0, 4), (0, 8, 8), (1, None, None)]  # the driver's status, offset and size for each index
    monkeypatch.setattr(driver, "bindings", lambda: SimpleNamespace(cuFuncGetParamInfo=lambda _, index: layout[index]))
    expected = struct.pack("iq", 7, -9)
    values, buffer, size = (ctypes.c_int(7), ctypes.c_int64(-9)), ctypes.c_buffer(expected), ctypes.c_size_t(16)
    pointers = (ctypes.c_void_p * 2)(*map(ctypes.addressof, values))
    extra = (ctypes.c_size_t * 5)(2, ctypes.addressof(size), 1, ctypes.addressof(buffer), 0)
    by_pointers = SimpleNamespace(func=None, kernelParams=ctypes.addressof(pointers), extra=0)
    by_buffer = SimpleNamespace(func=None, kernelParams=0, extra=ctypes.addressof(extra))
    assert export._parameters(by_pointers) == export._parameters(by_buffer) == expected


def test_a_parameter_that_points_into_a_variable_follows_it():
    moved = Moves({Span(1000, 8): 5000}).parameters(struct.pack("4Qi", 999, 1000, 1007, 1008, 1000))
    assert moved == struct.pack("4Qi", 999, 5000, 5007, 1008, 1000)


def test_an_output_that_is_a_negated_view_is_poisoned():
    poison(output := torch.ones(2, dtype=torch.complex64).conj().imag)
    assert output.isnan().all()


def test_a_node_that_cannot_be_replayed_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    monkeypatch.setattr(driver, "call", lambda *_: SimpleNamespace(name="CU_GRAPH_NODE_TYPE_HOST"))
    with pytest.raises(NotImplementedError, match=re.escape("its graph has a HOST node")):
        export.Exporter(None)._node(None)


def test_every_kind_of_variable_is_found_in_a_cubin(tmp_path):
    knobs = pytest.importorskip("triton.knobs")
    (tmp_path / "variables.ptx").write_text("""
        .version 8.0
        .target sm_90
        .address_size 64
        .visible .global .u32 zeroed;
        .visible .global .u32 initialised = 3;
        .visible .const .u32 table[2] = {1, 2};
        .visible .entry kernel(.param .u64 parameter) { ret; }
    """)
    subprocess.run([knobs.nvidia.ptxas.path, "-arch=sm_90", "variables.ptx", "-o", "out"], cwd=tmp_path, check=True)
    assert sorted(variables_in((tmp_path / "out").read_bytes())) == ["initialised", "table", "zeroed"]
