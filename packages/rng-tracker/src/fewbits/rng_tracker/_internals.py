"""The private names of torch and transformers that this package needs, for want of public ones.

Those of torch's checkpointing are in ``_model/regions.py``. tests/test_internals.py fails when one
moves.
"""

from __future__ import annotations

import contextlib
import datetime
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves

# The attributes under which torch.compile, checkpoint_wrapper and FSDP1 keep the wrapped module.
WRAPPED_MODULES = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
# Attributes that transformers, nn.Parameter and DTensor set on a tensor for their own bookkeeping.
BOOKKEEPING_ATTRIBUTES = {"_is_hf_initialized", "_is_param", "_local_tensor", "_spec"}
RESET_METHODS, INIT_WEIGHTS = ("reset_parameters", "_reset_parameters"), "_init_weights"

DropoutBase = nn.modules.dropout._DropoutNd
storage_id: Callable[[Tensor], int] = torch._C._storage_id  # type: ignore[attr-defined]
running_node = torch._C._current_autograd_node
restoring_version = torch.autograd.grad_mode._unsafe_preserve_version_counter
function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
safe_softmax: Callable[[Tensor, int], Tensor] = torch.ops.aten._safe_softmax
MODULE_CALL = nn.Module._call_impl.__code__
next_node_number = torch._C._autograd._get_sequence_nr


def backward_pass() -> int | None:
    """Identifies the backward pass that this thread is running, if any."""
    task: int = torch._C._current_graph_task_id()
    return None if task == -1 else task


def running_node_number() -> int:
    """The sequence number of the autograd node that this thread is running, or -1."""
    return -1 if (node := running_node()) is None else node._sequence_nr()


def maker_number(t: Tensor) -> int:
    """The sequence number of the autograd node that made a tensor's memory, or -1."""
    node = (t if t._base is None else t._base).grad_fn
    return -1 if node is None else node._sequence_nr()


def device_of(t: Tensor) -> torch.device:
    """Where its values will be. A deferred tensor's ``device`` says meta, though it has them."""
    with torch._C.DisableTorchFunction():
        device: torch.device = vars(torch._C.TensorBase)["device"].__get__(t)
    return device


def is_view(t: Tensor) -> bool:
    return t._base is not None


def in_place_writes(t: Tensor) -> int:
    return 0 if t.is_inference() else t._version


def is_fsdp_module(module: nn.Module) -> bool:
    # Not isinstance, which would make every user wait for the import of FSDP2.
    return hasattr(module, "_get_fsdp_state")


def attention_implementation(module: nn.Module) -> str | None:
    return getattr(getattr(module, "config", None), "_attn_implementation", None)


def multi_head_attention_with(**functions: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of torch's function that calls these in place of their namesakes.

    A function mode sees the original as one call, and none of the calls inside it.
    """
    original = nn.functional.multi_head_attention_forward
    names = original.__globals__ | functions
    return types.FunctionType(original.__code__, names, argdefs=original.__defaults__)


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def set_timeout(timeout: datetime.timedelta, group: Any) -> None:
    (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(timeout, group)


class _TruncatedNormal:
    """torch offers no hook for trunc_normal_, and its algorithm differs between releases.

    So torch's function is patched, under a lock, from when the first thread enters until the last
    one leaves. Calls from other threads go to the original.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users: list[tuple[int, Callable[..., Tensor]]] = []

    def __call__(self, *arguments: Any, **options: Any) -> Tensor:
        fill = dict(self._users).get(threading.get_ident(), self._original)
        return fill(*arguments, **options)

    @contextlib.contextmanager
    def replaced_by(self, fill: Callable[..., Tensor]) -> Iterator[None]:
        user = threading.get_ident(), fill
        with self._lock:
            if not self._users:
                self._original: Callable[..., Tensor] = nn.init._no_grad_trunc_normal_
                nn.init._no_grad_trunc_normal_ = self
            self._users.append(user)
        try:
            yield
        finally:
            with self._lock:
                self._users.remove(user)
                if not self._users:
                    nn.init._no_grad_trunc_normal_ = self._original


truncated_normal = _TruncatedNormal()
# torch saves process-wide flags on a mode's own stacks. If threads did not share those stacks, the
# last to leave could restore a flag that says that a mode is active, for good.
MODE_FLAG_STACKS = vars(TorchDispatchMode())
