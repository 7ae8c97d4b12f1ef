"""Compares a model with its eager build, bit for bit. The tests and the sweep share it."""

import contextlib

import torch

from fewbits.meta_init import init_meta_context, materialize_module


def tensors_of(model):
    """Parameters, buffers and plain attributes, under every name that each has."""
    found = {}

    def add(name, value):
        if isinstance(value, torch.Tensor):
            found[name] = value
        elif isinstance(value, (list, tuple, dict)):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                add(f"{name}.{key}", item)

    for path, module in model.named_modules(remove_duplicate=False):
        add(path, vars(module))
    return found


def bits(tensor):
    plain = tensor.detach().as_subclass(torch.Tensor).cpu().resolve_conj().resolve_neg()
    return torch.empty(plain.shape, dtype=plain.dtype).copy_(plain).view(-1).view(torch.uint8)


def _describe(tensors):
    """All but the values. The last two entries name the first tied tensor and the first alias."""
    objects, storages = {}, {}
    return {
        name: (
            type(tensor),
            tensor.dtype,
            tensor.device,
            tensor.shape,
            [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1],
            tensor.requires_grad,
            sorted(vars(tensor)),
            objects.setdefault(id(tensor), name),
            storages.setdefault(tensor.untyped_storage(), name),
        )
        for name, tensor in tensors.items()
    }


def value_differences(eager, model):
    expected, actual = tensors_of(eager), tensors_of(model)
    if expected.keys() != actual.keys():
        return [f"{name}: in one model only" for name in expected.keys() ^ actual.keys()]
    return [
        f"{name}: other values"
        for name, tensor in actual.items()
        if tensor.is_meta or not torch.equal(bits(tensor), bits(expected[name]))
    ]


def differences(eager, model):
    expected, actual = _describe(tensors_of(eager)), _describe(tensors_of(model))
    return value_differences(eager, model) + [
        f"{name}: {actual[name]} instead of {expected[name]}"
        for name in expected.keys() & actual.keys()
        if expected[name] != actual[name]
    ]


@contextlib.contextmanager
def empty_is_nan():
    """Makes memory that a constructor leaves unwritten visible, and the same on every run."""
    torch._C._set_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def eager_and_deferred(build, seed=0):
    """Both builds from one seed. They must leave the generator in the same state."""
    torch.manual_seed(seed)
    eager = build()
    state = torch.get_rng_state()
    torch.manual_seed(seed)
    with init_meta_context():
        deferred = build()
    if not torch.equal(torch.get_rng_state(), state):
        raise AssertionError("the deferred build left the generator in another state")
    return eager, deferred


def differences_from_eager(build, seed=0):
    eager, deferred = eager_and_deferred(build, seed)
    return differences(eager, materialize_module(deferred))
