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
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from .arguments import build_parser
from .output import Result, printable
from .signals import exit_on_signals

_HF_EXTRA = "transformers", "huggingface_hub", "matplotlib"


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


def _run(options: argparse.Namespace) -> Result:
    with exit_on_signals(), _quiet_libraries(options):
        # Imported late: transformers takes seconds, and inspect works without it.
        result: Result = importlib.import_module(f".{options.command}", __package__).run(options)
    return result


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    options = build_parser().parse_args(arguments)
    try:
        result = _run(options)
        text = json.dumps(result.data, allow_nan=False) if options.json else result.text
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
