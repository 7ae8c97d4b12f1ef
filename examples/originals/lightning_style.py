"""A model that is too large to build, written as for Lightning 1.7. Only the import differs.

python examples/originals/lightning_style.py

A LightningModule goes the same way, and its Trainer materializes it.
"""

import torch
from torch import nn

# from pytorch_lightning.utilities.meta import ...
from fewbits.meta_init import init_meta_context, is_on_meta_device, materialize_module


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        nn.init.zeros_(self.down.weight)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def build(width, depth):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(width) for _ in range(depth)))


def train(model):
    optimizer, x = torch.optim.Adam(model.parameters(), lr=1e-2), torch.eye(32)
    for _ in range(20):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


if __name__ == "__main__":
    with init_meta_context():
        huge, small = build(16384, 48), build(32, 2)
    print(f"built {sum(p.numel() for p in huge.parameters()) / 1e9:.0f}B parameters without memory")
    assert is_on_meta_device(huge)
    assert small[0].up.weight.device.type == "meta"

    small = materialize_module(small)
    assert not is_on_meta_device(small)
    loss = train(small)
    print(f"the small model trains to a loss of {loss:.5f}, as it does when it is built eagerly")
    assert loss == train(build(32, 2))
