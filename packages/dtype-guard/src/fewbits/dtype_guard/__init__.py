"""Keep the precision of chosen tensors through any cast of their model."""

from ._invariant import DTypeInvariantTensor
from ._parallel_parameter import NanotronParameter, ParallelParameter

__all__ = ["DTypeInvariantTensor", "NanotronParameter", "ParallelParameter"]
