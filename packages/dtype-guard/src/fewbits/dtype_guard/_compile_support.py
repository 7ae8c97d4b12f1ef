"""Lets compiled graphs take this package's tensors as inputs, on the releases that refuse them."""

from __future__ import annotations

import functools
import importlib

import torch
from torch import Tensor
from torch.torch_version import TorchVersion


@functools.cache
def admit_to_compiled_graphs(kind: type[Tensor]) -> None:
    """Adds ``kind`` to the types that torch's first-call aliasing check treats as ordinary.

    The check hands any other type to its ``__torch_dispatch__``, and raises if it has none.
    torch 2.16 no longer does, so this file can go when that is the oldest release supported.
    """
    config = importlib.import_module("torch._functorch.config")
    if not hasattr(config, "check_custom_op_aliasing") or TorchVersion(torch.__version__) >= "2.16":
        return
    wrappers = vars(importlib.import_module("torch._functorch._aot_autograd.runtime_wrappers"))
    if "HANDLED_TYPES" in wrappers:
        wrappers["HANDLED_TYPES"] = (*wrappers["HANDLED_TYPES"], kind)
