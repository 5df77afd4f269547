"""Loads one GPU's experts from a ModelOpt checkpoint, and saves them prepared so that the next start skips that."""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from muse_kernels import Nvfp4Experts

device = "cuda" if torch.cuda.is_available() else "cpu"
HIDDEN, INNER, EXPERTS, PREFIX = 512, 256, 8, "model.layers.0.mlp.experts"


def write_random_checkpoint(path: Path) -> None:
    tensors = {}
    for expert in range(EXPERTS):
        for name, (n, k) in {
            "gate_proj": (INNER, HIDDEN),
            "up_proj": (INNER, HIDDEN),
            "down_proj": (HIDDEN, INNER),
        }.items():
            tensors[f"{PREFIX}.{expert}.{name}.weight"] = torch.randint(256, (n, k // 2), dtype=torch.uint8)
            tensors[f"{PREFIX}.{expert}.{name}.weight_scale"] = (1 + torch.rand(n, k // 16)).to(torch.float8_e4m3fn)
            tensors[f"{PREFIX}.{expert}.{name}.weight_scale_2"] = torch.tensor(0.2 / k**0.5)
    save_file(tensors, path)


x = torch.randn(3, HIDDEN, device=device).bfloat16()
route_weights, expert_ids = torch.randn(3, EXPERTS, device=device).softmax(dim=1).topk(5)

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    write_random_checkpoint(folder / "model.safetensors")
    experts = Nvfp4Experts.from_checkpoint(folder, PREFIX, experts=range(4, 8), device=device)  # the second GPU of two
    experts.save(folder / "prepared")
    restarted = Nvfp4Experts.load(folder / "prepared", device)

out = experts(x, expert_ids, route_weights)
assert out.any() and torch.equal(restarted(x, expert_ids, route_weights), out)
print("The reloaded experts give the same bits:", list(out.shape))
