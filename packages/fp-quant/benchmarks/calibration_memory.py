"""Runs convert --calibrate on a random Llama that is several times larger than a memory cap.

The cap is RLIMIT_DATA, on what is allocated after the imports. Linux only.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import multiprocessing
import random
import resource
import string
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from memory import _rise, _status

from fewbits.fp_quant._cli.main import main as command

WINDOWS, TOKENS = 2, 128


def write_model(folder: Path, layers: int, width: int) -> None:
    config = transformers.LlamaConfig(
        vocab_size=26,
        hidden_size=width,
        intermediate_size=3 * width,
        num_attention_heads=8,
        num_hidden_layers=layers,
        max_position_embeddings=TOKENS,
    )
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    letters = {letter: index for index, letter in enumerate(string.ascii_lowercase)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(folder)


def convert(model: Path, text: Path) -> None:
    options = f"--calibrate={text}", f"--windows={WINDOWS}", "--shard-mb=10", "--quiet"
    with contextlib.redirect_stdout(io.StringIO()):
        if command(["convert", str(model), f"{model}-out", *options]):
            raise RuntimeError("The conversion failed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=60, help="of 13.6 MB each")
    parser.add_argument("--cap-mb", type=int, default=192)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        small, large, text = (Path(temporary, name) for name in ("small", "large", "text.txt"))
        text.write_text(
            "".join(random.Random(0).choices(string.ascii_lowercase, k=WINDOWS * TOKENS))
        )
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.starmap(write_model, [(small, 1, 64), (large, options.layers, 512)])
        convert(small, text)  # for the imports
        cap = int((_status("VmData") + options.cap_mb) * 1e6)
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        rise = _rise(lambda: convert(large, text))
        size = sum(path.stat().st_size for path in large.iterdir()) / 1e6
    print(f"Model {size:.0f} MB, cap {options.cap_mb} MB, rise in peak memory {rise:.0f} MB")


if __name__ == "__main__":
    main()
