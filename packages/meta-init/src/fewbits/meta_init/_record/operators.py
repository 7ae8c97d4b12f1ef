"""What the recorder needs to know about torch's operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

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


class OpTraits:
    """What an op's schema, tags and name say about it."""

    def __init__(self, op: Op) -> None:
        schema = schema_of(op)
        name = schema.name.removeprefix("aten::")
        arguments = schema.arguments
        has_out = any(argument.is_out for argument in arguments)
        decomposes = has_kernel(op, "CompositeImplicitAutograd")
        self.is_composite = decomposes and not has_kernel(op, "CPU")
        # It has no effect beyond its results and the arguments that it writes to.
        self.is_pure = op.namespace in _PURE_NAMESPACES
        self.is_view = op.namespace == "aten" and (op.is_view or name in _UNDECLARED_VIEWS)
        self.changes_layout = torch.Tag.inplace_view in op.tags
        self.allocates = name in _ALLOCATIONS and not has_out
        self.reads_only_layout = name in _LAYOUT_ONLY
        self.overwrites = name in _OVERWRITES
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        self.takes_generator = any(a.name == "generator" and a.kwarg_only for a in arguments)
        self.takes_device = any(a.name == "device" and a.kwarg_only for a in arguments)

        # Its meta kernel gives the real strides. A kernel may give an ``out`` tensor any strides.
        known = _ALLOCATIONS | _LAYOUT_ONLY | _OVERWRITES | _PREDICTABLE
        self.is_predictable = (name in known or op is aten.div.Tensor) and not has_out
        pointwise = name == "floor_divide" or (torch.Tag.pointwise in op.tags and name != "clone")
        # ``equal`` has the tag too, and returns a bool that depends on every element.
        returns_tensors = {str(result.type) for result in schema.returns} == {"Tensor"}
        self.is_pointwise = pointwise and returns_tensors and not has_out
        self.written = [
            (position, argument.name)
            for position, argument in enumerate(arguments)
            if (argument.alias_info is not None and argument.alias_info.is_write)
            or (argument.name in _UNDECLARED_WRITES and "backward" not in name)
        ]

    def written_tensors(self, args: tuple[Any, ...], kwargs: Kwargs) -> list[Tensor]:
        values = [args[at] if at < len(args) else kwargs.get(name) for at, name in self.written]
        return list(tensors_in(values))


traits_of = functools.cache(OpTraits)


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
