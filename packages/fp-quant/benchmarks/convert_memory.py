"""The peak memory of converting and loading SmolLM2-135M's shape, and ten times its size.

Each measurement has a fresh process, and counts the rise after imports. Linux only.
"""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import tempfile
import threading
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
    # This process does no work itself, so it is safe to fork, which saves the imports.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for name, shape in SHAPES.items():
            with tempfile.TemporaryDirectory() as temporary:
                folder = Path(temporary)
                results = pool.apply(write_model, [folder / "in", shape])
                for size in SHARD_MB:
                    results[f"convert, {size} MB shards"] = pool.apply(converting, [folder, size])
                results["adapter"] = pool.apply(write_adapter, [folder])
                merging = folder, size, f"--adapter={folder}/adapter"
                results[f"convert --adapter, {size} MB shards"] = pool.apply(converting, merging)
                results["result"] = sum(p.stat().st_size for p in folder.glob("out/*")) / 1e6
                results["from_pretrained, without page cache"] = pool.apply(loading, [folder])
            for what, megabytes in results.items():
                print(f"{name:4}{what:38}{megabytes:6.0f} MB", flush=True)


if __name__ == "__main__":
    main()
