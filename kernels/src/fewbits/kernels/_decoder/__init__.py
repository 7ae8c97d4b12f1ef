"""A language model as a short list of ops, which runs as one native call or one CUDA graph.

It is private to the fewbits packages, whose versions match.
"""

from .bound import BoundCaches, Decoder, obstacle
from .changes import watch
from .graph import capture, captured_settings, may_capture
from .graph import serves as serves_as_graph
from .ops import Attention, Batch, Cache, Embed, Experts, FeedForward, Logits, Norm, Op, Weight

__all__ = [
    "Attention",
    "Batch",
    "BoundCaches",
    "Cache",
    "Decoder",
    "Embed",
    "Experts",
    "FeedForward",
    "Logits",
    "Norm",
    "Op",
    "Weight",
    "capture",
    "captured_settings",
    "may_capture",
    "obstacle",
    "serves_as_graph",
    "watch",
]
