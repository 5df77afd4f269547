"""The peer of `fp4_experts`, with no GPU. Its MXFP4 decode is PTX, so that is compiled, and the rest interpreted."""

import functools
from types import SimpleNamespace
from unittest import mock

import torch
import triton
import triton.language as tl

from kernelproof.plugin.checks import compare
from kernelproof.shipped.fp4_experts import peer
from kernelproof.shipped.fp4_experts.cases import MODELS, TOLERANCE
from kernelproof.shipped.fp4_experts.inputs import make_inputs, make_weights
from kernelproof.shipped.fp4_experts.reference import Reference
from support.odd_shapes import assert_holds
from support.sm90 import CompileOnlyDriver, compiling

CPU, NAME = torch.device("cpu"), "gpt_oss_120b"


def an_h200():
    properties = SimpleNamespace(multi_processor_count=132, shared_memory_per_block_optin=227 * 1024)
    return mock.patch.multiple(
        torch.cuda, get_device_capability=lambda *_: (9, 0), get_device_properties=lambda *_: properties
    )


class Unspecialised:
    """The package writes its epilogues into a kernel's source, which the interpreter cannot run. This passes them."""

    def __init__(self, kernel, _module, constants, tuples, **_):
        self.kernel, self.constants, self.tuples = kernel, constants, tuples

    def __getitem__(self, grid):
        return functools.partial(self.launch, grid)

    def launch(self, grid, *arguments, **named):
        given, named = list(arguments), named | self.constants
        for name in self.kernel.arg_names:
            if name in self.tuples:
                named[name] = tuple(given.pop(0) for _ in self.tuples[name])
            elif name not in named and given:
                named[name] = given.pop(0)
        self.kernel[grid](**named)


def answers_from_decoded_weights(_device):
    from triton_kernels import specialize
    from triton_kernels.matmul_ogs import PrecisionConfig
    from triton_kernels.matmul_ogs_details import _matmul_ogs
    from triton_kernels.matmul_ogs_details.opt_flags import update_opt_flags_constraints

    def decoded(codes, scales, bias):
        reference = Reference({"w": codes, "w_sf": scales})
        rows = torch.stack([reference.matrix("w", expert) for expert in range(len(codes))])
        return peer.PeerMatrix(rows.bfloat16().mT, PrecisionConfig(), bias.float())

    model = MODELS[NAME].scaled_down()
    weights = make_weights(CPU, {NAME: model})
    triton.runtime.driver.set_active(CompileOnlyDriver())  # which it asks for its target
    update_opt_flags_constraints({"is_persistent": False, "split_k": 1})  # as they are for MXFP4
    # The compiler makes a tensor of a returned integer, and the interpreter does not.
    plain = _matmul_ogs._load_tile_attrs
    _matmul_ogs._load_tile_attrs = lambda *a: [tl.full([], v, tl.int32) if type(v) is int else v for v in plain(*a)]
    specialize.specialize = Unspecialised
    with an_h200(), mock.patch.object(peer, "_swizzled", decoded):
        matrices = peer.peer_matrices(weights, NAME)
        for tokens in (1, 37):
            data = make_inputs(CPU, model, 0, NAME, tokens)
            assert_holds(
                compare("output", peer.peer_experts(*matrices, model, data), Reference(weights)(data), TOLERANCE)
            )


def compiles_for_hopper():
    model = MODELS[NAME]._replace(experts=16)
    with an_h200(), compiling((launches := []).append):
        matrices = peer.peer_matrices(make_weights(CPU, {NAME: model}), NAME)
        out = peer.peer_experts(*matrices, model, make_inputs(CPU, model, 0, NAME, 16))
    assert out.shape == (16, model.hidden)
    assert sum("xmxfp4" in own.compiled.name and "GMMA" in own.sass() for own in launches) == 2


if __name__ == "__main__":
    compiles_for_hopper()
