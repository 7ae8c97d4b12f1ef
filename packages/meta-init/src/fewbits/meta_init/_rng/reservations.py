"""Reserves random numbers for draws that are not made yet.

Advancing a generator past a large draw takes milliseconds, too long to do for every weight. Instead
the generator is set to a stand-in: a unique state, which a table maps to a real state and a count
of 32-bit words after it. Reseeding, ``fork_rng`` and ``set_state`` therefore need no special care.
To settle a generator is to replace its stand-in with the state that it stands for.
"""

from __future__ import annotations

import array
import hashlib
import threading
from typing import NamedTuple

import torch
from torch import Tensor

from .._graph.memory import CPU, device_of, instances_of, storage_of
from .._internals import generator_id, has_storage
from . import mersenne
from .mersenne import BLOCK, STATE_BYTES, WORDS

# A context skips this many words for real, in about 15 ms, before it turns to stand-ins.
EXACT_WORDS = 1 << 22


class Stream:
    """The numbers that follow one real state of a CPU generator."""

    __slots__ = ("index", "latest", "start")

    def __init__(self, generator: torch.Generator, state: bytes) -> None:
        self.start, self.index = state, mersenne.index_in_block(generator)
        self.latest = 0, generator.clone_state()  # the last known offset; nothing draws from it

    def generator_at(self, offset: int) -> torch.Generator:
        known, generator = self.latest
        if known > offset:
            known, generator = 0, mersenne.generator_in(self.start)
        if known < offset:
            state = mersenne.advanced(mersenne.state_of(generator), offset - known)
            generator = mersenne.generator_in(state)
            self.latest = offset, generator
        return generator.clone_state()


class Reservation(NamedTuple):
    """The words of a stream that belong to one draw."""

    stream: Stream
    offset: int
    words: int

    def generator(self) -> torch.Generator:
        return self.stream.generator_at(self.offset)

    def was_used_up(self, generator: torch.Generator) -> bool:
        """If so, the stream keeps the generator for the next draw."""
        end = self.offset + self.words
        if (mersenne.index_in_block(generator) - self.stream.index - end) % BLOCK:
            return False
        self.stream.latest = end, generator
        return True


# Never emptied: a caller may keep a stand-in, and bring it back in a later context.
_STAND_INS: dict[bytes, tuple[Stream, int]] = {}
_LOCK = threading.Lock()


def _fingerprint(state: bytes) -> bytes:
    return hashlib.blake2b(state[: WORDS.stop], digest_size=16).digest()


def _stand_in(stream: Stream, offset: int) -> bytes:
    noise = hashlib.shake_128(stream.start + b"%d" % offset).digest(4 * BLOCK)
    state = stream.start[: WORDS.start] + array.array("Q", array.array("I", noise)).tobytes()
    _STAND_INS.setdefault(_fingerprint(state), (stream, offset))
    return state.ljust(STATE_BYTES, b"\0")


def _real_state(state: bytes) -> Tensor | None:
    place = _STAND_INS.get(_fingerprint(state))
    return place and place[0].generator_at(place[1]).get_state()


def settle(generator: torch.Generator) -> None:
    """Replaces a stand-in with the state that it stands for."""
    if _STAND_INS and generator.device == CPU:
        with _LOCK:
            state = _real_state(mersenne.state_of(generator))
            if state is not None:
                generator.set_state(state)


def settle_saved_state(tensor: Tensor) -> None:
    """The same for a real tensor, if it came from ``get_state()``."""
    found = tensor.dtype, tensor.layout, device_of(tensor), tensor.numel()
    if found != (torch.uint8, torch.strided, CPU, STATE_BYTES) or not has_storage(tensor):
        return
    if tensor.is_contiguous() and storage_of(tensor).nbytes():  # FSDP frees storages in place
        state = _real_state(mersenne.bytes_of(tensor))
        if state is not None:
            tensor.view(-1).copy_(state)


class RngReserver:
    """Hands out reservations, and remembers which generators hold a stand-in."""

    def __init__(self) -> None:
        self._exact_words = EXACT_WORDS
        self._with_stand_in: dict[int, torch.Generator] = {}

    def reserve(self, generator: torch.Generator, words: int) -> Reservation:
        with _LOCK:
            state = mersenne.state_of(generator)
            stream, offset = _STAND_INS.get(_fingerprint(state)) or (Stream(generator, state), 0)
            if offset == 0 and words <= self._exact_words:
                self._exact_words -= words
                mersenne.discard(generator, words)
            else:
                generator.set_state(mersenne.tensor_of(_stand_in(stream, offset + words)))
                # Each op sees a new Python object for the same generator.
                self._with_stand_in[generator_id(generator)] = generator
        return Reservation(stream, offset, words)

    def settle(self) -> None:
        for generator in self._with_stand_in.values():
            settle(generator)

    def settle_saved_states(self) -> None:
        """Settles the states that an RNG tracker saved. ``get_state()`` has no hook, so search."""
        for found in instances_of(Tensor, since=self) if self._with_stand_in else ():
            settle_saved_state(found)


def copy_generator(generator: torch.Generator) -> torch.Generator:
    return torch.Generator(generator.device).set_state(generator.get_state())


def default_generator(device: torch.device) -> torch.Generator | None:
    if device.type == "cpu":
        return torch.default_generator
    generators = getattr(torch.get_device_module(device), "default_generators", None)
    return generators[device.index] if generators else None
