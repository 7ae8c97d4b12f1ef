"""Everything about layers that their decoding steps rely on, in a form that is quick to compare."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import chain
from operator import attrgetter, is_, itemgetter
from typing import Any

from torch import Tensor, nn

from fewbits.kernels._decoder import captured_settings, serves_as_graph

from ..._internals import CHILDREN, FORWARD_HOOKS, FORWARD_PRE_HOOKS, PARAMETERS, own_parameters
from ..._tensor.quantized import QuantizedTensor
from .._internals import ATTENTION

_ROTARY_FUNCTIONS = "apply_rotary_pos_emb", "rotate_half"
_is_training = itemgetter("training")
_hooks_of, _pre_hooks_of = itemgetter(FORWARD_HOOKS), itemgetter(FORWARD_PRE_HOOKS)
_attributes_of, _forward_of = attrgetter("__dict__"), attrgetter("forward")
_form_of = attrgetter("dtype", "shape", "is_cpu")


def configs_of(layer: nn.Module) -> list[Any]:
    return [vars(module)["config"] for module in layer.children() if "config" in vars(module)]


def _entries_of(module: nn.Module) -> list[tuple[Any, str]]:
    """Its children, parameters and settings, each as a dictionary and a key."""
    own, entries = vars(module), []
    for table in CHILDREN, PARAMETERS:
        if own[table]:
            entries += [(own, table), *((own[table], name) for name in own[table])]
    if type(module) is not nn.Linear:  # which has no setting that it reads
        entries += [(own, name) for name in own if name[0] != "_" and name != "training"]
    return entries


class Snapshot:
    """Notices a change to layers that are in eval mode and have no hooks.

    It leaves out the tensors' values, and on a CPU their addresses: torch's ops and bound matmuls
    look those up when they run. It holds every object that it saw, so that no identity is reused.
    The caches are cold when it is checked, so it keeps flat lists that ``map`` walks in C.
    """

    def __init__(self, *layers: nn.Module) -> None:
        modules = [module for layer in layers for module in layer.modules()]
        parameters = [p for m in modules for p in own_parameters(m).values() if p is not None]
        quantized = [p for p in parameters if isinstance(p, QuantizedTensor)]
        self._unquantized = [p for p in parameters if not isinstance(p, QuantizedTensor)]
        parts = [t for p in quantized for t in (*p.packed[2:], p.input_scale) if t is not None]
        self._captured = [t for t in (*self._unquantized, *parts) if serves_as_graph(t.device)]
        self._attributes = [vars(module) for module in modules]

        entries = [entry for module in modules for entry in _entries_of(module)]
        for weight in quantized:  # each drops its bound matmul when it gets other codes
            if weight._bound is None:
                weight._bind()
            entries.append((vars(weight), "_bound"))
        for layer in layers:
            entries += [(vars(sys.modules[type(layer).__module__]), n) for n in _ROTARY_FUNCTIONS]
            # The one setting of the config that a built layer still reads.
            entries += [(vars(config), ATTENTION) for config in configs_of(layer)]
        distinct = {(id(table), key): (table, key) for table, key in entries}
        self._dicts, self._keys = zip(*distinct.values(), strict=True)
        self._classes = list({type(module) for module in modules})
        # swap_tensors keeps an object, and exchanges its class and its attributes.
        self._typed, self._owners = [*modules, *self._unquantized], [*modules, *quantized]
        self._identities, self._values = list(self._read_identities()), self._read_values()

    def is_current(self) -> bool:
        return (
            all(map(is_, self._read_identities(), self._identities))
            and not any(map(_is_training, self._attributes))
            and not any(map(_hooks_of, self._attributes))
            and not any(map(_pre_hooks_of, self._attributes))
            and self._read_values() == self._values
        )

    def _read_identities(self) -> Iterator[object]:
        return chain(
            map(dict.get, self._dicts, self._keys),
            map(type, self._typed),
            map(_attributes_of, self._owners),
            map(_forward_of, self._classes),
        )

    def _read_values(self) -> list[object]:
        return [
            *map(len, self._attributes),  # a new attribute, such as a forward of its own
            *map(_form_of, self._unquantized),
            *map(Tensor.is_contiguous, self._unquantized),
            *map(Tensor.data_ptr, self._captured),
            self._captured and captured_settings(),
        ]
