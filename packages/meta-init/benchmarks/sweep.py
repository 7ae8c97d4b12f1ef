"""Counts the architectures of transformers' AutoModel that come back exactly as built eagerly."""

import argparse
import collections
import os
import warnings

os.environ["HF_HUB_OFFLINE"] = "1"  # a few default configurations name a pretrained backbone

import torch
import transformers
from eager_comparison import differences, empty_is_nan, tensors_of, value_differences
from small_architectures import MODEL_TYPES, builder

from fewbits.meta_init import init_meta_context, materialize_module


def seeded(build):
    torch.manual_seed(0)
    return build()


def zero_unwritten(model):
    """Returns whether the eager model holds uninitialised memory, which has no value to match."""
    tensors = [t.detach() for t in tensors_of(model).values() if t.is_floating_point()]
    unwritten = [tensor for tensor in tensors if tensor.isnan().any()]
    for tensor in unwritten:
        tensor[tensor.isnan()] = 0
    return bool(unwritten)


def with_meta_init(build, eager, state):
    with init_meta_context():
        model = seeded(build)
    moved = [] if torch.equal(torch.get_rng_state(), state) else ["the generator's state"]
    return differences(eager, materialize_module(model)) + moved


def with_reset_parameters(build, eager, _):
    """Judged by values alone: ties, attributes and the generator's state are not counted."""
    with torch.device("meta"):
        model = build()
    with empty_is_nan():
        model.to_empty(device="cpu")
    torch.manual_seed(0)
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    zero_unwritten(model)
    return value_differences(eager, model)


METHODS = {"meta-init": with_meta_init, "to_empty + reset_parameters": with_reset_parameters}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=MODEL_TYPES)
    model_types = parser.parse_args().model_types
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    outcomes = {name: collections.Counter() for name in METHODS}
    unbuilt, unwritten = [], []
    for model_type in model_types:
        try:
            build = builder(model_type)
            with empty_is_nan():
                eager = seeded(build)
        except Exception:
            unbuilt.append(model_type)
            continue
        state = torch.get_rng_state()
        if zero_unwritten(eager):
            unwritten.append(model_type)
        for name, method in METHODS.items():
            try:
                problems = method(build, eager, state)
                outcome = "differ" if problems else "exact"
            except Exception as error:
                problems, outcome = [repr(error)], "raise"
            outcomes[name][outcome] += 1
            if problems and method is with_meta_init:
                print(f"{model_type}: {len(problems)} problems, such as {problems[0]}", flush=True)
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{len(unbuilt)} have no small eager build: {' '.join(unbuilt)}")
    print(f"{len(unwritten)} leave memory uninitialised, taken as zeros: {' '.join(unwritten)}")
    for name, counts in outcomes.items():
        print(
            f"{name}: {counts['exact']} of {counts.total()} exact; {counts['differ']} differ,",
            end="",
        )
        print(f" {counts['raise']} raise")


if __name__ == "__main__":
    main()
