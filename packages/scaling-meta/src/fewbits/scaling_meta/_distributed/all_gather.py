"""FSDP2's weight all-gather in FP8, through ``fsdp_pre_all_gather`` and ``fsdp_post_all_gather``.

The public way to supply these hooks is a tensor subclass, which would replace the parameters and
leak into optimizers and checkpoints. So this module, and no other, reaches into FSDP2's private
``FSDPParam`` records, and attaches the hooks to the local shard that each one hands to FSDP2.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fewbits.kernels import E4M3, PackedMatrix, Scheme, dequantize_blocks

from .._casts import cast_untransposed

# A scale for each row needs no agreement between ranks, and is the same at any world size.
_SCHEME = Scheme(E4M3, (1, None))
_RECORD = "_fp8_gather"


def _pre_all_gather(
    shard: Tensor, dtype: torch.dtype, mesh: Any
) -> tuple[tuple[Tensor, Tensor], None]:
    packed = cast_untransposed(shard.to(dtype), _SCHEME)
    return (packed.codes, packed.scales), None


def _post_all_gather(
    gathered: tuple[Tensor, Tensor], metadata: None, dtype: torch.dtype, *, out: Any = None
) -> Any:
    codes, scales = gathered
    weight = dequantize_blocks(PackedMatrix(_SCHEME, codes.shape[1], codes, scales), dtype=dtype)
    if out is None:
        return weight, [weight]
    # Through .data, since autograd has saved this tensor and would see a change.
    local = getattr(out, "_local_tensor", out).data
    local.copy_(weight[: len(local)])
    return None


@functools.cache
def _with_extension(kind: type) -> type:
    def shard(self: Any) -> Tensor:
        padded: Any = self._sharded_param_data.view(self.padded_sharded_param_size)
        dtype = self.mp_policy.param_dtype or padded.dtype
        padded.fsdp_pre_all_gather = functools.partial(_pre_all_gather, padded.detach(), dtype)
        padded.fsdp_post_all_gather = _post_all_gather
        return padded  # type: ignore[no-any-return]

    return type(kind.__name__, (kind,), {"_sharded_local_tensor": property(shard)})


def _is_in_fp8(record: Any) -> bool:
    return _RECORD in vars(record._module_info.module)


def sharded_weights(model: nn.Module, layers: set[nn.Module]) -> list[Any]:
    """FSDP2's records of these layers' weights, less those that other modules use too."""
    records = []
    for module in model.modules():
        if hasattr(type(module), "_get_fsdp_state"):
            state = module._get_fsdp_state()  # type: ignore[operator]
            groups = getattr(state, "_fsdp_param_groups", None)
            for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
                records += group.fsdp_params
    chosen = [
        record
        for record in dict.fromkeys(records)
        if record._module_info.param_name == "weight"
        and record.sharded_param.ndim == 2
        and {record._module_info.module, *record._module_info.shared_modules} <= layers
    ]
    if not chosen:
        raise ValueError(
            "initialize: O3 gathers weights in FP8 under FSDP2, and no linear layer is sharded. "
            "Call fully_shard first, or use O2."
        )
    for record in chosen:
        if record.all_gather_outputs and not _is_in_fp8(record):
            raise RuntimeError("initialize: O3 must be set up before the model's first call.")
        if record.offload_to_cpu or record.fsdp_placement.dim != 0:
            raise ValueError("initialize: O3 needs weights sharded by rows, without CPU offload.")
        after = record.post_forward_mesh_info
        if after is not None and after.mesh != record.mesh_info.mesh:
            raise ValueError("initialize: O3 needs reshard_after_forward to be True or False.")
    # A weight that one rank holds whole is never sent, and torch 2.13 would drop its scales.
    return [record for record in chosen if getattr(record.mesh_info, "shard_mesh_size", 1) > 1]


def gather_in_fp8(records: list[Any], left_out: set[nn.Module]) -> None:
    for record in records:
        users = record._module_info.module, *record._module_info.shared_modules
        if left_out.isdisjoint(users) and not _is_in_fp8(record):
            kind: type = type(record)
            record.__class__ = _with_extension(kind)
            record._init_extensions()
            vars(record._module_info.module)[_RECORD] = record


def gather_unquantized(layers: Iterable[nn.Module]) -> None:
    records = {layer: vars(layer)[_RECORD] for layer in layers if _RECORD in vars(layer)}
    if any(record.sharded_state.name != "SHARDED" for record in records.values()):
        raise RuntimeError(
            "FSDP2 still holds weights gathered in FP8. Call reshard() before convert or revert."
        )
    for layer, record in records.items():
        del vars(layer)[_RECORD]
        record.__class__ = type(record).__base__
        record.all_gather_outputs = []
        vars(record).pop("_unsharded_param", None)
        record._init_extensions()
