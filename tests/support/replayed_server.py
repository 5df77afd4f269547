"""Stands in for the serving audit's client, and reports what the server of the same name did in a stored record.

Run as `python replayed_server.py RECORD [LINE...]`. It logs when it has the GPU, those lines, and what vLLM's
plug-in would say.
"""

import json
import os
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    record = json.loads(Path(sys.argv[1]).read_text())
    job = json.loads(Path(os.environ["KERNELPROOF_SERVER_JOB"]).read_text())
    folder = Path(job["folder"])
    while not (folder / "turn").exists():
        time.sleep(0.01)
    unfinished = [own.parent.name for own in folder.parent.glob("*/turn") if not own.with_name("report.json").exists()]
    print("on the GPU:", sorted(unfinished))
    print(*sys.argv[2:], sep="\n")
    if os.environ.get("MUSE_KERNELS_VLLM") == "all":
        print("MUSE_KERNELS_VLLM: experts is ours\nMUSE_KERNELS_VLLM: attention is ours")
        print("MUSE_KERNELS_VLLM: linear is vLLM's, because no BF16 matrix has a tuned shape")
    if job["options"].get("block_size") == 7:
        raise ValueError("no block has 7 tokens")
    report = record["samples"][folder.name] | {"machine": record["machine"]}
    if job["task"] == "time":
        batches, contexts = job["loads"]
        loads = [{"batch": batch, "context": context} for context in contexts for batch in batches]
        report["decodes"] = [report["decodes"][0] | load for load in loads]
        report["prefills"] = [{"tokens": context, "runs_ns": [1000] * 3} for context in contexts]
    (folder / "report.json").write_text(json.dumps(report))
