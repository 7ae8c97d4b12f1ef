"""The private names of torch, accelerate and transformers that this package needs.

FSDP2's are in ``_distributed/all_gather.py``. tests/test_internals.py fails when one moves.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

# The attribute of a model that lists the buffers that DDP must not broadcast.
DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"
# Attributes of a transformers model: the keys that save_pretrained leaves out, and the changes of
# layout that it undoes. None stands for those of the model's family.
UNSAVED_KEYS, WEIGHT_CONVERSIONS = "_keys_to_ignore_on_save", "_weight_conversions"
# The attribute that makes an instance of a tensor subclass count as an nn.Parameter.
IS_PARAMETER = "_is_param"
# The MKL that torch itself uses is among this library's dependencies.
TORCH_LIBRARY = torch._C.__file__

# Unlike torch.compiler.disable, it does not import Dynamo until it is called.
disable_dynamo: Any = torch._disable_dynamo  # type: ignore[attr-defined]
check_and_unscale_ = torch._amp_foreach_non_finite_check_and_unscale_
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
active_ddp_module: Callable[[], Any] = nn.parallel.DistributedDataParallel._get_active_ddp_module
unsafe_view: Callable[[Tensor, Sequence[int]], Tensor] = torch.ops.aten._unsafe_view
scaled_mm: Callable[..., Tensor] = torch._scaled_mm
no_torch_function: Any = torch._C._disabled_torch_function_impl
tree_map_only: Callable[..., Any] = _pytree.tree_map_only


def wrapper_like(kind: Any, model: Tensor, dtype: torch.dtype) -> Any:
    """An instance of a tensor subclass with no memory, and with the other's layout and device."""
    layout = model.shape, model.stride(), model.storage_offset()
    return kind._make_wrapper_subclass(kind, *layout, dtype=dtype, device=model.device)


def attach_hooks_again(tensor: Any) -> None:
    """swap_tensors leaves a tensor its lists of hooks, but autograd stops calling them."""
    for name in "_backward_hooks", "_post_accumulate_grad_hooks":
        setattr(tensor, name, getattr(tensor, name))


def written_arguments(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    declared = func._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    written = [a.name for a in declared if a.alias_info is not None and a.alias_info.is_write]
    return _pytree.tree_leaves([given.get(name) for name in written])


@functools.cache
def cpu_has_bf16_matmul() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "bf16"))
    return bool(torch.cpu._is_avx512_bf16_supported())


def cpu_has_amx() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("amx_bf16"))
    return bool(torch.cpu._is_amx_tile_supported())


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def call_after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def process_group_named(name: Any) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined]


def shard_offsets(shape: torch.Size, mesh: Any, placements: Any) -> Sequence[int]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(shape, mesh, placements)[1]


def has_comm_hook(model: nn.parallel.DistributedDataParallel) -> bool:
    return bool(model._comm_hooks)


def accelerate_hooks(module: nn.Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def change_optimizer_class(optimizer: Any, kind: type[torch.optim.Optimizer]) -> None:
    """Step hooks and learning rate schedulers carry on, and see the new class's ``step``."""
    optimizer.__class__ = kind
    optimizer._patch_step_function()
    # With this mark of fused Adam's, GradScaler would leave the unscaling to the optimizer.
    vars(optimizer).pop("_step_supports_amp_scaling", None)
    if (earlier := vars(optimizer).get("step")) is not None:  # a scheduler wrapped the old step
        reference = weakref.ref(optimizer)

        @functools.wraps(kind.step)
        def step(*args: Any, **kwargs: Any) -> Any:
            alive: Any = reference()
            alive._opt_called = True
            return kind.step(alive, *args, **kwargs)

        vars(step)["_wrapped_by_lr_sched"] = getattr(earlier, "_wrapped_by_lr_sched", False)
        optimizer.step = step


def apply_gate(experts: Any, gate_and_up: Tensor) -> Tensor:
    gated: Tensor = experts._apply_gate(gate_and_up)
    return gated


def apply_post_expert_norm(experts: Any, rows: Tensor, expert_ids: Tensor) -> Tensor:
    normalized: Tensor = experts._apply_post_expert_norm(rows, expert_ids)
    return normalized
