"""What `nvidia-smi` says of this machine's GPUs. It needs no torch, so the parent can ask too."""

import subprocess


def query_gpus(field: str) -> list[str]:
    """One word for each GPU, and none where there is no driver."""
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []
