"""Every private name of Python, torch and other libraries that is used here. Tests check each."""

from __future__ import annotations

import contextlib
import copyreg
import sys
from operator import attrgetter
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils import _python_dispatch

_C: Any = torch._C
_Key = _C.DispatchKey

Op = OpOverload
TensorBase = _C.TensorBase
DisableTorchFunction = _C.DisableTorchFunction
DisableTorchFunctionSubclass = _C.DisableTorchFunctionSubclass
disabled_torch_function = _C._disabled_torch_function_impl
disable_dispatch_modes = _python_dispatch._disable_current_modes
is_wrapper_subclass = _python_dispatch.is_traceable_wrapper_subclass
make_subclass = TensorBase._make_subclass
make_wrapper_subclass = TensorBase._make_wrapper_subclass
is_zero_tensor = TensorBase._is_zerotensor
use_count = TensorBase._use_count
has_storage = _C._has_storage
set_conj, set_neg = _C._set_conj, _C._set_neg
forbid_data_ptr = _C._set_throw_on_mutable_data_ptr
swap_tensor_impl = _C._swap_tensor_impl
slot_names = copyreg._slotnames  # type: ignore[attr-defined]

schema_of = attrgetter("_schema")
view_base_of = attrgetter("_base")
generator_id = attrgetter("_cdata")
parameters_of = attrgetter("_parameters")
buffers_of = attrgetter("_buffers")
non_persistent_buffers_of = attrgetter("_non_persistent_buffers_set")

MODULE_REGISTRIES = "_parameters", "_buffers", "_modules"
TENSOR_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"
IS_PARAM = "_is_param"
DTENSOR_SHARD = "_local_tensor"
IMPORTLIB_FRAME = "_call_with_frames_removed"
TRAINER_CALL_MODULES = "lightning.pytorch.trainer.call", "pytorch_lightning.trainer.call"
CONFIGURE_MODEL = "_call_configure_model"
# These copy Tensor's methods into tables that last as long as the process.
METHOD_TABLE_MODULES = "torch._dynamo", "torch.overrides"
# ``target.data = source`` calls this op first.
CAN_SHALLOW_COPY: Any = torch.ops.aten._has_compatible_shallow_copy_type.default
# Each as its owner and its name. The first argument of each is the module to save.
FLATBUFFER_WRITERS = [
    (_C, "_save_jit_module"),
    (_C, "_save_jit_module_to_bytes"),
    (getattr(_C, "ScriptModule", None), "_save_for_mobile"),
    (getattr(_C, "ScriptModule", None), "_save_to_buffer_for_mobile"),
]


def dtype_plan_of(model: Any, dtype: torch.dtype | None) -> dict[str, torch.dtype]:
    """The patterns of a transformers model's tensors that stay in float32."""
    return dict(model._get_dtype_plan(dtype))


def drop_ignorable_keys(model: Any, keys: Any) -> None:
    """Filters ``keys.missing_keys`` and ``keys.unexpected_keys`` as ``from_pretrained`` does."""
    model._adjust_missing_and_unexpected_keys(keys)


def has_kernel(op: Op, key: str) -> bool:
    name = op.name()
    return bool(
        _C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key)
    )


def call_kernel(op: Op, key: str, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the native kernel for a dispatch key. ``op.decompose`` prefers Python's versions."""
    return op._op_dk(getattr(_Key, key), *args, **kwargs)


_INCLUDED = _C.DispatchKeySet(_Key.BackendSelect)
_EXCLUDED = _C._dispatch_keyset_full() - _C._dispatch_keyset_full_after(_Key.Python)
for _kept in _Key.Conjugate, _Key.Negative, _Key.ZeroTensor:
    _EXCLUDED = _EXCLUDED.remove(_kept)


class BareKernels:
    """Inside, ops go straight to their kernels: no modes, subclasses, autograd or autocast."""

    def __enter__(self) -> None:
        self._keys = _C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED)
        self._functions = DisableTorchFunction()
        self._keys.__enter__()
        self._functions.__enter__()

    def __exit__(self, *error: object) -> None:
        self._functions.__exit__(*error)
        self._keys.__exit__(*error)


_IS_BEFORE_2_11 = torch.__version__ < "2.11"


def allowing_dynamo_import() -> Any:
    """A meta kernel may import Dynamo. Before torch 2.11, that fails with torch functions off."""
    is_at_risk = _IS_BEFORE_2_11 and "torch._dynamo" not in sys.modules
    return _C._EnableTorchFunction() if is_at_risk else contextlib.nullcontext()


# torch saves process-wide flags on a mode's own stacks. If threads did not share those stacks, the
# last to leave could restore a flag that says that a mode is active, for good.
_FLAG_STACKS = vars(_python_dispatch.TorchDispatchMode())


class DispatchMode(_python_dispatch.TorchDispatchMode):
    def __init__(self) -> None:
        vars(self).update(_FLAG_STACKS)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes a second
