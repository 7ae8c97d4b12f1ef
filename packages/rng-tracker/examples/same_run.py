"""Trains a model with dropout in one process and under FSDP2, and prints both loss curves.

Run it with `python same_run.py`. It starts its own processes, on the CPU.
"""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fewbits.rng_tracker import dropout_step, init_model, key, key_dropout, normal_

SEED, RANKS, BATCH, WIDTH, STEPS = 1234, 2, 32, 16, 5


def train(rank: int = 0, ranks: int = 1) -> list[float]:
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Dropout(0.2), nn.Linear(64, 1))
    if ranks > 1:
        fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)))
    init_model(model.to_empty(device="cpu"), SEED)
    key_dropout(model, SEED)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    share, losses = BATCH // ranks, []
    first = rank * share
    for step in range(STEPS):
        place = {"global_shape": (BATCH, WIDTH), "offset": (first, 0)}
        x = normal_(torch.empty(share, WIDTH), key(SEED, "data", step), **place)
        with dropout_step(step, range(first, first + share)):
            loss = F.mse_loss(model(x), x[:, :1])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        mean = loss.detach() / ranks
        if ranks > 1:
            dist.all_reduce(mean)
        losses.append(mean.item())
    return losses


def run_rank(rank: int, folder: str) -> None:
    store = dist.FileStore(str(Path(folder, "store")), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    losses = train(rank, RANKS)
    if rank == 0:
        print(f"step  one process  FSDP2 on {RANKS}")
        for step, (alone, sharded) in enumerate(zip(train(), losses, strict=True)):
            print(f"{step:4}  {alone:11.6f}  {sharded:10.6f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (folder,), nprocs=RANKS)
