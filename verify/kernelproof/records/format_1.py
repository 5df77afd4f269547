"""Format 1 had one protocol and one track, and so named neither. Its files are read through this."""

import contextlib
from typing import Any

PROTOCOL = {"name": "graph", "version": 1}
TRACK, GPU = "h200", "NVIDIA H200"


def upgraded(document: dict[str, Any]) -> dict[str, Any]:
    """Of any kind of record. Each model takes the fields that it knows."""
    document = document | {"protocol": PROTOCOL, "track": TRACK, "judged_form": "file"}
    with contextlib.suppress(KeyError, TypeError, ZeroDivisionError):  # what is missing or wrong is the model's to name
        if document["machine"]["gpu"] != GPU:  # it gave the H200's floors and official baseline to any GPU
            document["benchmarks"] = [own | {"speed_of_light_ns": None} for own in document["benchmarks"]]
            summary = document["summary"]
            document["summary"] = summary | {"score_us": summary["measured_baseline_us"] / summary["speedup"]}
    return document
