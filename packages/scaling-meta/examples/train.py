"""Trains a small transformer on the bytes of a text, in high precision and under each recipe."""

from __future__ import annotations

import argparse
import json
import math
import statistics
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

from fewbits.scaling_meta import clip_grad_norm_, convert, initialize

RUNS = "baseline", "delayed", "current", "rowwise", "block", "mxfp8", "O2"
WIDTH, HEADS, LAYERS, LENGTH, BATCH = 128, 4, 2, 64, 16
LEAST_BYTES, MOST_BYTES = 20 * LENGTH, 64 << 20


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        up, down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), up, nn.GELU(), down)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        for embedding in self.bytes, self.places:
            nn.init.normal_(embedding.weight, std=0.1)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, windows: Tensor) -> Tensor:
        logits = self.head(self.blocks(self.bytes(windows[:, :-1]) + self.places.weight))
        return F.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())


def bytes_of(name: str) -> Tensor:
    """The text in UTF-8 with plain line ends, however it was saved."""
    try:
        with Path(name).open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
        if len(raw) > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES >> 20} MiB")
        data = b"\n".join(raw.decode(json.detect_encoding(raw)).encode().splitlines())
        if 0 in data:
            raise UnicodeError("it holds NUL characters")
        if len(data) < LEAST_BYTES:
            raise ValueError(f"training needs at least {LEAST_BYTES} bytes of text")
    except (OSError, ValueError) as error:
        advice = "; save it as UTF-8" if isinstance(error, UnicodeError) else ""
        raise argparse.ArgumentTypeError(f"{name}: {error}{advice}") from None
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    known = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(known.get("avx512_bf16") or known.get("bf16"))


def train(run: str, seed: int, options: argparse.Namespace) -> tuple[list[float], float]:
    """The training loss of each step, and the loss on the last tenth of the text, held out."""
    text, device, steps = options.text, options.device, options.steps
    seen, held_out = text.tensor_split([len(text) * 9 // 10])
    torch.manual_seed(seed)
    model = Transformer().to(device)
    optimizer = torch.optim.AdamW(
        model.parameters(), 3e-3, (0.9, 0.95), weight_decay=0.1, fused=True
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.1 * steps), 1 - step / steps)
    )
    if run == "O2":
        initialize(model, optimizer, "O2")
    elif run != "baseline":
        convert(model, run)
    windows, curve = seen.unfold(0, LENGTH + 1, 1), []
    precision = torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device))
    for starts in torch.randint(len(windows), (steps, BATCH)):
        with precision:
            loss = model(windows[starts].to(device).long())
        optimizer.zero_grad()
        loss.backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        curve.append(loss.item())
    tests = held_out.unfold(0, LENGTH + 1, LENGTH)[:2048].to(device).long()
    with torch.no_grad(), precision:
        total = sum(model.eval()(part).item() * len(part) for part in tests.split(BATCH))
    return curve, total / len(tests)


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=bytes_of, required=True, metavar="FILE")
    parser.add_argument("--steps", type=positive, default=600)
    parser.add_argument("--seeds", type=positive, default=1)
    parser.add_argument("--plot", type=Path, default="curves.png")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=default)
    options = parser.parse_args()
    if not options.plot.parent.is_dir() or options.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error("--plot must be a .png, .svg or .pdf file in a folder that exists.")
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    print("| Run | Validation loss | Spread of seeds | Against the baseline | Worst seed |")
    print("| --- " * 5 + "|")
    for run in RUNS:
        curves, losses = zip(
            *(train(run, seed, options) for seed in range(options.seeds)), strict=True
        )
        name, mean = run, statistics.mean(losses)
        if run == "baseline":
            name, baseline = "bf16" if has_bf16(options.device) else "fp32", losses
        gaps = [ours / theirs - 1 for ours, theirs in zip(losses, baseline, strict=True)]
        spread = f"{(max(losses) - min(losses)) / mean:.2%}" if options.seeds > 1 else "one seed"
        cells = (
            name,
            f"{mean:.4f}",
            spread,
            f"{statistics.mean(gaps):+.2%}",
            f"{max(gaps, key=abs):+.2%}",
        )
        print(f"| {' | '.join(cells)} |", flush=True)
        span = math.ceil(options.steps / 30)
        smooth = torch.tensor(curves).mean(0).unfold(0, span, 1).mean(1)
        axes.plot(range(span, options.steps + 1), smooth.tolist(), label=name, linewidth=1)
    axes.set(xlabel="step", ylabel="training loss, nats a byte")
    axes.legend()
    figure.savefig(options.plot)


if __name__ == "__main__":
    main()
