"""A column-parallel layer and its checkpoint, written as for nanotron. Only the imports differ.

torchrun --nproc-per-node=2 examples/originals/nanotron_style.py
"""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn

# from nanotron.models.base import DTypeInvariantTensor, init_on_device_and_dtype
# from nanotron.parallel.parameters import NanotronParameter, SlicesPair, sanity_check
from fewbits.dtype_guard import (
    DTypeInvariantTensor,
    NanotronParameter,
    SlicesPair,
    init_on_device_and_dtype,
    sanity_check,
)

WHOLE = torch.arange(32.0).view(8, 4)


class ColumnLinear(nn.Module):
    def __init__(self, group):
        super().__init__()
        ranks, rows = dist.get_process_group_ranks(group), len(WHOLE) // group.size()
        mine = slice(group.rank() * rows, (group.rank() + 1) * rows)
        pair = SlicesPair(local_slices=(slice(None),), global_slices=(mine,))
        self.weight = NanotronParameter(WHOLE[mine].clone())
        self.weight.mark_as_sharded(ranks, (pair,), WHOLE.shape)
        self.gain = NanotronParameter(torch.ones(4))
        self.gain.mark_as_tied("gain", ranks, dist.ReduceOp.SUM, root_module=self)
        self.register_buffer("inv_freq", DTypeInvariantTensor(0.7 ** torch.arange(4.0)))


def unsharded(parameter, group):
    """Puts the shards together from their slices as text, which is how a checkpoint has them."""
    info, shards = parameter.get_sharded_info(), [None] * group.size()
    mine = SlicesPair.tuple_to_str(info.local_global_slices_pairs), parameter.data
    dist.all_gather_object(shards, mine, group)
    whole = parameter.new_zeros(info.unsharded_shape)
    for text, shard in shards:
        for pair in SlicesPair.tuple_from_str(text):
            whole[pair.global_slices] = shard[pair.local_slices]
    return whole


if __name__ == "__main__":
    dist.init_process_group("gloo")
    # In place of nanotron's ParallelContext, which needs NCCL.
    context = SimpleNamespace(tp_pg=dist.group.WORLD, ep_pg=dist.new_subgroups(1)[0])
    with init_on_device_and_dtype(device=torch.device("cpu"), dtype=torch.bfloat16):
        model, unsplit = ColumnLinear(context.tp_pg), ColumnLinear(context.ep_pg)
    sanity_check(model)
    assert (model.weight.dtype, model.inv_freq.dtype) == (torch.bfloat16, torch.float32)

    assert model.weight.get_sharded_info().is_tp_sharded(context)
    assert unsplit.weight.get_sharded_info().is_expert_sharded(context)
    assert not unsplit.weight.get_sharded_info().is_tp_sharded(context)
    assert torch.equal(unsharded(model.weight, context.tp_pg), WHOLE.bfloat16())
    print(f"rank {dist.get_rank()}: {model.weight.get_sharded_info().local_global_slices_pairs[0]}")
    dist.destroy_process_group()
