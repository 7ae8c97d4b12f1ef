"""Small models and checks that several test modules share."""

import torch
from torch import nn

from fewbits.fp_quant import QuantizedTensor

SCHEMES = ["nvfp4", "mxfp4", "mxfp6", "mxfp6-e3m2", "mxfp8", "fp8", "fp8-tensor", "fp8-block"]
TOKENS = torch.tensor([[1, 5, 2], [7, 0, 3]])


class TinyLM(nn.Module):
    """Has a tied head, a shared weight, a ragged layer and buffers of both kinds."""

    def __init__(self, width=32):
        super().__init__()
        self.embed = nn.Embedding(11, width)
        self.layers = nn.Sequential(
            nn.Linear(width, 41), nn.LayerNorm(41), nn.Linear(41, width), nn.Linear(width, 41)
        )
        self.layers[3].weight = self.layers[0].weight
        self.out = nn.Linear(41, width, bias=False)
        self.lm_head = nn.Linear(width, 11, bias=False)
        self.lm_head.weight = self.embed.weight
        self.register_buffer("steps", torch.tensor(3))
        self.register_buffer("ramp", torch.arange(width) / 32, persistent=False)

    def forward(self, tokens):
        return self.lm_head(self.out(self.layers(self.embed(tokens) + self.ramp)))


def quantized_names(model):
    return [name for name, p in model.named_parameters() if isinstance(p, QuantizedTensor)]


def packed_bytes(tensor):
    return [part.numpy().tobytes() for part in tensor.packed[2:] if part is not None]


def assert_usable(tensor):
    if isinstance(tensor, QuantizedTensor) and 0 < tensor.numel() < 10**6 and not tensor.is_meta:
        assert tensor.dequantize().shape == tensor.shape


def snapshot(model):
    """Equal only while every tensor is the same object with the same values."""
    return {name: (id(t), repr(t.tolist())) for name, t in model.state_dict(keep_vars=True).items()}


def saved_for_backward(function):
    """The floating-point matrices that autograd keeps, other than packed ones."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        function()
    plain = [t for t in saved if t.is_floating_point() and not isinstance(t, QuantizedTensor)]
    return {tuple(sorted(t.shape)) for t in plain if t.ndim == 2}
