"""Trains a sharded Llama in FP8 or FP4 on the bytes of a text, then runs it in NVFP4.

Start it with torchrun. Start it again, on any number of ranks, and it resumes.
"""

from __future__ import annotations

import os
import warnings
from argparse import Namespace
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from checkpoints import Checkpoints
from options import HEAD_WIDTH, parse, settings_of
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

from fewbits import dtype_guard, fp_quant, meta_init, rng_tracker, scaling_meta

WARMUP_STEPS = 20


def deferred_llama(options: Namespace) -> LlamaForCausalLM:
    """It has no memory yet, and its rotary frequencies stay in fp32 through any cast."""
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=options.width,
        intermediate_size=3 * options.width,
        num_hidden_layers=options.layers,
        num_attention_heads=options.width // HEAD_WIDTH,
        bos_token_id=None,
        eos_token_id=None,
    )
    with meta_init.init_meta_context():
        model = LlamaForCausalLM(config)
    for layer in model.model.layers:
        # Llama's only dropout is inside fused attention, where no key reaches.
        layer.mlp.act_fn = nn.Sequential(layer.mlp.act_fn, nn.Dropout(options.dropout))
    return dtype_guard.guard(model, "*inv_freq")


def shard(model: LlamaForCausalLM, mesh: DeviceMesh, dtype: torch.dtype) -> None:
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
    plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers if mesh["tp"].size() > 1 else ():
        parallelize_module(layer, mesh["tp"], plan, src_data_rank=None)
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for module in *model.model.layers, model:
        fully_shard(module, mesh=mesh["dp"], mp_policy=policy)
        # Summed, not averaged: see `train`.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)


def total_loss(model: nn.Module, windows: Tensor) -> Tensor:
    windows = windows.to(model.device, torch.int64)
    logits = model(windows[:, :-1], use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten(), reduction="sum")


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def train(options: Namespace, text: Tensor, mesh: DeviceMesh) -> Path:
    """Carries the run on to its last step, and returns that step's checkpoint."""
    checkpoints = Checkpoints(options.out, settings_of(options))
    data_parallel, tensor_parallel = mesh["dp"], mesh["tp"]
    say(f"FSDP {data_parallel.size()} x TP {tensor_parallel.size()} on {mesh.device_type}")

    model = deferred_llama(options)
    shard(model, mesh, getattr(torch, options.dtype))
    rng_tracker.init_model(model, options.seed)  # draws this rank's shards, and nothing else
    meta_init.materialize_module(model)
    piece = {-1: tensor_parallel.get_local_rank()}
    rng_tracker.key_dropout(model, options.seed, sharded={"*.mlp": piece})
    if hasattr(model, "activation_checkpointing_enable"):
        model.activation_checkpointing_enable()
    else:  # its name in transformers 5.17
        model.gradient_checkpointing_enable()
    optimizer = scaling_meta.AdamW(model.parameters(), betas=(0.9, 0.95), seed=options.seed)
    scaling_meta.initialize(model, optimizer, "O3", recipe=options.recipe, skip="lm_head")

    done = checkpoints.resume(model, optimizer)
    if done:
        say(f"Resumed after step {done}" + (", so training is over" * (done >= options.steps)))
    windows = text.unfold(0, options.length + 1, 1)
    samples = torch.arange(options.batch).chunk(data_parallel.size())[
        data_parallel.get_local_rank()
    ]
    for step in range(done + 1, options.steps + 1):
        # The batch, the masks and the rate follow from the step, so they need no saved state.
        key = rng_tracker.key(options.seed, "batch", step)
        starts = rng_tracker.uniform_(torch.empty(options.batch), key).double() * len(windows)
        rate = options.lr * min(step / WARMUP_STEPS, (WARMUP_STEPS / step) ** 0.5)
        optimizer.param_groups[0]["lr"] = rate
        with rng_tracker.dropout_step(step, samples):
            loss = total_loss(model, windows[starts.long()[samples]])
        # Divided by all ranks' tokens, gradients have the same size on every layout, so their
        # FP8 scales still fit after a resume on another.
        loss = loss / (options.batch * options.length)
        loss.backward()
        norm = scaling_meta.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        optimizer.step()
        optimizer.zero_grad()
        if step % options.log_every == 0:
            dist.all_reduce(loss := loss.detach(), group=data_parallel.get_group())
            say(f"step {step:5}  loss {loss:.6f}  gradient norm {norm.item():.4f}")
        if step % options.save_every == 0 or step == options.steps:
            checkpoints.save(step, model, optimizer)
    return checkpoints.path(max(done, options.steps))


@torch.no_grad()
def serve(options: Namespace, held_out: Tensor, checkpoint: Path, device: str) -> None:
    """One process opens the sharded checkpoint, quantizes the model and lets it write."""
    model = meta_init.materialize_module(deferred_llama(options).bfloat16(), device=device).eval()
    with warnings.catch_warnings(action="ignore"):  # torch remarks that this process is alone
        dcp.load({"model": model.state_dict()}, checkpoint_id=checkpoint, no_dist=True)
    windows = held_out.unfold(0, options.length + 1, options.length)[:32]
    before = total_loss(model, windows) / windows[:, 1:].numel()
    fp_quant.quantize_model(model, "nvfp4", progress=False)
    after = total_loss(model, windows) / windows[:, 1:].numel()
    print(f"Held-out loss: {before:.4f} in bf16, {after:.4f} in NVFP4")
    fp_quant.save(model, path := options.out / "nvfp4.safetensors")
    print(f"Saved {path}")

    torch.manual_seed(options.seed)
    prompt = torch.tensor([list(os.fsencode(options.prompt))], device=device)
    tokens = model.generate(prompt, max_new_tokens=options.length, do_sample=True, temperature=0.6)
    print(ascii(bytes(tokens[0].tolist()).decode(errors="replace")))


def main(arguments: list[str] | None = None) -> None:
    options = parse(__doc__, arguments)
    text = torch.frombuffer(bytearray(options.text), dtype=torch.uint8)
    seen, held_out = text.tensor_split([len(text) * 9 // 10])
    mesh = rng_tracker.initialize_model_parallel(
        options.tp, distributed_timeout_minutes=options.timeout
    )
    checkpoint = train(options, seen, mesh)
    rank = dist.get_rank()
    dist.destroy_process_group()
    if rank == 0:
        serve(options, held_out, checkpoint, mesh.device_type)


if __name__ == "__main__":
    main()
