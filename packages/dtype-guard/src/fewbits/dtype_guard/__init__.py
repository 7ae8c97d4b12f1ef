"""Keep the precision of chosen tensors through any cast of their model."""

from ._audit import Finding, audit
from ._construction import init_on_device_and_dtype
from ._guard import guard
from ._invariant import DTypeInvariantTensor
from ._parallel_parameter import NanotronParameter, ParallelParameter

__all__ = [
    "DTypeInvariantTensor",
    "Finding",
    "NanotronParameter",
    "ParallelParameter",
    "audit",
    "guard",
    "init_on_device_and_dtype",
]
