"""Runs in SGLang's scheduler process, where it puts the random model in place."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from kernelproof.judge.audits.serving.job import LOCAL_EXPERTS, ServerJob
from kernelproof.judge.audits.serving.model import fill_weights


def _with_neighbouring_experts(kernel: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """The new ids are never ready early, so that argument is dropped."""
    return lambda x, routes, *rest, are_routes_ready=False: kernel(x, routes._replace(ids=routes.ids ^ 1), *rest)


def _break_the_experts() -> None:
    from muse_kernels.moe import experts

    for name in ("one_token_experts", "stream_experts", "grouped_experts"):
        setattr(experts, name, _with_neighbouring_experts(getattr(experts, name)))


def run_scheduler(job: ServerJob, *arguments: Any, **options: Any) -> None:
    from sglang.srt.layers.muse_spark.muse_spark_fp4_moe import MuseSpark1xFp4Experts
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.model_loader import loader

    loader.initialize_dummy_weights = functools.partial(fill_weights, seed=job.seed)
    build = MuseSpark1xFp4Experts.__init__  # the router still chooses among all, as on the first rank of eight
    MuseSpark1xFp4Experts.__init__ = lambda self, **own: build(self, **own | {"num_local_experts": LOCAL_EXPERTS})
    if job.kernels == "broken":
        _break_the_experts()
    while not job.turn.exists():
        time.sleep(0.1)
    run_scheduler_process(*arguments, **options)
