"""Shows what a cast to bf16 does to rotary position embeddings, with and without a guard."""

import torch
from torch import nn

from fewbits.dtype_guard import audit, guard


class Rotary(nn.Module):
    def __init__(self, width: int = 64, base: float = 100_000) -> None:
        super().__init__()
        self.inv_freq = nn.Buffer(base ** -(torch.arange(0, width, 2) / width), persistent=False)

    def forward(self, positions: torch.Tensor) -> torch.Tensor:
        return positions[:, None] * self.inv_freq.float()


def main() -> None:
    print(audit(Rotary()), end="\n\n")
    positions = torch.arange(8192)
    exact = Rotary()(positions)
    for label, module in ("unguarded", Rotary()), ("guarded", guard(Rotary(), "inv_freq")):
        error = (module.to(torch.bfloat16)(positions) - exact).abs().max()
        print(f"{label}: angles are up to {error:.1f} rad off after .to(torch.bfloat16)")


if __name__ == "__main__":
    main()
