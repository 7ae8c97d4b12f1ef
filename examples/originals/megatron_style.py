"""A tensor-parallel MLP, written as for Megatron. Only the import differs.

torchrun --nproc-per-node=2 examples/originals/megatron_style.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

# from megatron.core import parallel_state, tensor_parallel
import fewbits.rng_tracker as parallel_state
import fewbits.rng_tracker as tensor_parallel

HIDDEN, INNER = 16, 64


class CopyToRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return sum_over_ranks(gradient)


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return sum_over_ranks(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def sum_over_ranks(x):
    total = x.clone()
    dist.all_reduce(total, group=parallel_state.get_tensor_model_parallel_group())
    return total


class ParallelMLP(nn.Module):
    def __init__(self):
        super().__init__()
        inner = INNER // parallel_state.get_tensor_model_parallel_world_size()
        with tensor_parallel.get_cuda_rng_tracker().fork():  # Each rank draws its own shard.
            self.up = nn.Linear(HIDDEN, inner)
            self.down = nn.Linear(inner, HIDDEN, bias=False)

    def forward(self, x):
        inner = F.gelu(self.up(CopyToRanks.apply(x)))
        with tensor_parallel.get_cuda_rng_tracker().fork():
            inner = F.dropout(inner, 0.1)
        # Outside a fork the ranks draw alike, so their copies of the output stay equal.
        return x + F.dropout(SumOverRanks.apply(self.down(inner)), 0.1)


def train(recompute):
    tensor_parallel.model_parallel_cuda_manual_seed(1234)
    with tensor_parallel.get_cuda_rng_tracker().device:
        mlp, x = ParallelMLP(), torch.randn(32, HIDDEN)
    optimizer, losses = torch.optim.SGD(mlp.parameters(), lr=1.0), []
    for _ in range(20):
        y = tensor_parallel.checkpoint(mlp, False, x) if recompute else mlp(x)
        loss = y.square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


if __name__ == "__main__":
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    losses = train(recompute=True)
    print(f"rank {dist.get_rank()}: the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
    assert losses[-1] < losses[0] / 2
    assert torch.equal(losses, train(recompute=False))
    assert torch.equal(sum_over_ranks(losses), 2 * losses)
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
