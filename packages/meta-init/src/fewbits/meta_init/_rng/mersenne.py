"""Moves torch's CPU generator, an mt19937, ahead without drawing the numbers in between.

The generator is linear over GF(2). So n steps equal the polynomial x^n, reduced by the generator's
characteristic polynomial, in the step: a sum of at most 19937 shifted copies of the state.
Polynomials are Python integers, with bit i as the coefficient of x^i.
"""

from __future__ import annotations

import ctypes
import functools

import torch
from torch import Tensor

from .._graph.memory import CPU

BLOCK = 624
_MIDDLE, _LOW_BITS, _TWIST = 397, 31, 0x9908B0DF
_DEGREE = 32 * BLOCK - _LOW_BITS

# get_state() gives: seed, countdown, seeded, index, 624 words of 64 bits, then spare normals.
STATE_BYTES = 5056
WORDS = slice(24, 24 + 8 * BLOCK)
_COUNTDOWN_OFFSET = 8

# Below this many words, drawing them is faster than a jump.
_SHORTEST_JUMP = 1 << 21


def bytes_of(state: Tensor) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.numel())


def state_of(generator: torch.Generator) -> bytes:
    return bytes_of(generator.get_state())


def tensor_of(state: bytes) -> Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def generator_in(state: bytes) -> torch.Generator:
    return torch.Generator(CPU).set_state(tensor_of(state))


def index_in_block(generator: torch.Generator) -> int:
    """The words drawn since seeding, modulo the block."""
    state = generator.get_state()
    countdown = ctypes.c_int32.from_address(state.data_ptr() + _COUNTDOWN_OFFSET).value
    return (1 - countdown) % BLOCK


def discard(generator: torch.Generator, words: int) -> None:
    scratch = torch.empty(min(words, 1 << 16), dtype=torch.uint8, device=CPU)
    while words:
        words -= scratch[:words].random_(generator=generator).numel()


def advanced(state: bytes, words: int) -> bytes:
    """The very bytes that drawing so many 32-bit words would leave."""
    if words >= _SHORTEST_JUMP:
        # A jump leaves the unused bits of the first word arbitrary; a drawn block repairs them.
        jumped = (words // BLOCK - 1) * BLOCK
        state, words = _jumped(state, jumped), words - jumped
    generator = generator_in(state)
    discard(generator, words)
    return state_of(generator)


def _jumped(state: bytes, words: int) -> bytes:
    generator, blocks = generator_in(state), []
    for _ in range(_DEGREE // BLOCK + 2):
        blocks.append(generator.get_state()[WORDS].view(torch.int64))
        discard(generator, BLOCK)
    shifted_states = torch.cat(blocks).int().unfold(0, BLOCK, 1)
    terms = _terms_of_power(words).split(256)
    total = torch.zeros(256, BLOCK, dtype=torch.int32, device=CPU)
    for shifts in terms:
        total[: len(shifts)] ^= shifted_states.index_select(0, shifts)
    while len(total) > 1:
        total = torch.bitwise_xor(*total.chunk(2))
    unsigned = total[0].long() & 0xFFFFFFFF
    return state[: WORDS.start] + bytes_of(unsigned.view(torch.uint8)) + state[WORDS.stop :]


def _exponents(polynomial: int) -> list[int]:
    return [i for i, digit in enumerate(reversed(f"{polynomial:b}")) if digit == "1"]


@functools.cache
def _lower_terms() -> list[int]:
    """The characteristic polynomial without x^19937, by Horner's rule over the twist's bits."""
    polynomial = 1
    for bit in range(32):
        lag = int(bit < _LOW_BITS)
        polynomial = polynomial << (BLOCK - lag) ^ polynomial << (_MIDDLE - lag)
        polynomial ^= _TWIST >> bit & 1
    return _exponents(polynomial)[:-1]


def _reduced(polynomial: int) -> int:
    """Finds the quotient first, by a few shifts of the whole, since the divisor is sparse."""
    gaps = [_DEGREE - term for term in _lower_terms()]
    quotient = polynomial >> _DEGREE
    # Over GF(2), 1 / (1 + g(x)) = (1 + g(x)) (1 + g(x^2)) (1 + g(x^4)) ...
    while gaps := [gap for gap in gaps if gap < _DEGREE]:
        factor = quotient
        for gap in gaps:
            quotient ^= factor >> gap
        gaps = [2 * gap for gap in gaps]
    for term in _lower_terms():
        polynomial ^= quotient << term
    return polynomial & ((1 << _DEGREE) - 1)


@functools.lru_cache(maxsize=32)
def _terms_of_power(exponent: int) -> Tensor:
    power = 1
    for digit in f"{exponent:b}":
        # Squaring spreads the bits apart, as does reading binary digits in base 4.
        power = _reduced(int(f"{power:b}", 4) << int(digit))
    return torch.tensor(_exponents(power), dtype=torch.int32, device=CPU)
