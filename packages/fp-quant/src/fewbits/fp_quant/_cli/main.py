"""Runs a command, and turns its outcome into output and an exit code."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import json
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from .arguments import parse
from .output import printable

_HF_EXTRA = "transformers", "huggingface_hub", "matplotlib"
_NOT_FATAL = "CHLD", "CONT", "INFO", "TSTP", "TTIN", "TTOU", "URG", "WINCH"
# A Python handler runs too late for a fault: the instruction would fail again forever.
_NOT_CATCHABLE = "KILL", "STOP", "BUS", "FPE", "ILL", "SEGV", "SYS", "TRAP"


def _say(kind: str, message: object, *_: Any, **__: Any) -> None:
    print(f"fewbits-quant: {kind}: {printable(str(message))}", file=sys.stderr)


@contextlib.contextmanager
def _quiet_libraries(options: argparse.Namespace) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        if options.command != "inspect":
            from transformers.utils import logging

            stack.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity_error()
            if options.quiet and logging.is_progress_bar_enabled():
                stack.callback(logging.enable_progress_bar)
                logging.disable_progress_bar()
        yield


@contextlib.contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Turns the signals that would end the process into exceptions, so that it cleans up first.

    A signal that is ignored, as under nohup, or that has a handler is left as it is.
    """
    spared = {getattr(signal, f"SIG{name}", None) for name in _NOT_FATAL + _NOT_CATCHABLE}
    is_main = threading.current_thread() is threading.main_thread()
    defaults = {
        number: handler
        for number in (signal.valid_signals() - spared if is_main else ())
        if (handler := signal.getsignal(number)) in (signal.SIG_DFL, signal.default_int_handler)
    }

    def leave(number: int, _: object) -> NoReturn:
        for other in defaults:  # a second signal must not cut the clean-up short
            signal.signal(other, signal.SIG_IGN)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    try:
        for number in defaults:
            signal.signal(number, leave)
        yield
    finally:
        for number, handler in defaults.items():
            signal.signal(number, handler)


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    options = parse(arguments)
    try:
        with _exit_on_signals(), _quiet_libraries(options):
            # Imported late: transformers takes seconds, and inspect works without it.
            result = importlib.import_module(f".{options.command}", __package__).run(options)
        text = json.dumps(result.data, allow_nan=False) if options.json else result.text
        if text is not None:
            print(printable(text), flush=True)
    except BrokenPipeError:  # as under `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except ModuleNotFoundError as error:
        needs_extra = (error.name or "").partition(".")[0] in _HF_EXTRA
        _say("error", f"{error}. Install fewbits-fp-quant[hf]." if needs_extra else error)
        return 1
    except (OSError, ValueError, TypeError, ImportError, MemoryError) as error:
        _say("error", str(error) or type(error).__name__)
        return 1
    return 0
