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
_RATE_OF_LAYERS = re.compile(r"layer_?drop|drop_?path|stochastic_depth", re.IGNORECASE)
_KEYABLE = {"dropout", "dropout_", "scaled_dot_product_attention"}
_HEAD_COUNTS = "n_heads", "num_heads", "num_attention_heads"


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


def _is_zero(rate: ast.AST) -> bool:
    return isinstance(rate, ast.Constant) and rate.value == 0


@functools.cache
def _dropout_in_source(kind: type) -> tuple[list[str], set[str]]:
    """The children whose ``p`` a class reads, and the functions by which it drops out."""
    children, functions = [], set()
    for node in _syntax(kind):
        match node:
            case ast.Attribute(ast.Attribute(ast.Name("self"), child), "p"):
                children.append(child)
            case ast.Assign([ast.Name("dropout_p")], rate) if not _is_zero(rate):
                functions.add("dropout")
            case ast.Call(callee, _, keywords):
                *owners, function = ast.unparse(callee).split(".")
                is_torchs = bool(owners) and owners[-1] in ("F", "functional", "torch")
                has_rate = any(k.arg == "dropout_p" and not _is_zero(k.value) for k in keywords)
                if has_rate or (is_torchs and "dropout" in function):
                    functions.add(function)
    return children, functions


def _calls_only_keyable_functions(module: nn.Module) -> bool:
    if isinstance(module, nn.Dropout | nn.MultiheadAttention):
        return True
    kind: type = type(module)
    functions = _dropout_in_source(kind)[1]
    # transformers' models drop out in helper functions, and keep rates that they never use.
    if any(base.__module__.startswith("transformers") for base in kind.__mro__):
        is_fused_elsewhere = "Attention" in kind.__name__ and (
            _internals.attention_implementation(module) not in (None, "eager", "sdpa")
        )
        return functions <= _KEYABLE and not is_fused_elsewhere
    return bool(functions) and functions <= _KEYABLE


def unreachable_dropout(module: nn.Module, *, functional: bool = False) -> str | None:
    """Why this module may drop elements other than by an nn.Dropout, or by a keyable function."""
    kind: type = type(module)
    rates = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, float | int)
        and not isinstance(value, bool)
        and (_RATE.search(name) or (name in ("p", "prob", "rate") and _RATE.search(kind.__name__)))
    }
    is_reached = functional and _calls_only_keyable_functions(module)
    if isinstance(module, _internals.DropoutBase) and not is_reached:
        return f"is a {kind.__name__}" if module.p else None
    for name, rate in rates.items():
        if 0 < rate <= 1 and (not is_reached or _RATE_OF_LAYERS.search(f"{kind.__name__}.{name}")):
            return f"keeps a rate of its own ({name}={rate})"
    if is_reached:
        return None
    children, functions = _dropout_in_source(kind)
    for name in children:
        child = getattr(module, name, None)
        if isinstance(child, nn.Dropout) and child.p:
            return f"reads {name}.p, as fused attention does"
    if not rates and functions:
        return "calls a dropout function"
    return None


def piece_of_heads(module: nn.Module, heads: int) -> int | None:
    """Which piece of an attention module's heads these are, if its weights are split to match."""
    owners = module, getattr(module, "config", None)
    counts = [getattr(owner, name, None) for owner in owners for name in _HEAD_COUNTS]
    parameter: Any
    for parameter in module.parameters():
        if is_dtensor(parameter) and parameter.placements[-1].is_shard():
            mesh = parameter.device_mesh
            ranks = mesh.size(mesh.ndim - 1)
            if ranks > 1 and heads * ranks in counts:
                return int(mesh.get_local_rank(mesh.ndim - 1))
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
