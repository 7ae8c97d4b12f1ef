"""Keep the precision of chosen tensors through any cast of their model."""

from ._audit import Finding, audit
from ._construction import ignore_init_on_device_and_dtype, init_on_device_and_dtype
from ._guard import guard
from ._invariant import DTypeInvariantTensor
from ._parallel_parameter import (
    NanotronParameter,
    ParallelParameter,
    ShardedInfo,
    TiedInfo,
    sanity_check,
)
from ._slices import SlicesPair

__all__ = [
    "DTypeInvariantTensor",
    "Finding",
    "NanotronParameter",
    "ParallelParameter",
    "ShardedInfo",
    "SlicesPair",
    "TiedInfo",
    "audit",
    "guard",
    "ignore_init_on_device_and_dtype",
    "init_on_device_and_dtype",
    "sanity_check",
]
