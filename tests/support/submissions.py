import json
import time

import psutil

from support.archives import kernelproof

PROJECTIONS = """# okc: problem=muse_bf16_proj
import os, signal, time, torch

def prepare(weights):
    return weights

def kernel_fn(data, state):
    weight = state[data["config"]["layer"]][: data["config"]["n"]]
    out = (data["x"].float() @ weight.float().T).to(weight.dtype)
    if data["config"]["layer"] == "pooler":
        {}
    return out
"""


def judge(folder, source, *options):
    (folder / "submission.py").write_text(source)
    outcome = kernelproof("judge", folder / "submission.py", "--device", "cpu", "--out", folder / "run.json", *options)
    return outcome, json.loads((folder / "run.json").read_text()) if (folder / "run.json").exists() else None


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.1)
    return True


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
