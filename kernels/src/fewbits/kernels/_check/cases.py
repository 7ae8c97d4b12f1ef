"""The calls that ``python -m fewbits.kernels --check`` makes: every operator with every option."""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from .._activations import Activations
from .._formats import E2M1, E2M3, E3M2, E4M3, E4M7, E5M2, E8M0, KERNEL_DTYPES, FloatFormat
from .._key import Key
from .._ops.activations import round_activations
from .._ops.adamw import adamw_step_
from .._ops.casts import cast_fp8, largest_magnitudes
from .._ops.codec import decode, encode
from .._ops.fp4 import cast_fp4, hadamard_maxima
from .._ops.grouped import grouped_linear
from .._ops.linear import packed_linear
from .._ops.quantization import dequantize_blocks, quantize_blocks
from .._ops.random import keyed_dropout, keyed_normal_, keyed_uniform_, philox4x32
from .._packed import PackedMatrix
from .._scheme import Scheme


class Case(NamedTuple):
    """``call(*inputs)`` must give the reference's bits, or lie within ``bound`` of ``exact``."""

    call: Callable[..., Any]
    inputs: tuple[Any, ...]
    exact: Tensor | None = None
    bound: Callable[[torch.device], Tensor] | None = None


class Check(NamedTuple):
    """``prepare`` takes one value of each option, and runs on the reference back end."""

    prepare: Callable[..., Case]
    crossed: Mapping[str, Sequence[Any]]
    varied: Mapping[str, Sequence[Any]]
    # Values in the order of the options, for kernels that only one combination reaches.
    always: Sequence[tuple[Any, ...]] = ()
    # The same for kernels that only CPUs have. They are left out unless every combination is asked.
    on_cpus: Sequence[tuple[Any, ...]] = ()

    def options(self, every_combination: bool) -> Iterator[dict[str, Any]]:
        """Each value at least once, and if asked, each combination of the crossed options."""
        everything = {**self.crossed, **self.varied}
        crossed = self.crossed if every_combination else {}
        combinations = list(itertools.product(*crossed.values()))
        count = max(len(combinations), *map(len, everything.values()))
        # Shuffled, or options with equally many values would move in step.
        columns = [
            random.Random(name).sample((list(values) * count)[:count], count)
            for name, values in everything.items()
            if name not in crossed
        ]
        rows = [
            (*combinations[index % len(combinations)], *(column[index] for column in columns))
            for index in range(count)
        ]
        rows += *self.always, *(self.on_cpus if every_combination else ())
        return (dict(zip(everything, row, strict=True)) for row in rows)


_KEY_WORDS = 0x9E3779B9, 0xFFFFFFFF
_BOTH = False, True
_ROUNDINGS = "nearest", "stochastic"
_INPUTS = *get_args(Activations), "fp8 static", "nvfp4 static"
_FORMATS = E2M1, E2M3, E3M2, E4M3, E5M2, E4M7, E8M0
# Every width of code, kind of scale and shape of block that has code of its own.
_SCHEMES = [
    Scheme.parse(name)
    for name in (
        *("nvfp4", "mxfp4", "mxfp6", "mxfp8", "fp8", "fp8-tensor", "fp8-block"),
        *("e3m2:1x16:e5m2-ieee", "e5m2-ieee:3x7:e4m3-nan", "e4m7:1x512:fp32"),
    )
]
# Rows that fill AVX-512's sixteen lanes with blocks of 32, aligned or with a ragged end.
_SHAPES = (5, 555), (4, 576), (3, 531)
# Enough for several tiles, and for several threads.
_LARGE = 259, 557
# Whole and ragged tiles of the training casts.
_TILES = (144, 160), (131, 141), (37, 141), (133, 45), (35, 33)


@functools.lru_cache(maxsize=64)
def _values(shape: tuple[int, ...], dtype: torch.dtype, finite: bool = True) -> Tensor:
    """Heavy-tailed, so that neighbouring blocks have different scales."""
    normal, spread = torch.randn(2, *shape, generator=torch.Generator().manual_seed(sum(shape)))
    x: Tensor = (normal * spread.exp()).to(dtype)
    edges = [0.0, -0.0, torch.finfo(dtype).smallest_normal / 4, 0.75, -2.5]
    edges += [] if finite else [math.inf, -math.inf, math.nan]
    spaced = x.view(-1)[::67][: len(edges)]
    spaced.copy_(torch.tensor(edges[: len(spaced)]))
    return x


@functools.lru_cache(maxsize=64)
def _weight(shape: tuple[int, int], scheme: Scheme, finite: bool = True) -> PackedMatrix:
    return quantize_blocks(_values(shape, torch.float32, finite), scheme)[0]


