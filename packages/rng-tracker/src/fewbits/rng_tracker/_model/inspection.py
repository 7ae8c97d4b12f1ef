"""Detects dropout that cannot be keyed, and tensor parallelism that must be declared."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import re
from typing import Any

from torch import nn

from fewbits.kernels._shared.protocol import is_dtensor

from .. import _internals

_RATE = re.compile(r"drop|stochastic_depth", re.IGNORECASE)


def _syntax(kind: type) -> list[ast.AST]:
    """Every node in the methods of a class and its bases, except torch's own, which are known."""
    nodes: list[ast.AST] = []
    for base in kind.__mro__:
        if not base.__module__.startswith("torch.") and "forward" in vars(base):
            for method in filter(inspect.isfunction, vars(base).values()):
                # A method that was typed at a prompt or generated has no source.
                with contextlib.suppress(OSError, TypeError, SyntaxError):
                    source = inspect.getsource(method)
                    nodes += ast.walk(ast.parse("if 1:\n" * source[0].isspace() + source))
    return nodes


@functools.cache
def _dropout_in_source(kind: type) -> tuple[list[str], bool]:
    """The children whose ``p`` a class reads, and whether it calls a dropout function."""
    children, calls = [], False
    for node in _syntax(kind):
        match node:
            case ast.Attribute(ast.Attribute(ast.Name("self"), child), "p"):
                children.append(child)
            case ast.Call(ast.Attribute(ast.Name(owner) | ast.Attribute(_, owner), function)):
                calls |= owner in ("F", "functional", "torch") and "dropout" in function
            case ast.keyword("dropout_p", rate) | ast.Assign([ast.Name("dropout_p")], rate):
                calls |= not (isinstance(rate, ast.Constant) and rate.value == 0)
    return children, calls


def unreachable_dropout(module: nn.Module) -> str | None:
    """Why this module may drop elements other than by calling an nn.Dropout."""
    kind: type = type(module)
    if isinstance(module, _internals.DropoutBase):
        return f"is a {kind.__name__}" if module.p else None
    rates = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, float | int)
        and not isinstance(value, bool)
        and (_RATE.search(name) or (name in ("p", "prob", "rate") and _RATE.search(kind.__name__)))
    }
    for name, rate in rates.items():
        if 0 < rate <= 1:
            return f"keeps a rate of its own ({name}={rate})"
    children, calls_dropout = _dropout_in_source(kind)
    for name in children:
        child = getattr(module, name, None)
        if isinstance(child, nn.Dropout) and child.p:
            return f"reads {name}.p, as fused attention does"
    if not rates and calls_dropout:
        return "calls a dropout function"
    return None


def is_marked_shard(tensor: Any) -> bool:
    """Megatron and nanotron mark the plain tensors that are parts of a larger one."""
    marks = getattr(tensor, "tensor_model_parallel", False), getattr(tensor, "is_sharded", False)
    return any(mark is True for mark in marks) and not is_dtensor(tensor)


def is_tensor_parallel(module: nn.Module, under_fsdp: bool = False) -> bool:
    under_fsdp = under_fsdp or _internals.is_fsdp_module(module)
    parameter: Any
    for parameter in module.parameters(recurse=False):
        if is_marked_shard(parameter):
            return True
        if is_dtensor(parameter):
            mesh = parameter.device_mesh
            names = mesh.mesh_dim_names or [""] * mesh.ndim
            axes = [axis for axis, how in enumerate(parameter.placements) if not how.is_replicate()]
            # FSDP2 shards along the first of them, and computes on whole tensors.
            if under_fsdp and axes and names[axes[0]] != "tp":
                axes = axes[1:]
            if any(mesh.size(axis) > 1 for axis in axes):
                return True
    return any(is_tensor_parallel(child, under_fsdp) for child in module.children())
