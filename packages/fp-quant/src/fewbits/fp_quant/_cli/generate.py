"""fewbits-quant generate."""

from __future__ import annotations

import argparse
from contextlib import AbstractContextManager
from typing import Any

import torch
import transformers

from .._model.quantize import set_activations
from ..hf._decoding.context import fast_decoding
from ..hf._loading import Source
from .data.windows import context_of
from .output import Result, printable


class Printer(transformers.TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text), end="", flush=True)


def check_encoding(text: str, kind: str) -> None:
    try:
        text.encode()
    except UnicodeError:
        raise ValueError(f"The {kind} is not valid text in this terminal's encoding.") from None


def _encode(tokenizer: Any, prompt: str, raw: bool) -> Any:
    check_encoding(prompt, "prompt")
    if raw or not tokenizer.chat_template:
        return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


def decoding(model: Any, options: argparse.Namespace) -> AbstractContextManager[int]:
    """The block in which a command generates."""
    if options.activations:
        set_activations(model, options.activations)
    return fast_decoding(model, exact=options.exact)


def text_generator(options: argparse.Namespace) -> Source:
    source = Source(options.model, options.trust_remote_code, options.allow_pickle)
    if not (source.skeleton.can_generate() and source.skeleton.main_input_name == "input_ids"):
        raise ValueError(f"A {type(source.skeleton).__name__} does not generate text from text.")
    return source


def run(options: argparse.Namespace) -> Result:
    source = text_generator(options)
    tokenizer = source.tokenizer()
    inputs = _encode(tokenizer, options.prompt, options.raw).to(options.device)
    length, context = inputs.input_ids.shape[1], context_of(source.config)
    if length == 0:
        raise ValueError("The prompt is empty.")
    if context is not None and length >= context:
        raise ValueError(f"The prompt has {length} tokens, but the model's context is {context}.")
    # A decoder's output starts with the prompt, and an encoder-decoder's with one start token.
    start = 1 if source.config.is_encoder_decoder else length
    limit = min(options.max_tokens, context - start) if context else options.max_tokens
    model = source.load().to(options.device)
    printer = Printer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    with torch.inference_mode(), decoding(model, options):
        tokens = model.generate(
            **inputs,
            max_new_tokens=limit,
            do_sample=options.temperature > 0,
            temperature=options.temperature or None,
            num_beams=1,
            return_dict_in_generate=False,
            streamer=None if options.json else printer,
        )[0, start:]
    text = tokenizer.decode(tokens, skip_special_tokens=True)
    return Result({"text": text, "prompt_tokens": length, "new_tokens": len(tokens)}, "")
