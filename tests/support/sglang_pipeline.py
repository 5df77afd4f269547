"""Prints what keeps each part from serving, as one stage of SGLang's own pipeline of two on a CPU.

Run as `python -m support.sglang_pipeline FOLDER RANK`.
"""

import sys

import torch

from support.sglang_ranks import join_ranks  # isort: skip  (which starts the interpreter)
from muse_kernels.servers.sglang import PARTS
from muse_kernels.servers.sglang.features import feature_obstacle
from support.sglang_layers import import_layers


def obstacles():
    return {part: feature_obstacle(part, torch.device("cpu")) for part in PARTS}


if __name__ == "__main__":
    import_layers()
    join_ranks(sys.argv[1], int(sys.argv[2]), 2, {"tp_size": 1, "ep_size": 1, "pp_size": 2})
    from sglang.srt.distributed.parallel_state import patch_pipeline_parallel_group
    from sglang.srt.runtime_context import get_parallel

    of_the_target = obstacles()
    with patch_pipeline_parallel_group(get_parallel().tp_group):  # a group of one, as for a draft model
        assert obstacles() == of_the_target
    for part, obstacle in of_the_target.items():
        print(f"{part}: {obstacle}")
