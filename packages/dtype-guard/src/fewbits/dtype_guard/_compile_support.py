"""Lets compiled graphs take this package's tensors as inputs, on the releases that refuse them."""

from __future__ import annotations

import functools
import importlib

import torch
from torch import Tensor
from torch.torch_version import TorchVersion


@functools.cache
def admit_to_compiled_graphs(kind: type[Tensor]) -> None:
    """Called for a class's first tensor, not on import, because it may load the compiler."""
    if TorchVersion(torch.__version__) >= "2.16":
        return
    if hasattr(importlib.import_module("torch._functorch.config"), "check_custom_op_aliasing"):
        # That check hands each type it does not list to a __torch_dispatch__, and raises if there
        # is none. Its module can only be imported by way of torch._dynamo.
        importlib.import_module("torch._dynamo")
        wrappers = vars(importlib.import_module("torch._functorch._aot_autograd.runtime_wrappers"))
        if "HANDLED_TYPES" in wrappers:
            wrappers["HANDLED_TYPES"] = (*wrappers["HANDLED_TYPES"], kind)
