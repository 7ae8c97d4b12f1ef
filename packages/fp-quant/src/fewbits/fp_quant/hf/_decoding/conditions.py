"""What must hold before a fast path may stand in for a module's own call."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..._internals import (
    FORWARD_HOOKS,
    FORWARD_PRE_HOOKS,
    are_ops_intercepted,
    has_global_forward_hooks,
    is_managed_by_fsdp,
)

# transformers has Hugging Face's `kernels` wrap the forward of its attention.
_LIBRARIES = "transformers.", "torch.nn.", "kernels."
_NO_GRAD = torch.no_grad()(lambda: None).__globals__


class Router:
    """Takes the place of a compiled call on a module, until the last thread has left."""

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """Code that copies ``vars(module)`` itself gets None, which is torch's empty slot."""
        return type(None), ()


def _source_of(function: Any) -> str:
    """The Python module whose code runs, looking through ``@torch.no_grad()``."""
    names = getattr(function, "__globals__", {})
    return _source_of(function.__wrapped__) if names is _NO_GRAD else str(names.get("__name__"))


def is_unmodified(module: nn.Module) -> bool:
    """Whether calling the module runs its library's ``forward`` and nothing else."""
    own = vars(module)
    return _source_of(type(module).forward).startswith(_LIBRARIES) and not (
        own[FORWARD_HOOKS]
        or own[FORWARD_PRE_HOOKS]
        or "forward" in own
        or is_managed_by_fsdp(module)  # its memory comes and goes
    )


def global_change() -> str | None:
    if ALL_ATTENTION_FUNCTIONS["sdpa"] is not sdpa_attention_forward:
        return "the 'sdpa' attention function was replaced"
    return "there is a global module hook" if has_global_forward_hooks() else None


def observer() -> str | None:
    """What in this thread expects to see, or to change, each module or op."""
    if torch.is_grad_enabled():
        return "gradients are enabled"
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        return "autocast is enabled"
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph is being captured"
    return "a tracer, a transform or a mode is active" if are_ops_intercepted() else global_change()
