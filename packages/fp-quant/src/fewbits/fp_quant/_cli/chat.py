"""fewbits-quant chat."""

from __future__ import annotations

import argparse
import codecs
import contextlib
import io
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .conversation import Conversation
from .generate import Printer, check_encoding, decoding, text_generator
from .output import Result

_SAMPLING = "temperature", "top_p", "top_k", "min_p"
_WIDE_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"}
_WIDE_MARKS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def _sampling(options: argparse.Namespace) -> dict[str, Any]:
    """What overrides the model's generation config."""
    given = {name: value for name in _SAMPLING if (value := getattr(options, name)) is not None}
    if options.temperature == 0:
        given = {"do_sample": False}
    elif given:
        given["do_sample"] = True
    if options.repetition_penalty is not None:
        given["repetition_penalty"] = options.repetition_penalty
    return given


@contextlib.contextmanager
def _on_interrupt(handler: Callable[..., object]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        if is_main and signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, handler))
        yield


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):  # Windows has none, and edits lines itself
        import readline  # noqa: F401 (input() then edits lines, and recalls earlier ones)
    print("Ctrl-C stops an answer, and Ctrl-D ends the conversation.", file=sys.stderr)
    while True:
        try:
            with _on_interrupt(signal.default_int_handler):
                line = input("> " if sys.stdout.isatty() else "")
        except KeyboardInterrupt:  # it may have been meant for an answer that has just ended
            print("\nCtrl-D ends the conversation.", file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return
        else:
            yield line


def _piped_lines(pipe: Any) -> Iterator[str]:
    """Each as soon as it comes, so that another program can hold the conversation."""
    start = pipe.peek(4)
    encoding = next((name for mark, name in _WIDE_MARKS.items() if start.startswith(mark)), "utf-8")
    try:
        for line in io.TextIOWrapper(pipe, encoding):
            if "\0" in line:
                raise UnicodeError("it holds NUL characters")
            yield line.removesuffix("\n").lstrip("\ufeff")
    except UnicodeError as error:
        raise ValueError(f"Standard input must be UTF-8 text: {error}.") from None


def _answer(chat: Conversation, message: str, printer: Printer | None, **sampling: Any) -> Any:
    """Ctrl-C stops it between two tokens, where the cache is whole."""
    check_encoding(message, "message")
    pressed = threading.Event()

    def is_stopped(tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.full((len(tokens),), pressed.is_set(), device=tokens.device)

    with _on_interrupt(lambda *_: pressed.set()):
        return chat.answer(message, streamer=printer, stopping_criteria=[is_stopped], **sampling)


class _LinePrinter(Printer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(text + "\n" * stream_end)


def run(options: argparse.Namespace) -> Result:
    check_encoding(options.system or "", "system message")
    source = text_generator(options)
    tokenizer = source.tokenizer()
    if not tokenizer.chat_template:
        raise ValueError(
            f"{source.name!r} has no chat template, so it was probably not trained to chat. Use "
            "its instruction-tuned version, or continue a text with fewbits-quant generate."
        )
    model = source.load().to(options.device)
    chat, turns = Conversation(model, tokenizer, options.system, options.max_tokens), []
    printer = _LinePrinter(tokenizer, skip_prompt=True, skip_special_tokens=True)
    is_typed = sys.stdin.isatty()
    lines = _typed_lines() if is_typed else _piped_lines(sys.stdin.buffer)
    warnings.filterwarnings("always", module=Conversation.__module__)
    with torch.inference_mode(), decoding(model, options):
        if options.seed is not None:
            torch.manual_seed(options.seed)
        for line in filter(str.strip, lines):
            try:
                turn = _answer(chat, line, None if options.json else printer, **_sampling(options))
                turns.append(turn._asdict())
            except ValueError as error:
                if not is_typed:  # later lines may depend on this one
                    raise
                warnings.warn_explicit(f"{error} It is left out.", UserWarning, __name__, 0)
    return Result({"messages": chat.messages, "turns": turns}, None)
