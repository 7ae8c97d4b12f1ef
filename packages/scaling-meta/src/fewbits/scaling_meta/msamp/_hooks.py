"""A list of hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle


class HookManager:
    """Called with a value, it runs each hook as the forward hook of a module that returns it."""

    def __init__(self) -> None:
        self._identity = nn.Identity()

    def register_hook(self, fn: Callable[..., Any]) -> RemovableHandle:
        def observe(*arguments: Any) -> None:  # a result would replace the next hook's value
            fn(*arguments)

        return self._identity.register_forward_hook(observe)

    def __call__(self, x: Any) -> None:
        self._identity(x)
