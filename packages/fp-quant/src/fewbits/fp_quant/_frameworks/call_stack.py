"""The workarounds that depend on who calls a quantized tensor. No other module reads the stack.

Each library below has no hook for tensor subclasses at one step, and calls an ordinary method
there, such as ``new_zeros`` or ``numel``. An aten handler cannot serve it, because every other
caller must still get the ordinary result from the same arguments. The comment on each group says
what is missing. Importing this module fills ``WORKAROUNDS``, and changes nothing in any library.
"""

from __future__ import annotations

import functools
import linecache
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from .._distributed import ddp, fsdp
from .._distributed.shard import QuantizedShard
from .._internals import IS_PARAMETER, no_subclass_torch_function
from .._tensor.memory import no_memory
from .._tensor.quantized import QuantizedTensor
from .._tensor.read_only import WORKAROUNDS, ReadOnlyTensor, refuse_write
from . import accelerate

Handler = Callable[..., Any]
Locals = dict[str, Any]

_GET_SHAPE, _GET_DTYPE = (getattr(Tensor, name).__get__ for name in ("shape", "dtype"))
# Every model calls these, so only the nearest frames are searched for their callers.
_SEARCH_DEPTHS = dict.fromkeys((_GET_SHAPE, _GET_DTYPE, Tensor.numel, "swap"), 6)
# By tensor function, then the calling function's name, then the end of its module's name.
_HANDLERS: dict[Any, dict[str, dict[str, Handler]]] = {}


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _locals_of(module: str, caller: str) -> Locals:
    """The local variables of ``caller``, which are empty unless it is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == caller and _module_of(frame).endswith(module):
            return frame.f_locals
        frame = frame.f_back
    return {}


def _dispatch(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    callers, depth = _HANDLERS[function], _SEARCH_DEPTHS.get(function, sys.maxsize)
    frame: FrameType | None = sys._getframe(3)  # past workaround() and the tensor's method
    while frame is not None and depth:
        if frame.f_code.co_name in callers:
            for module, handler in callers[frame.f_code.co_name].items():
                if _module_of(frame).endswith(module):
                    return handler(frame.f_locals, *args, **kwargs)
        frame, depth = frame.f_back, depth - 1
    return NotImplemented


def _when(function: Any, module: str, caller: str) -> Callable[[Handler], Handler]:
    """While ``caller`` runs, the handler gets its locals and then the function's arguments.

    It returns NotImplemented for the ordinary result.
    """

    def register(handler: Handler) -> Handler:
        _HANDLERS.setdefault(function, {}).setdefault(caller, {})[module] = handler
        WORKAROUNDS[function] = functools.partial(_dispatch, function)
        return handler

    return register


# FSDP2 makes a shard with chunk, new_zeros, narrow and copy_, and aten handlers serve all but
# new_zeros. Models call weight.new_zeros for their own buffers, so only FSDP2 may get a packed
# one. This is also the one chance to see its options, some of which need unquantized shards.
_FSDP = "._fsdp_param", "__init__"


def _is_quantized_matrix(weight: Tensor) -> bool:
    """FSDP2 shards a quantized vector as dequantized values."""
    return type(weight) is QuantizedTensor and isinstance(weight, nn.Parameter) and weight.ndim > 1


@_when(Tensor.new_zeros, *_FSDP)
def _new_shard(caller: Locals, weight: Any, size: torch.Size) -> Any:
    if not _is_quantized_matrix(weight):
        return NotImplemented
    return fsdp.new_shard(caller["self"], weight, size)


# FSDP2 refuses transposed strides, although a stack of transposed experts can be cut between them.
@_when(Tensor.is_contiguous, *_FSDP)
def _is_contiguous_to_shard(caller: Locals, weight: Any, **_: Any) -> Any:
    if not _is_quantized_matrix(weight):
        return NotImplemented
    fsdp.require_shardable(caller["self"], weight)
    return True


@_when(Tensor.stride, *_FSDP)
def _stride_to_shard(caller: Locals, weight: Any, *dim: int) -> Any:
    if not _is_quantized_matrix(weight):
        return NotImplemented
    return torch.empty(weight.shape, device="meta").stride(*dim)


# A full state dict is dequantized by its all-gather. Where one rank has every row there is no
# all-gather, and the local shard is handed out by the same ops as for a sharded state dict.
@_when(Tensor.view_as, ".tensor._api", "full_tensor")
def _view_full_tensor(caller: Locals, tensor: Any, other: Any) -> Any:
    return tensor._values_for_reading() if isinstance(tensor, QuantizedShard) else NotImplemented


@_when(torch.ops.aten.detach.default, ".checkpoint.state_dict", "_get_model_state_dict")
def _detach_for_full_state_dict(caller: Locals, tensor: Any) -> Any:
    has_every_row = isinstance(tensor, QuantizedShard) and tensor._whole.ranks == 1
    wanted = has_every_row and caller["info"].full_state_dict
    return tensor._values_for_reading() if wanted else NotImplemented


# With broadcast_from_rank0, the other ranks expect unquantized values, and torch writes those
# straight into the parameters, before any hook of load_state_dict runs.
@_when(Tensor.to, "._state_dict_utils", "_broadcast_tensors")
def _values_to_broadcast(caller: Locals, tensor: Any, *args: Any) -> Any:
    return tensor._values_for_reading().contiguous().to(*args)


@_when(Tensor.copy_, "._state_dict_utils", "_distribute_tensors")
def _copy_broadcast_values(caller: Locals, shard: Any, source: Tensor) -> Any:
    return fsdp.load_into(caller["local_state"], source)


# async_save's stager copies only attributes into the result of new_empty, so an ordinary result
# would be saved uninitialized. Shards have an aten handler; a whole weight's new_empty is public.
@_when(Tensor.new_empty, "._state_dict_stager", "_offload_tensor")
def _new_to_stage(caller: Locals, tensor: Any, size: Any, device: Any) -> Any:
    is_whole = tensor is caller["x"] and not isinstance(tensor, QuantizedShard)
    return tensor.to(device, copy=True) if is_whole else NotImplemented


# The dispatcher does not look into the nested lists that these collectives take, and gloo would
# follow their tensors' null pointers. scatter replaces a complex tensor by its real view, which
# is the only place to substitute the dequantized values.
@_when(Tensor.is_complex, ".distributed_c10d", "scatter")
def _is_scatter_input(caller: Locals, tensor: Any) -> bool:
    return tensor is not caller["tensor"]


@_when(torch.view_as_real, ".distributed_c10d", "scatter")
def _values_to_scatter(caller: Locals, tensor: Any) -> Any:
    return tensor._values_for_reading().contiguous()


@_when(_GET_DTYPE, ".distributed_c10d", "all_gather")
@_when(_GET_DTYPE, ".distributed_c10d", "gather")
def _refuse_as_gather_output(caller: Locals, tensor: Any) -> Any:
    if tensor is not caller["tensor"]:
        raise refuse_write("Gathering")
    return NotImplemented


# DDP's first broadcast concatenates the parameters in C++ and copies the result back. A handler
# there would see only dequantized values, and no process group.
@_when(Tensor.detach, ".distributed.utils", "_sync_module_states")
def _detach_to_replicate(caller: Locals, tensor: Any) -> Any:
    if type(tensor) is not QuantizedTensor:
        return NotImplemented
    if not any(isinstance(state, ddp.AlreadyBroadcast) for state in caller["module_states"]):
        ddp.broadcast_packed(caller)
    return torch.zeros(1, dtype=torch.uint8, device=tensor.device).as_subclass(ddp.AlreadyBroadcast)


# accelerate knows other libraries' quantized tensors by their class names. It offloads any other
# as weight.cpu().numpy(), and reloads it if the array has the old weight's shape and dtype.
_ACCELERATE = "accelerate.utils.modeling"
_SETTER = _ACCELERATE, "set_module_tensor_to_device"
_WRITER = "accelerate.utils.offload", "offload_weight"


def _will_be_read_packed(caller: Locals, weight: Any) -> bool:
    if type(weight) is not QuantizedTensor or weight is not caller["weight"]:
        return False
    if not (loader := _locals_of(_ACCELERATE, "load_checkpoint_in_model")):
        return True
    module, _, name = caller["weight_name"].rpartition(".")
    return weight._is_packed_like(getattr(loader["model"].get_submodule(module), name))


@_when(_GET_DTYPE, *_WRITER)
def _dtype_to_write(caller: Locals, weight: Any) -> Any:
    return torch.uint8 if _will_be_read_packed(caller, weight) else NotImplemented


@_when(Tensor.cpu, *_WRITER)
def _bytes_to_write(caller: Locals, weight: Any) -> Any:
    return accelerate.to_bytes(weight) if _will_be_read_packed(caller, weight) else NotImplemented


def _is_given_bytes(caller: Locals, weight: Any) -> bool:
    return weight is caller.get("old_value") and accelerate.is_bytes(caller["value"])


@_when(_GET_SHAPE, *_SETTER)
def _shape_to_read(caller: Locals, weight: Any) -> Any:
    return caller["value"].shape if _is_given_bytes(caller, weight) else NotImplemented


@_when(_GET_DTYPE, *_SETTER)
def _dtype_to_read(caller: Locals, weight: Any) -> Any:
    return torch.uint8 if _is_given_bytes(caller, weight) else NotImplemented


@_when(QuantizedTensor, *_SETTER)
def _weight_from_bytes(caller: Locals, value: Tensor) -> Any:
    if not (isinstance(old := caller["old_value"], QuantizedTensor) and accelerate.is_bytes(value)):
        return NotImplemented
    with no_subclass_torch_function():  # for its true shape and dtype
        return accelerate.from_bytes(value, like=old)


def weight_being_replaced() -> Any:
    """The weight whose class accelerate is calling to make its replacement, or None."""
    return _locals_of(*_SETTER).get("old_value")


# diffusers' group offloading rebuilds a weight from its moved parts, and swaps the two with all
# their attributes. The weight would then no longer be an nn.Parameter.
@_when("swap", ".group_offloading", "_swap_wrapper_tensor")
def _stay_a_parameter(caller: Locals, tensor: Any) -> None:
    if tensor is caller["source"] and isinstance(caller["param"], nn.Parameter):
        setattr(tensor, IS_PARAMETER, True)


# Frameworks compute a model's size as numel() times the size of an element. torch's own code
# relies on both, so only these callers get a count that multiplies to the packed size.
class _Count(int):
    nbytes: int

    def __mul__(self, element_size: object) -> int:
        return self.nbytes

    __rmul__ = __mul__


@_when(Tensor.numel, ".modeling_utils", "get_memory_footprint")  # transformers and diffusers
@_when(Tensor.numel, _ACCELERATE, "compute_module_sizes")
@_when(Tensor.numel, "transformers.integrations.accelerate", "compute_module_sizes")
def _count_for_size(caller: Locals, tensor: Tensor) -> int:
    count = _Count(tensor.shape.numel())
    count.nbytes = tensor.nbytes
    return count


@_when(Tensor.numel, ".model_summary", "model_size")
def _count_for_lightning(caller: Locals, tensor: Tensor) -> Any:
    """It sums the counts first, and takes every element to have the trainer's precision."""
    megabytes = getattr(caller["self"], "_precision_megabytes", None)
    return tensor.nbytes / 1e6 / megabytes if megabytes else NotImplemented


