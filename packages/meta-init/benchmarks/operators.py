"""Runs torch's own samples for each of its operators in a constructor, and compares with eager.

Needs the `expecttest` package, which torch's test database imports.
"""

import argparse
import collections
import itertools
import warnings

import torch
from eager_comparison import bits
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from fewbits.meta_init import init_meta_context, materialize_module
from fewbits.meta_init._record import recorder
from fewbits.meta_init._rng import reservations

SAMPLES = {torch.float32: 8, torch.int64: 2, torch.complex64: 2}

# Eagerly, these return uninitialised memory, or (lstsq) depend on it.
WITHOUT_A_RIGHT_ANSWER = "empty", "linalg.lstsq"


def fresh(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)


def column_major(tensor):
    order = tuple(reversed(range(tensor.ndim)))
    return torch.empty(tensor.shape[::-1], dtype=tensor.dtype).permute(order).copy_(tensor)


def build(function, sample, copy):
    def prepare(tensor):
        return copy(tensor) if tensor.layout == torch.strided else tensor

    torch.manual_seed(0)
    given = sample.input, sample.args, sample.kwargs
    first, args, kwargs = tree_map_only(torch.Tensor, prepare, given)
    module = nn.Module()
    module.values = tree_leaves([function(first, *args, **kwargs), first, args])
    return module


def fingerprint(value):
    if not isinstance(value, torch.Tensor):
        return repr(value)
    value = value.to_dense()
    strides = [step for step, size in zip(value.stride(), value.shape, strict=True) if size > 1]
    return type(value), value.dtype, value.shape, value.numel() and strides, bits(value).tolist()


def outcome(*case):
    try:
        eager = build(*case)
    except Exception:
        return "invalid"
    state = torch.get_rng_state()
    try:
        with init_meta_context():
            model = build(*case)
        materialize_module(model)
    except Exception as error:
        return f"raise: {error!r:.200}"
    same = list(map(fingerprint, eager.values)) == list(map(fingerprint, model.values))
    return "exact" if same and torch.equal(state, torch.get_rng_state()) else "differ"


def cases(op):
    for dtype in SAMPLES.keys() & op.supported_dtypes("cpu"):
        samples = list(itertools.islice(op.sample_inputs("cpu", dtype), 40))
        for sample in samples[:: max(1, len(samples) // SAMPLES[dtype])]:
            yield op.op, sample, fresh
            yield op.op, sample, column_major
            yield op.op, sample, torch.clone  # which stays real
            if op.inplace_variant:
                yield op.inplace_variant, sample, fresh


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    names = parser.parse_args().names
    warnings.simplefilter("ignore")
    # Small tensors take shortcuts; these samples must take the route of large ones.
    recorder._KEPT_BYTES, reservations.EXACT_WORDS = -1, 0
    counts = collections.Counter()
    for op in op_db:
        if (names and op.name not in names) or any(n in op.name for n in WITHOUT_A_RIGHT_ANSWER):
            continue
        problems = sorted({outcome(*case) for case in cases(op)} - {"exact", "invalid"})
        counts[problems[0].split(":")[0] if problems else "exact"] += 1
        if problems:
            print(op.name, op.variant_test_name, problems[0], flush=True)
    print(f"torch {torch.__version__}: {counts['exact']} of {counts.total()} exact;", end=" ")
    print(f"{counts['differ']} differ, {counts['raise']} raise")


if __name__ == "__main__":
    main()
