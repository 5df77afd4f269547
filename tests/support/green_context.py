"""Calls each kernel whose CTAs wait for one another on a part of the GPU. Run as `python -m`, with a number of SMs."""

import faulthandler
import sys

import torch
from cuda.bindings import driver

from kernelproof.plugin.checks import compare
from kernelproof.plugin.problem import Setting
from kernelproof.shipped.muse_decode_layer.problem import DecoderLayer
from support import modules
from support.odd_shapes import assert_holds
from test_layer_kernels import short_case

GPU = torch.device("cuda", 0)


def checked(status, *results):
    assert status == driver.CUresult.CUDA_SUCCESS, status
    return results[0]


def green_stream(sms):
    device = checked(*driver.cuDeviceGet(0))
    whole = checked(*driver.cuDeviceGetDevResource(device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    part = checked(*driver.cuDevSmResourceSplitByCount(1, whole, 0, sms))
    description = checked(*driver.cuDevResourceGenerateDesc(part, 1))
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    context = checked(*driver.cuGreenCtxCreate(description, device, flags))
    stream = checked(*driver.cuGreenCtxStreamCreate(context, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0))
    return torch.cuda.ExternalStream(int(stream))


if __name__ == "__main__":
    faulthandler.dump_traceback_later(150, exit=True)
    problem = DecoderLayer(Setting(GPU, seed=1, rehearsal=True))
    stream = green_stream(int(sys.argv[1]))
    for batch, kind in ((1, "sliding"), (16, "full")):
        data = problem.draw(short_case(batch, 1, kind), 0).data
        layer, (arguments, tables) = modules.board_layer(problem.weights, data), modules.layer_arguments(data)
        expected = layer(*arguments, **tables)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            found = layer(*arguments, **tables)
        stream.synchronize()
        assert_holds(compare("stream", found[1], expected[1], 0.1))
    print(sys.argv[1], "SMs hold")
