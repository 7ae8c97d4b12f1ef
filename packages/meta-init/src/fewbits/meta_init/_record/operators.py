"""What the recorder needs to know about torch's operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._internals import Op, has_kernel, schema_of

Kwargs = dict[str, Any]
aten: Any = torch.ops.aten


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Operators of other libraries may draw, communicate or keep pointers without saying so.
_PURE_NAMESPACES = _names("aten prims fewbits")

_ALLOCATIONS = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")

# Of their first argument, these read only the layout.
_LAYOUT_ONLY = _names(
    "empty_like zeros_like ones_like full_like rand_like randn_like randint_like "
    "new_empty new_empty_strided new_zeros new_ones new_full"
)

# These write every element of their first argument, and read none.
_OVERWRITES = _names(
    "fill_ zero_ copy_ uniform_ normal_ random_ bernoulli_ exponential_ cauchy_ geometric_ "
    "log_normal_"
)

# Views whose schema does not say so.
_UNDECLARED_VIEWS = _names("_unsafe_view unsafe_split unsafe_split_with_sizes")

# Batch normalisation's schemas do not say that it updates these.
_UNDECLARED_WRITES = _names("running_mean running_var")

# These have meta kernels that predict the real strides, whatever those of their inputs.
_PREDICTABLE = _names(
    "zeros ones full eye arange linspace logspace scalar_tensor _to_copy cat stack repeat "
    "tril triu tril_ triu_ mm addmm bmm mv dot sum mean amax amin any all linalg_vector_norm "
    "norm linalg_qr diagonal_copy _weight_norm_interface constant_pad_nd index_put_ index_fill_ "
    "masked_fill_ clone add sub mul"
)


class OpTraits(NamedTuple):
    is_composite: bool
    is_pure: bool  # it has no effect beyond its results and the arguments that it writes to
    is_view: bool
    changes_layout: bool
    allocates: bool
    reads_only_layout: bool
    overwrites: bool
    is_predictable: bool  # its meta kernel gives the real strides
    is_pointwise: bool
    is_random: bool
    takes_generator: bool
    takes_device: bool
    written: tuple[tuple[int, str], ...]  # the positions and names of the arguments


@functools.cache
def traits_of(op: Op) -> OpTraits:
    schema = schema_of(op)
    name = schema.name.removeprefix("aten::")
    arguments = schema.arguments
    written = tuple(
        (position, argument.name)
        for position, argument in enumerate(arguments)
        if (argument.alias_info is not None and argument.alias_info.is_write)
        or (argument.name in _UNDECLARED_WRITES and "backward" not in name)
    )
    has_out = any(argument.is_out for argument in arguments)
    known = _ALLOCATIONS | _LAYOUT_ONLY | _OVERWRITES | _PREDICTABLE
    is_pointwise = name == "floor_divide" or (torch.Tag.pointwise in op.tags and name != "clone")
    # ``equal`` has the tag too, and returns a bool that depends on every element.
    is_pointwise &= {str(result.type) for result in schema.returns} == {"Tensor"}
    return OpTraits(
        is_composite=has_kernel(op, "CompositeImplicitAutograd") and not has_kernel(op, "CPU"),
        is_pure=op.namespace in _PURE_NAMESPACES,
        is_view=op.namespace == "aten" and (op.is_view or name in _UNDECLARED_VIEWS),
        changes_layout=torch.Tag.inplace_view in op.tags,
        allocates=name in _ALLOCATIONS and not has_out,
        reads_only_layout=name in _LAYOUT_ONLY,
        overwrites=name in _OVERWRITES,
        # A kernel may give an ``out`` tensor any strides when it resizes it.
        is_predictable=(name in known or op is aten.div.Tensor) and not has_out,
        is_pointwise=is_pointwise and not has_out,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        takes_generator=any(a.name == "generator" and a.kwarg_only for a in arguments),
        takes_device=any(a.name == "device" and a.kwarg_only for a in arguments),
        written=written,
    )


def written_tensors(traits: OpTraits, args: tuple[Any, ...], kwargs: Kwargs) -> list[Tensor]:
    values = [args[at] if at < len(args) else kwargs.get(name) for at, name in traits.written]
    return list(tensors_in(values))


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def substitute(kind: type, replace: Callable[[Any], Any], value: Any) -> Any:
    """Replaces each instance of ``kind`` in nested arguments or results."""
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, dict):
        return {key: substitute(kind, replace, item) for key, item in value.items()}
    if type(value) in (list, tuple) or hasattr(value, "n_fields"):  # or one of torch.return_types
        return type(value)([substitute(kind, replace, item) for item in value])
    return value
