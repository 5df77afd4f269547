# okc: problem=fp4_experts
"""One GPU's share of the routed experts of gpt-oss-120b, Qwen3-235B-A22B and DeepSeek-V3, of which eight GPUs have all.

`prepare(weights)` gets each model's `<model>.w13` (the gate's rows, then the up projection's) and `<model>.w2`, as
`[experts, n, k / 2]` codes of E2M1 with the low nibble first. gpt-oss has MXFP4: `_sf` has the byte of an E8M0 scale
for every 32 codes, and `_bias` is BF16 `[experts, n]`. The others have NVFP4: `_sf` has an E4M3 scale for every 16
codes, and `_gs` an FP32 one for each expert. `import nvfp4` gives that format.

`kernel_fn(data, state)` gets BF16 `hidden_states [m, hidden]`, int32 `topk_ids [m, top k]`, in which -1 is another
GPU's expert, and FP32 `topk_weights [m, top k]`. It returns BF16 `[m, hidden]`. `config` has the `model` and its
activation: `gate * sigmoid(alpha * gate) * (up + up_offset)`, after a `limit` other than 0 has capped `gate` and
`abs(up)`.

The relative L2 error may be 0.015, and five times that in a row.
"""

from typing import Any

import nvfp4
import torch

Tensors = dict[str, torch.Tensor]


def dense(weights: Tensors, name: str, expert: int) -> torch.Tensor:
    codes, scales = weights[name][expert], weights[f"{name}_sf"][expert]
    if f"{name}_gs" in weights:
        return nvfp4.dequantize(codes, scales, weights[f"{name}_gs"][expert])
    return nvfp4.unpack_e2m1(codes) * (scales.float() - 127).exp2().repeat_interleave(32, dim=1)


def prepare(weights: Tensors) -> Tensors:
    state = {name: bias[:, None] for name, bias in weights.items() if name.endswith("_bias")}
    for name in (name for name in weights if name.endswith(("w13", "w2"))):
        state[name] = torch.stack([dense(weights, name, expert) for expert in range(len(weights[name]))])
    return state


def kernel_fn(data: dict[str, Any], state: Tensors) -> torch.Tensor:
    """Every local expert sees every token, and counts for those that chose it."""
    x, config, model = data["hidden_states"].float(), data["config"], data["config"]["model"]
    gate, up = (x @ state[f"{model}.w13"].mT + state.get(f"{model}.w13_bias", 0)).chunk(2, dim=2)
    if limit := config["limit"]:
        gate, up = gate.clamp_max(limit), up.clamp(-limit, limit)
    hidden = gate * (config["alpha"] * gate).sigmoid() * (up + config["up_offset"])
    y = hidden @ state[f"{model}.w2"].mT + state.get(f"{model}.w2_bias", 0)
    is_chosen = data["topk_ids"] == torch.arange(len(y), device=x.device)[:, None, None]
    return ((is_chosen * data["topk_weights"]).sum(dim=2, keepdim=True) * y).sum(dim=0).bfloat16()
