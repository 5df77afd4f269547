"""The digest of machine code, with which a refactoring is shown to change no launch."""

from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import JITFunction

from support import machine_code
from support.sm90 import compiling
from support.suites import SHIPPED


@triton.jit
def _scale(x, factor):
    tl.store(x, tl.load(x) * factor)


@triton.jit
def _renamed_scale(values, multiplier):
    product = tl.load(values) * multiplier
    tl.store(values, product)


@triton.jit
def _shift(x, factor):
    tl.store(x, tl.load(x) + factor)


def digest_of(kernel, grid=(1,), factor=2.0):
    with compiling((launches := []).append):
        kernel[grid](torch.empty(1), factor)
    return machine_code.digest(*launches)


@pytest.fixture(params=[False, True], ids=["SASS", "IR"])
def each_form(request, monkeypatch):
    """A kernel is known by its SASS, or by its IR where the SASS would vary between runs."""
    monkeypatch.setattr(machine_code, "_has_unstable_sass", lambda _: request.param)


def test_other_names_and_line_numbers_leave_the_digest_as_it_is(each_form):
    assert digest_of(_renamed_scale) == digest_of(_scale)


def test_another_instruction_changes_the_digest(each_form):
    assert digest_of(_shift) != digest_of(_scale)


@pytest.mark.parametrize("change", [{"grid": (2,)}, {"factor": 3.0}])
def test_another_launch_of_the_same_instructions_changes_the_digest(change):
    assert digest_of(_scale, **change) != digest_of(_scale)


@pytest.mark.parametrize("board", SHIPPED)
def test_the_first_call_of_each_shipped_board_reaches_a_kernel(board):
    _, call = next(machine_code.calls(board))
    with mock.patch.object(JITFunction, "run") as launch:  # so that nothing compiles
        call()
    assert launch.called
