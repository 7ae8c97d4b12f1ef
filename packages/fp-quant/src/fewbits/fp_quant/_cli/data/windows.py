"""Turns text into windows of tokens, or has the model write them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .files import Text
from .records import rendered

WINDOW = 512
# To calibrate on. A token teaches a layer far more by least squares than by a gradient.
WINDOWS, DISTILLED_WINDOWS = 20, 160
# Stands for the text that the model is to write.
OWN_TEXT = object()
# A tokenizer needs about a hundred bytes for each character that it is given at once.
_PIECE = 1 << 20
_WRITTEN_AT_ONCE = 32


def python_manual() -> str:
    """English prose that every installation has."""
    return "".join(topics[name] for name in ("execmodel", "types", "specialnames", "compound"))


def context_of(config: Any) -> int | None:
    """The most tokens that the model takes at once, if it says."""
    limit = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def _pieces(texts: Iterable[str], size: int) -> Iterator[str]:
    """The texts with blank lines between them, in pieces that end before a space if they can."""
    held = ""
    for index, text in enumerate(filter(str.strip, texts)):
        held += f"\n\n{text}" if index else text
        start = 0
        while len(held) - start > size:
            space = held.rfind(" ", start + size // 2, start + size)
            yield held[start : (start := space if space > 0 else start + size)]
        held = held[start:]
    if held:
        yield held


def _tokens(text: Text, tokenizer: Any, size: int) -> Iterator[int]:
    records: Iterable[Any] = [text] if isinstance(text, str) else text
    for is_plain, run in itertools.groupby(records, lambda record: isinstance(record, str)):
        texts = (each if is_plain else rendered(each, tokenizer) for each in run)
        for index, piece in enumerate(_pieces(texts, size) if is_plain else texts):
            is_start = index == 0 and not (tokenizer.chat_template and not is_plain)
            yield from tokenizer(piece, add_special_tokens=is_start, verbose=False).input_ids


def iter_windows(
    text: Text, tokenizer: Any, count: int, context: int | None = None
) -> Iterator[Tensor]:
    """The text's first ``count`` whole windows of tokens, or one short one."""
    width = min(WINDOW, context or WINDOW)
    tokens = _tokens(text, tokenizer, min(64 * count * width, _PIECE))
    for index in range(count):
        window = list(itertools.islice(tokens, width))
        if index == 0 and len(window) < 2:
            raise ValueError("The text needs at least two tokens.")
        if index and len(window) < width:
            return
        yield torch.tensor(window)


def windows_of(text: Text, tokenizer: Any, count: int, context: int | None = None) -> Tensor:
    return torch.stack(list(iter_windows(text, tokenizer, count, context)))


def inputs_for(model: Any, batches: Iterable[Tensor], advice: str) -> Iterator[dict[str, Tensor]]:
    """Each is a window or a stack of them. An encoder-decoder gets it on both sides."""
    if model.main_input_name != "input_ids":
        raise ValueError(f"A {type(model).__name__} does not read text. {advice}")
    keywords = ["input_ids", "decoder_input_ids"][: 1 + model.config.is_encoder_decoder]
    return (dict.fromkeys(keywords, batch.view(-1, batch.shape[-1])) for batch in batches)


def is_causal(model: Any) -> bool:
    is_decoder = model.can_generate() and not model.config.is_encoder_decoder
    return bool(is_decoder and model.main_input_name == "input_ids")


def written_windows(model: Any, tokenizer: Any, count: int, quiet: bool) -> Tensor:
    """Samples of the model's own distribution, from the start of a text. They are seeded."""
    from transformers import GenerationConfig

    width = min(WINDOW, context_of(model.config) or WINDOW)
    firsts = tokenizer.bos_token_id, tokenizer.eos_token_id, *tokenizer("\n").input_ids
    first = next(token for token in firsts if token is not None)
    starts = torch.full((count, 1), first, device=model.device)
    bar = tqdm(None, "Writing text", count * (width - 1), unit="token", disable=quiet)

    def count_tokens(_: Tensor, scores: Tensor) -> Tensor:
        bar.update(len(scores))
        return scores

    # The model's own settings would narrow the distribution, and stop at the end of a text.
    own, devices = model.generation_config, [model.device] * (model.device.type != "cpu")
    model.generation_config = GenerationConfig(
        do_sample=True, top_k=0, max_new_tokens=width - 1, use_cache=True
    )
    try:
        with bar, torch.random.fork_rng(devices, device_type=model.device.type):
            torch.manual_seed(0)
            batches = [
                model.generate(
                    batch, attention_mask=torch.ones_like(batch), logits_processor=[count_tokens]
                )
                for batch in starts.split(_WRITTEN_AT_ONCE)
            ]
    finally:
        model.generation_config = own
    return torch.cat(batches).cpu()
