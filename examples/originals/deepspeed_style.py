"""LoRA over a sharded FP8 Llama, written as for DeepSpeed. Only the import differs.

torchrun --nproc-per-node=2 examples/originals/deepspeed_style.py
"""

import tempfile

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig

# from deepspeed.linear import Init, LoRAConfig, QuantizationConfig
# from deepspeed.linear.optimized_linear import LoRAOptimizedLinear
from fewbits.fp_quant import Init, LoRAConfig, LoRAOptimizedLinear, QuantizationConfig

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 64}

if __name__ == "__main__":
    torch.manual_seed(0)
    original = AutoModelForCausalLM.from_config(LlamaConfig(**SIZES, num_attention_heads=4))
    checkpoint = tempfile.TemporaryDirectory()  # It stands in for a model on the hub.
    original.bfloat16().save_pretrained(checkpoint.name)

    dist.init_process_group()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", dist.get_node_local_rank()))
    lora = LoRAConfig(
        8, base_weight_sharding=dist.get_world_size(), offload=True, offload_ratio=0.5
    )
    with checkpoint, Init(lora_config=lora, quant_config=QuantizationConfig(group_size=64)):
        model = AutoModelForCausalLM.from_pretrained(checkpoint.name)
    model.to(device).train()
    assert sum(isinstance(module, LoRAOptimizedLinear) for module in model.modules()) == 7
    name = "model.layers.0.mlp.up_proj"
    loaded, saved = (
        model.get_submodule(name).full_weight().cpu(),
        original.get_submodule(name).weight,
    )
    torch.testing.assert_close(loaded, saved, rtol=0.07, atol=1e-5)

    tokens = torch.arange(dist.get_rank(), 32 + dist.get_rank(), device=device).view(2, 16)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    losses = []
    for _ in range(8):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(f"rank {dist.get_rank()}: the loss fell from {losses[0]:.2f} to {losses[-1]:.2f}")
    assert losses[-1] < losses[0] - 0.3
    dist.destroy_process_group()