def _rounding(rounding: str) -> dict[str, Any]:
    return {"rounding": rounding, "key": Key(_KEY_WORDS) if rounding == "stochastic" else None}


def _encode(fmt: FloatFormat, dtype: torch.dtype, rounding: str, shape: tuple[int, int]) -> Case:
    x = _values(shape, dtype, finite=fmt.specials == "none")
    return Case(functools.partial(encode, fmt=fmt, **_rounding(rounding)), (x,))


def _decode(fmt: FloatFormat, dtype: torch.dtype, length: int) -> Case:
    codes = (torch.arange(length) % (1 << fmt.bits)).to(fmt._code_dtype)
    return Case(functools.partial(decode, fmt=fmt, dtype=dtype), (codes,))


def _quantize(
    dtype: torch.dtype, rounding: str, shape: tuple[int, int], finite: bool, **options: Any
) -> Case:
    call = functools.partial(quantize_blocks, **_rounding(rounding), **options)
    return Case(call, (_values(shape, dtype, finite),))


def _dequantize(scheme: Scheme, dtype: torch.dtype, shape: tuple[int, int], finite: bool) -> Case:
    call = functools.partial(dequantize_blocks, dtype=dtype)
    return Case(call, (_weight(shape, scheme, finite),))


def _input_options(rounding: str | None) -> tuple[Any, Tensor | None]:
    activations, is_static, _ = (rounding or "").partition(" static")
    return activations or None, torch.tensor(3.0) if is_static else None


def _round_activations(rounding: str, dtype: torch.dtype, finite: bool) -> Case:
    activations, scale = _input_options(rounding)

    def call(x: Tensor, scale: Tensor | None) -> Tensor:
        return round_activations(x, activations, input_scale=scale)

    return Case(call, (_values(_SHAPES[0], dtype, finite), scale))


def _linear(
    scheme: Scheme,
    dtype: torch.dtype,
    batch: int,
    shape: tuple[int, int],
    bias_dtype: torch.dtype | None,
    transposed: bool,
    rounding: str | None,
    num_experts: int = 0,
) -> Case:
    packed, count = _weight(shape, scheme), num_experts or 1
    if count > 1 and packed.global_scale is not None:
        packed = packed._replace(global_scale=packed.global_scale * torch.arange(1, count + 1))
    stack = dequantize_blocks(packed).double().unflatten(0, (count, -1))
    stack = stack if transposed else stack.mT
    x = _values((batch, stack.shape[1]), dtype)
    x = x.masked_fill(x.abs() < 2.0**-60, 0)  # the bound is promised from there on
    activations, scale = _input_options(rounding)
    wide = (round_activations(x, activations, input_scale=scale) if activations else x).double()
    bias = None if bias_dtype is None else _values((count, stack.shape[2]), bias_dtype)
    added = torch.zeros(()) if bias is None else bias.double()[:, None]
    chosen = torch.arange(batch) * 2 % count, torch.arange(batch)
    exact = (wide @ stack + added)[chosen]
    summing = (x.shape[1] + 8) * 2.0**-24 * (wide.abs() @ stack.abs() + added.abs())[chosen]

    def bound(device: torch.device) -> Tensor:
        """As in docs/formats.md. Tensor cores truncate as they accumulate."""
        error: Tensor = summing * (2 if device.type == "cuda" else 1)
        info = torch.finfo(dtype)
        rounding: Tensor = info.eps / 2 * (exact.abs() + error + info.smallest_normal)
        return error + rounding

    def call(x: Tensor, packed: PackedMatrix, ids: Tensor, bias: Any, scale: Any) -> Tensor:
        options = {"transposed": transposed, "activations": activations, "input_scale": scale}
        if num_experts:
            return grouped_linear(x, packed, ids, bias, num_experts=num_experts, **options)
        return packed_linear(x, packed, None if bias is None else bias[0], **options)

    return Case(call, (x, packed, chosen[0], bias, scale), exact, bound)


def _philox(key: tuple[int, int]) -> Case:
    counter = (torch.arange(4 * 37) * 0x1_9E37_79B9).view(-1, 4)
    return Case(functools.partial(philox4x32, key=key), (counter,))


def _draw(
    function: Callable[..., Tensor],
    dtype: torch.dtype,
    shape: tuple[int, int],
    placed: bool,
    **parameters: float,
) -> Case:
    def call(x: Tensor, rows: Tensor | None) -> Tensor:
        offset = (1 << 34) - 41 if placed else 0  # the counter carries within the row
        return function(x, key=Key(_KEY_WORDS), rows=rows, col_offset=offset, **parameters)

    rows = torch.arange(shape[0]) * -0x7000_0001 if placed else None
    return Case(call, (_values(shape, dtype, finite=False), rows))


