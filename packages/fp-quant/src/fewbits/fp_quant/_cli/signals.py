"""Turns the signals that would end the process into exceptions, so that it cleans up first."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import NoReturn

_NOT_FATAL = "CHLD", "CONT", "INFO", "TSTP", "TTIN", "TTOU", "URG", "WINCH"
# A Python handler runs too late for a fault: the instruction would fail again forever.
_NOT_CATCHABLE = "KILL", "STOP", "BUS", "FPE", "ILL", "SEGV", "SYS", "TRAP"


@contextlib.contextmanager
def exit_on_signals() -> Iterator[None]:
    """A signal that is ignored, as under nohup, or that has a handler is left as it is."""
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
