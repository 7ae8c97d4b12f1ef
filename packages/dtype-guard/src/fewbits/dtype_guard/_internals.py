"""Every private name of torch that this package uses. A test checks each of them."""

from __future__ import annotations

import sys
import threading
from operator import attrgetter
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree

T = TypeVar("T", bound=Tensor)
GatheredDtypes = dict[tuple[int, str], torch.dtype | None]

parameters_of = attrgetter("_parameters")
buffers_of = attrgetter("_buffers")
children_of = attrgetter("_modules")
version_of = attrgetter("_version")
disabled_torch_function: Any = torch._C._disabled_torch_function_impl
tree_leaves, tree_map = _pytree.tree_leaves, _pytree.tree_map

APPLY = "_apply"  # the method of nn.Module through which every cast and move goes
LOAD_HOOKS = "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"
# Each is a table of hooks, and the table of those among them that take keyword arguments.
FORWARD_PRE_HOOKS = "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"
FORWARD_HOOKS = "_forward_hooks", "_forward_hooks_with_kwargs"
# Our key in those tables. torch's numbered keys restart in each process, so after unpickling a new
# hook could take the place of ours.
HOOK_KEY = "_dtype_guard"
IS_PARAM = "_is_param"
# What nn.Module looks at to tell parameters and buffers from other attributes.
ROLE_ATTRIBUTES = IS_PARAM, "_is_buffer", "persistent"
ALIAS_CHECK_MODULE = "torch._functorch._aot_autograd.runtime_wrappers"


def leaf_of_class(kind: type[T], tensor: Tensor, requires_grad: bool = False) -> T:
    """A new leaf that shares the tensor's memory."""
    return Tensor._make_subclass(kind, tensor, requires_grad)


def is_built(module: nn.Module) -> bool:
    """False for a module that is still being unpickled."""
    return "_buffers" in vars(module)


def is_storage_shared(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()  # this object and the tensor account for two uses
    return torch._C._storage_Use_Count(storage._cdata) > 2


def fsdp_dtypes(root: nn.Module) -> GatheredDtypes:
    """The dtype in which ``fully_shard`` gathers each parameter, by its module's id and name."""
    # Importing FSDP takes most of a second, and a model that uses it has done so.
    fsdp = sys.modules.get("torch.distributed.fsdp")
    dtypes = {}
    for module in root.modules():
        if fsdp is not None and isinstance(module, fsdp.FSDPModule):
            state = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            for group in filter(None, groups):
                for parameter in group.fsdp_params:
                    info = parameter._module_info
                    dtypes[id(info.module), info.param_name] = parameter.mp_policy.param_dtype
    return dtypes


class AdmitWhenCompiled:
    """Lets compiled graphs take a plain tensor subclass as an input.

    On a graph's first call, torch 2.13 checks its ops for aliasing. The check hands each type that
    it does not list to that type's ``__torch_dispatch__``, and raises if there is none. torch 2.16
    has no such list, so this class can go when that is the oldest release supported.

    As a class's ``__tensor_flatten__``, this seems absent, and lists the class when the compiler
    looks for it. So importing patches nothing, and making a tensor does not import the compiler.
    """

    _lock = threading.Lock()

    def __get__(self, instance: object, owner: type) -> NoReturn:
        names = getattr(sys.modules.get(ALIAS_CHECK_MODULE), "__dict__", {})
        with self._lock:
            if "HANDLED_TYPES" in names and owner not in names["HANDLED_TYPES"]:
                names["HANDLED_TYPES"] = (*names["HANDLED_TYPES"], owner)
        raise AttributeError(f"{owner.__name__} is not a wrapper subclass.")