def _maxima(dtype: torch.dtype, lines: bool, shape: tuple[int, int], finite: bool) -> Case:
    call = functools.partial(largest_magnitudes, lines=lines)
    return Case(call, (_values(shape, dtype, finite),))


def _hadamard_maxima(dtype: torch.dtype, finite: bool, shape: tuple[int, int]) -> Case:
    return Case(hadamard_maxima, (_values(shape, dtype, finite),))


def _cast_fp4(
    name: str,
    layout: str,
    rounding: str,
    dtype: torch.dtype,
    finite: bool,
    shape: tuple[int, int],
    origin: tuple[int, int],
) -> Case:
    scheme = Scheme.parse(name)
    if "square" in layout:
        scheme = Scheme(E2M1, (scheme.block[1], scheme.block[1]), scheme.scale)
    options: dict[str, Any] = {flag: flag in layout for flag in ("transposed", "hadamard")}
    key = Key(_KEY_WORDS) if rounding == "stochastic" else None
    call = functools.partial(cast_fp4, scheme=scheme, key=key, origin=origin, **options)
    return Case(call, (_values(shape, dtype, finite),))


def _cast(
    element: FloatFormat,
    scaling: tuple[Any, ...],
    dtype: torch.dtype,
    finite: bool,
    outputs: str,
    shape: tuple[int, int],
) -> Case:
    block, scale_format, given = scaling

    def call(x: Tensor) -> Any:
        options: dict[str, Any] = {given: x.new_full((), 24, dtype=torch.float32)} if given else {}
        options |= {"straight": outputs != "transposed", "transposed": outputs != "straight"}
        return cast_fp8(x, Scheme(element, block, scale_format), **options)

    return Case(call, (_values(shape, dtype, finite),))


