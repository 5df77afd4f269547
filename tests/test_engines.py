"""Whole servers with the plug-ins on a GPU: two ranks, drafts and the default graphs each answer as one plain rank.

All of an engine's servers start together, and read one checkpoint of four layers.
"""

import contextlib
import importlib.util
import os
import re
import sys
from pathlib import Path
from unittest import mock

import pytest

from kernelproof.judge.audits.serving import audit
from kernelproof.judge.audits.serving.engines import ENGINES
from kernelproof.judge.audits.serving.job import ServerJob
from kernelproof.judge.audits.serving.models import find_model
from kernelproof.rules.serving import Loads, logprob_distance
from support.gloo_client import ACCEPTED
from support.random_checkpoints import write_checkpoint

pytestmark = pytest.mark.gpu

CLIENT = sys.executable, "-u", "-m", "support.gloo_client"
LOADS = Loads(batches=(1, 5), contexts=(2500,))  # past Muse Spark's window, and long enough to be shared out by tokens
MODELS = {"sglang": "muse-spark", "vllm": "qwen3-30b-a3b"}
PARTS = {"sglang": ("linear", "experts", "attention", "layer"), "vllm": ("experts", "attention", "linear")}
# The options that take the place of the audit's. None leaves one to the engine. No graph can hold Gloo's collectives.
VARIANTS = {
    "sglang": {
        "ranks": {"tp_size": 2, "ep_size": 2, "disable_custom_all_reduce": True, "disable_cuda_graph": True},
        "drafts": {
            "speculative_algorithm": "NGRAM",
            "speculative_num_draft_tokens": 8,
            "speculative_ngram_max_bfs_breadth": 1,
        },
        "graphs": {"cuda_graph_bs_prefill": None, "cuda_graph_bs_decode": None},
    },
    "vllm": {
        "ranks": {
            "tensor_parallel_size": 2,
            "distributed_executor_backend": "mp",
            "disable_custom_all_reduce": True,
            "compilation_config": {"cudagraph_mode": "NONE"},
        },
        "drafts": {"speculative_config": {"method": "ngram_gpu", "num_speculative_tokens": 7, "prompt_lookup_min": 1}},
        "graphs": {"compilation_config": None, "max_num_seqs": None},
    },
}
# In the stored audit, rounding moves the answers by an eighth as much as the broken experts do.
MOST_SHARE_OF_BROKEN = 1 / 3


def job_for(engine, name, folder, architecture):
    options = ENGINES[engine].options(architecture, LOADS) | {"load_format": None} | VARIANTS[engine].get(name, {})
    return ServerJob(
        engine=engine,
        model=find_model(str(folder / "model")),
        loads=LOADS,
        task="answer",
        kernels="broken" if name == "broken" else "ours",
        options={option: value for option, value in options.items() if value is not None},
        seed=0,
        folder=folder / name,
    )


@pytest.fixture(scope="module", params=MODELS)
def served(request, tmp_path_factory):
    """The engine, and a function that waits for a server and gives its report and its log."""
    if not importlib.util.find_spec(engine := request.param):
        pytest.skip(f"needs {engine} with all that its server imports")
    folder = tmp_path_factory.mktemp(engine)
    architecture = write_checkpoint(folder / "model", MODELS[engine], "cuda")
    jobs = {name: job_for(engine, name, folder, architecture) for name in ("plain", "broken", *VARIANTS[engine])}
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    with contextlib.ExitStack() as stack:
        with mock.patch.object(audit, "CLIENT", CLIENT), mock.patch.dict(os.environ, PYTHONPATH=path):
            processes = {name: stack.enter_context(audit._started(job)) for name, job in jobs.items()}
        for job in jobs.values():
            job.turn.touch()
        yield engine, lambda name: (audit._report(jobs[name], processes[name]), jobs[name].log.read_text())


@pytest.mark.parametrize("variant", ["ranks", "drafts", "graphs"])
def test_a_server_with_all_our_parts_answers_as_one_plain_rank_does(served, variant):
    engine, finished = served
    (plain, _), (broken, _), (report, log) = map(finished, ("plain", "broken", variant))
    assert report["parts"] == dict.fromkeys(PARTS[engine], "ours")
    assert log.count("experts is ours") == (2 if variant == "ranks" else 1)
    assert any(map(float, re.findall(f"{ACCEPTED} (.+)", log))) == (variant == "drafts")
    for group, expected in plain["logprobs"].items():
        distance, of_broken = (logprob_distance(expected, own["logprobs"][group]) for own in (report, broken))
        print(f"{engine}, {variant}, {group}: {distance:.4f} from the plain server, and the broken one {of_broken:.4f}")
        assert distance < MOST_SHARE_OF_BROKEN * of_broken
