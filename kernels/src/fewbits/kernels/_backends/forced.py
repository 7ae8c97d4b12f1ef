"""The name that ``backend`` has forced on this thread, or None."""

from __future__ import annotations

from contextvars import ContextVar

forced_backend: ContextVar[str | None] = ContextVar("fewbits_backend", default=None)
