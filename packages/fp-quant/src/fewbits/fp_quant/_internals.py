"""The private names of torch that this package needs, because they have no public equivalent.

tests/test_internals.py fails when one of them moves or changes its meaning.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

no_subclass_torch_function = torch._C.DisableTorchFunctionSubclass
disabled_torch_function: Any = torch._C._disabled_torch_function_impl
has_compatible_shallow_copy_type = torch._has_compatible_shallow_copy_type
forbid_mutable_data_ptr = torch._C._set_throw_on_mutable_data_ptr
tree_map, tree_map_only = _pytree.tree_map, _pytree.tree_map_only
tree_leaves = _pytree.tree_leaves
# Their public forms take several times as long, and every linear layer asks.
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_jit_tracing = torch._C._is_tracing

# Keys of vars(module). Fast decoding reads them for each token, without a Python call.
CHILDREN, PARAMETERS = "_modules", "_parameters"
FORWARD_HOOKS, FORWARD_PRE_HOOKS = "_forward_hooks", "_forward_pre_hooks"
# Module.compile() stores here what a call runs instead. Copies and pickles leave it out.
COMPILED_CALL = "_compiled_call_impl"
# This attribute makes a tensor of any subclass an instance of nn.Parameter.
IS_PARAMETER = "_is_param"

# torch leaves this key unused. Only our wrappers carry it, so its kernels affect no other tensor.
SPARE_DISPATCH_KEY = "TESTING_ONLY_GenericWrapper"
_SPARE_KEYS = torch._C.DispatchKeySet(torch._C._dispatch_key_parse(SPARE_DISPATCH_KEY))


def modules_kept_in_fp32(module: Any) -> Any:
    """For a model of transformers or diffusers: parts of its parameters' names."""
    return getattr(module, "_keep_in_fp32_modules", None) or ()


def make_wrapper_subclass(cls: type[Tensor], *layout: Any, **options: Any) -> Any:
    """A tensor without memory that carries the spare dispatch key."""
    make: Any = Tensor._make_wrapper_subclass
    return make(cls, *layout, _extra_dispatch_keys=_SPARE_KEYS, **options)


def without_spare_key() -> Any:
    """A context in which the spare dispatch key's kernels do not run."""
    return torch._C._ExcludeDispatchKeyGuard(_SPARE_KEYS)


def written_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an op writes to, with lists flattened."""
    written = [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    if op.namespace == "c10d" and op._opname != "send":  # their schemas mark no writes
        written.append(args[0])
    return tree_leaves(written)


def broadcast_coalesced(group: Any, tensors: list[Tensor], bucket_size: int, source: int) -> None:
    broadcast = torch.distributed._broadcast_coalesced  # type: ignore[attr-defined]
    broadcast(group, tensors, bucket_size, source)


def storage_id(tensor: Tensor) -> int:
    """Tells storages apart on the meta device too, where every address is 0."""
    identity: int = torch._C._storage_id(tensor)  # type: ignore[attr-defined]
    return identity


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The module's own table. Writing to it bypasses ``register_parameter`` and its hooks."""
    return module._parameters


def own_children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike ``named_children``, it also lists a child's second name."""
    return module._modules


def load_state_dict_pre_hooks(module: nn.Module) -> dict[int, Any]:
    """The module's own table. Each entry holds the registered function as ``hook``."""
    return module._load_state_dict_pre_hooks


def call_uncompiled(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the module with its hooks, whatever it holds under ``COMPILED_CALL``."""
    return module._call_impl(*args, **kwargs)


def has_global_forward_hooks() -> bool:
    return bool(_global_forward_hooks or _global_forward_pre_hooks)


def are_ops_intercepted() -> bool:
    """Whether a tracer, a transform or a mode other than a default device sees this thread."""
    return bool(
        torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())
    )


def shard_or_self(tensor: object) -> object:
    """A DTensor's local shard. Unlike ``to_local``, it needs no import and runs no op."""
    return getattr(tensor, "_local_tensor", tensor)


def own_tensors(module: nn.Module) -> dict[str, Tensor | None]:
    """Its parameters and buffers, even if its class overrides ``named_parameters``."""
    return {**module._parameters, **module._buffers}


def is_persistent(module: nn.Module, name: str) -> bool:
    """Whether the module's parameter or buffer of that name goes into its state dict."""
    return name not in module._non_persistent_buffers_set


def is_managed_by_fsdp(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def has_bf16_matmuls(device: torch.device) -> bool:
    """Whether the device has instructions for them. Without, they are slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``F.linear`` by oneDNN. The public way there copies the input and the result once more."""
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return out
