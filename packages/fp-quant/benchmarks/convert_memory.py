"""The peak memory of converting and loading SmolLM2-135M's shape, and ten times its size.

Each measurement has a fresh process, and counts the rise after imports. Linux only.
"""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import tempfile
import threading
from itertools import product
from pathlib import Path

import peft
import torch
import transformers
from memory import _rise, _status
from safetensors.torch import save_file

from fewbits.fp_quant._cli import convert  # noqa: F401 (so that importing it is not measured)
from fewbits.fp_quant._cli.main import main as command
from fewbits.fp_quant.hf import FewbitsConfig

FIELDS = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
FIELDS += ("num_hidden_layers",)
SHAPES = {"1x": (576, 1536, 9, 3, 30), "10x": (1920, 5120, 30, 10, 32)}
SHARD_MB = 500, 100


def write_model(folder: Path, shape: tuple[int, ...]) -> dict[str, float]:
    config = transformers.LlamaConfig(
        **dict(zip(FIELDS, shape, strict=True)),
        vocab_size=49152,
        tie_word_embeddings=True,
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        parameters = dict(transformers.LlamaForCausalLM(config).named_parameters())
    noise = (torch.randn(max(p.numel() for p in parameters.values())) / 50).bfloat16()
    weights = {name: noise[: p.numel()].view(p.shape).clone() for name, p in parameters.items()}
    save_file(weights, folder / "model.safetensors")
    sizes = [weight.nbytes / 1e6 for weight in weights.values()]
    return {"source": sum(sizes), "largest tensor": max(sizes)}


def write_adapter(folder: Path, rank: int = 64) -> float:
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(
            transformers.AutoConfig.from_pretrained(folder / "in")
        )
        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
    empty = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    weights = {name: torch.randn(tensor.shape) / 50 for name, tensor in empty.items()}
    model.active_peft_config.save_pretrained(folder / "adapter")
    save_file(weights, folder / "adapter" / "adapter_model.safetensors")
    return sum(weight.nbytes for weight in weights.values()) / 1e6


def write_modelopt(folder: Path, shape: tuple[int, ...], experts: int = 16) -> dict[str, float]:
    """As many weights in ModelOpt's NVFP4, with each MLP cut into experts of their own scales."""
    sizes = dict(zip(FIELDS, shape, strict=True))
    hidden, width = sizes["hidden_size"], sizes["intermediate_size"] // experts
    config = transformers.MixtralConfig(
        **sizes | {"intermediate_size": width},
        num_local_experts=experts,
        vocab_size=49152,
        tie_word_embeddings=True,
        architectures=["MixtralForCausalLM"],
        dtype="bfloat16",
        quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"},
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        parameters = transformers.MixtralForCausalLM(config).named_parameters()
    shapes = {name: p.shape for name, p in parameters if p.ndim < 3}
    for layer, expert, part in product(range(config.num_hidden_layers), range(experts), "123"):
        name = f"model.layers.{layer}.block_sparse_moe.experts.{expert}.w{part}.weight"
        shapes[name] = (hidden, width) if part == "2" else (width, hidden)
    entries = {}
    for name, (*rows, cols) in shapes.items():
        if "_proj" in name or "experts" in name:
            entries[name] = torch.full((*rows, cols // 2), 0x35, dtype=torch.uint8)
            entries[f"{name}_scale"] = torch.ones(*rows, cols // 16).to(torch.float8_e4m3fn)
            entries[f"{name}_scale_2"] = torch.rand(()) + 1
            entries[name.replace("weight", "input_scale")] = torch.ones(())
        else:
            entries[name] = torch.ones(*rows, cols, dtype=torch.bfloat16)
    save_file(entries, folder / "model.safetensors")
    return {"ModelOpt source": sum(entry.nbytes for entry in entries.values()) / 1e6}


def converting(folder: Path, shard_mb: int, *options: str) -> float:
    arguments = ["convert", f"{folder}/in", f"{folder}/out", f"--shard-mb={shard_mb}", "--force"]
    codes = []
    with contextlib.redirect_stdout(io.StringIO()):
        rise = _rise(lambda: codes.append(command([*arguments, *options, "--quiet"])))
    if codes != [0]:
        raise RuntimeError("The conversion failed.")
    return rise


def loading(folder: Path) -> float:
    """Sampled, because the peak that Linux keeps includes the mapped file's page cache."""
    samples, done = [_status("RssAnon")], threading.Event()

    def sample() -> None:
        while not done.wait(0.002):
            samples.append(_status("RssAnon"))

    threading.Thread(target=sample, daemon=True).start()
    transformers.logging.disable_progress_bar()
    config = FewbitsConfig("nvfp4")
    transformers.LlamaForCausalLM.from_pretrained(folder / "in", quantization_config=config)
    done.set()
    return max(samples) - samples[0]


def main() -> None:
    # PEFT imports its optional libraries as it wraps a first layer, which is not to be measured.
    layers = torch.nn.Sequential(torch.nn.Linear(1, 1))
    peft.get_peft_model(layers, peft.LoraConfig(target_modules=["0"]))
    # This process does no work itself, so it is safe to fork, which saves the imports.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for name, shape in SHAPES.items():
            with tempfile.TemporaryDirectory() as temporary:
                folder = Path(temporary)
                results = pool.apply(write_model, [folder / "in", shape])
                for size in SHARD_MB:
                    results[f"convert, {size} MB shards"] = pool.apply(converting, [folder, size])
                shared = folder, size, "--format=compressed-tensors"
                results[f"shared scales, {size} MB shards"] = pool.apply(converting, shared)
                results["adapter"] = pool.apply(write_adapter, [folder])
                merging = folder, size, f"--adapter={folder}/adapter"
                results[f"convert --adapter, {size} MB shards"] = pool.apply(converting, merging)
                results["result"] = sum(p.stat().st_size for p in folder.glob("out/*")) / 1e6
                results["from_pretrained, without page cache"] = pool.apply(loading, [folder])
                results |= pool.apply(write_modelopt, [folder / "in", shape])
                for format in "fewbits", "compressed-tensors":
                    rise = pool.apply(converting, [folder, size, f"--format={format}"])
                    results[f"ModelOpt to {format}"] = rise
            for what, megabytes in results.items():
                print(f"{name:4}{what:38}{megabytes:6.0f} MB", flush=True)


if __name__ == "__main__":
    main()