# A wrapper has no memory to point at. Whether a caller will follow an address or only compare it
# cannot be told from the call, so those known to be harmless get one, and all others an error.
def _data_ptr(tensor: Any) -> Any:
    caller = _module_of(sys._getframe(3))
    if caller.startswith(("accelerate.", "peft.", "transformers.")):  # to find tied weights
        while isinstance(tensor, ReadOnlyTensor):
            tensor = tensor._parts()[0]
        return tensor.data_ptr()
    # Zero is how torch recognizes a wrapper. Only its ONNX exporter does not check.
    is_checked = caller.startswith("torch.") and not caller.startswith("torch.onnx")
    return 0 if is_checked else NotImplemented


def _may_see_storage() -> bool:
    """torch uses a wrapper's storage only for its size, and to tell tensors apart."""
    return _module_of(sys._getframe(4)).startswith("torch.")


# TorchScript's writers follow the null pointer in C++. Before that, the zip writer asks for the
# tensor's layout and the flatbuffer writer for its strides.
def _is_torchscript_writer(frame: FrameType) -> bool:
    name = frame.f_code.co_name
    return _module_of(frame).startswith("torch.jit.") and ("save" in name or "package" in name)


def _refuse_zip_writer() -> None:
    frame = sys._getframe(3)
    code = frame.f_code
    # A ScriptFunction's save has no frame, so only the line that calls it shows it.
    line = linecache.getline(code.co_filename, frame.f_lineno) if "save" in code.co_names else ""
    if _is_torchscript_writer(frame) or ".save(" in line:
        raise no_memory("torch.jit.save")


def _refuse_flatbuffer_writer() -> None:
    if _is_torchscript_writer(sys._getframe(3)):
        raise no_memory("Saving TorchScript as a flatbuffer")


WORKAROUNDS["data_ptr"], WORKAROUNDS["storage"] = _data_ptr, _may_see_storage
WORKAROUNDS["layout"], WORKAROUNDS["strides"] = _refuse_zip_writer, _refuse_flatbuffer_writer
