"""The private names of torch that this package needs, because they have no public equivalent.

tests/test_internals.py fails when one of them moves or changes its meaning.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

no_subclass_torch_function = torch._C.DisableTorchFunctionSubclass
# Their public forms take several times as long, and every linear layer asks.
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_jit_tracing = torch._C._is_tracing


def storage_id(tensor: Tensor) -> int:
    """Tells storages apart on the meta device too, where every address is 0."""
    identity: int = torch._C._storage_id(tensor)  # type: ignore[attr-defined]
    return identity


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The module's own table. Writing to it bypasses ``register_parameter`` and its hooks."""
    return module._parameters


def own_tensors(module: nn.Module) -> dict[str, Tensor | None]:
    """Its parameters and buffers, even if its class overrides ``named_parameters``."""
    return {**module._parameters, **module._buffers}


def is_persistent(module: nn.Module, name: str) -> bool:
    """Whether the module's parameter or buffer of that name goes into its state dict."""
    return name not in module._non_persistent_buffers_set


def is_managed_by_fsdp(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)