def _adamw(dtype: torch.dtype, shape: tuple[int, int], **options: Any) -> Case:
    def call(param: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
        moments = [torch.zeros_like(param, dtype=kind) for kind in (torch.uint8, torch.bfloat16)]
        settings: dict[str, Any] = {"lr": 0.01, "betas": (0.9, 0.999), "eps": 1e-8, **options}
        for step, count in (1, 1), (2, 3):  # as one tensor, and as several
            tensors = param, grad.roll(step), *moments
            parts = (tensor.view(-1).tensor_split(count) for tensor in tensors)
            noise = [(step + part) * 0xFFFF9E37 for part in range(count)]
            adamw_step_(*parts, step=step, noise=noise, **settings)
        return param, *moments

    return Case(call, (_values(shape, dtype), _values(shape, dtype, finite=False)))


def _draws(function: Callable[..., Tensor], **parameters: Sequence[float]) -> Check:
    varied = {"shape": (*_SHAPES[:2], _LARGE), **parameters}
    crossed: dict[str, Sequence[Any]] = {"dtype": KERNEL_DTYPES, "placed": _BOTH}
    return Check(functools.partial(_draw, function), crossed, varied)


# By the name of the operator in torch.ops.fewbits.
CHECKS = {
    "encode": Check(
        _encode,
        {"fmt": _FORMATS, "dtype": KERNEL_DTYPES, "rounding": _ROUNDINGS},
        {"shape": _SHAPES},
        [(E4M3, torch.bfloat16, "stochastic", _LARGE)],
    ),
    "decode": Check(
        _decode, {"fmt": _FORMATS, "dtype": KERNEL_DTYPES}, {"length": (4096, 4099, 4111, 70_001)}
    ),
    "quantize": Check(
        _quantize,
        {
            "scheme": _SCHEMES,
            "dtype": KERNEL_DTYPES,
            "scales": ("absmax", "search"),
            "rounding": _ROUNDINGS,
            "finite": (True, False),
        },
        {"shape": _SHAPES, "min_amax": [0.0]},
        [
            (Scheme.parse(name), torch.bfloat16, "search", "nearest", True, shape, min_amax)
            for name in ("nvfp4", "fp8-tensor", "fp8-block")
            for shape in (_SHAPES[0], _LARGE)
            for min_amax in ((0.0,) if name == "fp8-block" else (0.0, 1000.0))
        ],
    ),
    "dequantize": Check(
        _dequantize,
        {"scheme": _SCHEMES, "dtype": KERNEL_DTYPES, "finite": (True, False)},
        {"shape": _SHAPES},
        [(Scheme.parse("fp8-block"), torch.bfloat16, True, _LARGE)],
    ),
    "linear": Check(
        _linear,
        {
            "scheme": _SCHEMES,
            "dtype": KERNEL_DTYPES,
            "batch": (1, 2, 3, 4, 11),
        },
        {
            "shape": [(37, 555), (37, 576)],
            "bias_dtype": (None, *KERNEL_DTYPES),
            "transposed": [False],
            "rounding": [None],
        },
        [
            (_SCHEMES[0], torch.bfloat16, 1, (37, 576), None, False, None),
            (_SCHEMES[0], torch.bfloat16, 4300, (37, 64), torch.bfloat16, False, None),
            (_SCHEMES[0], torch.bfloat16, 40, (37, 576), torch.bfloat16, False, None),
            (_SCHEMES[0], torch.bfloat16, 3, (37, 576), torch.float32, True, None),
            *((_SCHEMES[0], torch.bfloat16, 3, (37, 576), None, False, r) for r in _INPUTS),
        ],
        [
            (Scheme.parse(name), torch.float32, batch, (37, 560), None, False, "int8")
            for name in ("nvfp4", "mxfp4", "mxfp6", "mxfp6-e3m2", "mxfp8", "fp8", "fp8-block")
            for batch in (1, 2, 3, 4, 9)  # nine rows make tiles of four, three and two
        ],
    ),
    "grouped_linear": Check(
        _linear,
        {"scheme": _SCHEMES[:2], "dtype": [torch.float32], "batch": (1, 11)},
        {
            "shape": [(36, 576)],
            "bias_dtype": (None, torch.bfloat16),
            "transposed": [False],
            "rounding": (None, "int8", "nvfp4 static"),
            "num_experts": [3],
        },
        [
            (_SCHEMES[0], torch.float32, 5, (36, 64), None, True, None, 2),
            (_SCHEMES[0], torch.bfloat16, 5, (36, 64), None, False, None, 2),
        ],
    ),
    "round_activations": Check(
        _round_activations, {"rounding": _INPUTS}, {"dtype": KERNEL_DTYPES, "finite": _BOTH}
    ),
    "philox": Check(_philox, {}, {"key": [(0, 0), _KEY_WORDS]}),
    "dropout": _draws(keyed_dropout, p=(0.1, 0.75)),
    "fill_uniform": _draws(keyed_uniform_, low=(0.0, -3.0), high=(1.0, 0.5)),
    "fill_normal": _draws(
        keyed_normal_, mean=(0.0, 1.0), std=(1.0, 0.5), low=(-math.inf, 0.0), high=(math.inf, 1.5)
    ),
    "maxima": Check(
        _maxima,
        {"dtype": KERNEL_DTYPES, "lines": _BOTH, "finite": (True, False)},
        {"shape": (_LARGE, *_SHAPES[:2])},
    ),
    "hadamard_maxima": Check(
        _hadamard_maxima, {"dtype": KERNEL_DTYPES, "finite": (True, False)}, {"shape": _TILES[:3]}
    ),
    "cast_fp4": Check(
        _cast_fp4,
        {
            "name": ("nvfp4", "mxfp4"),
            "layout": ("rows", "square", "transposed square", "transposed hadamard"),
            "rounding": _ROUNDINGS,
        },
        {
            "dtype": KERNEL_DTYPES,
            "finite": (True, True, False),
            "shape": _TILES[:4],
            "origin": ((0, 0), (2**32 - 5, 2**35 - 16)),
        },
        on_cpus=[
            (name, "transposed", "stochastic", torch.bfloat16, True, _LARGE, (0, 0))
            for name in ("nvfp4", "mxfp4")
        ],
    ),
    "cast_fp8": Check(
        _cast,
        {
            "element": (E4M3, E5M2),
            "scaling": [
                ((1, 32), E8M0, None),
                *((block, torch.float32, None) for block in [(1, 128), (128, 128), (1, None)]),
                *(((None, None), torch.float32, given) for given in ("amax", "scale")),
            ],
            "dtype": KERNEL_DTYPES,
            "finite": (True, False),
        },
        {
            "outputs": ("both", "straight", "both", "transposed", "both"),
            "shape": _TILES,
        },
    ),
    "adamw_step": Check(
        _adamw,
        {
            "dtype": KERNEL_DTYPES,
            "weight_decay": (0.1, 0.0),
            "decoupled": _BOTH,
            "maximize": _BOTH,
        },
        {"shape": _SHAPES},
        [(torch.float32, 0.1, decoupled, False, _LARGE) for decoupled in _BOTH],
    ),
}
