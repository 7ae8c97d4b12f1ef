"""A classifier in FP8 under plain DDP, written as for MS-AMP. Only the import differs.

torchrun --nproc-per-node=2 examples/originals/msamp_style.py
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

# import msamp
from fewbits.scaling_meta import msamp

FEATURES, CLASSES = 32, 8


def batch(teacher):
    x = torch.randn(128, FEATURES, device=teacher.device)
    return x, (x @ teacher).argmax(1)


def train(device, teacher, opt_level):
    model = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, CLASSES)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    model, optimizer = msamp.initialize(model, optimizer, opt_level=opt_level)
    model = nn.parallel.DistributedDataParallel(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=20, gamma=0.5)
    scaler = torch.amp.GradScaler(device.type)
    for _ in range(40):
        x, labels = batch(teacher)
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = F.cross_entropy(model(x), labels)
        scaler.scale(loss).backward()
        optimizer.all_reduce_grads(model)
        scaler.unscale_(optimizer)
        msamp.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
    return model.module.eval()


if __name__ == "__main__":
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo")
    torch.manual_seed(0)
    teacher = torch.randn(FEATURES, CLASSES, device=device)
    torch.manual_seed(1 + dist.get_rank())  # Each rank has its own data.
    for opt_level in "O1", "O2":
        model = train(device, teacher, opt_level)
        x, labels = batch(teacher)
        accuracy = (model(x).argmax(1) == labels).float().mean()
        print(f"rank {dist.get_rank()}, {opt_level}: {accuracy:.0%} are right")
        assert accuracy > 0.8
        for tensor in model.state_dict().values():  # the weights and the scales
            first = tensor.clone()
            dist.broadcast(first, src=0)
            assert torch.equal(tensor, first)
    dist.destroy_process_group()
