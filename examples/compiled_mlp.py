"""Two `Linear` layers in an ordinary module, under `torch.compile`."""

import torch
import torch.nn.functional as F

from muse_kernels import Linear

device = "cuda" if torch.cuda.is_available() else "cpu"
hidden, inner = (4096, 14336) if device == "cuda" else (64, 128)
gate_up = (torch.randn(2 * inner, hidden, device=device) / hidden**0.5).bfloat16()
down = (torch.randn(hidden, inner, device=device) / inner**0.5).bfloat16()


class Mlp(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate_up, self.down = Linear(gate_up), Linear(down)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)


x = torch.randn(16, hidden, device=device).bfloat16()
out = torch.compile(Mlp(), fullgraph=True)(x)

gate, up = F.linear(x, gate_up).chunk(2, dim=-1)
torch.testing.assert_close(out, F.linear(F.silu(gate) * up, down), atol=0.03, rtol=0.03)
print("The output agrees with PyTorch's:", list(out.shape))
