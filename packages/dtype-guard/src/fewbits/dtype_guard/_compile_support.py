"""Lets compiled graphs take a plain tensor subclass as an input, on the releases that refuse one.

On a graph's first call, torch 2.13 checks its ops for aliasing. The check hands every type that it
does not list to that type's ``__torch_dispatch__``, and raises if there is none. torch 2.16 has no
such list, so this file can go when that is the oldest release supported.
"""

from __future__ import annotations

import sys
import threading
from typing import NoReturn

from ._internals import ALIAS_CHECK_MODULE

_lock = threading.Lock()


class AdmitWhenCompiled:
    """A class attribute that seems absent, and adds its class to the list when it is looked for.

    The compiler looks for ``__tensor_flatten__`` on each subclass it meets. Waiting for that means
    that importing patches nothing, and that making a tensor does not import the compiler.
    """

    def __get__(self, instance: object, owner: type) -> NoReturn:
        names = getattr(sys.modules.get(ALIAS_CHECK_MODULE), "__dict__", {})
        with _lock:
            if "HANDLED_TYPES" in names and owner not in names["HANDLED_TYPES"]:
                names["HANDLED_TYPES"] = (*names["HANDLED_TYPES"], owner)
        raise AttributeError(f"{owner.__name__} is not a wrapper subclass.")
