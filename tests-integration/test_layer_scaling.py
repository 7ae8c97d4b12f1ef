"""Work grows linearly with layers and patterns. Calls are counted, since times are noisy."""

import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from fewbits import dtype_guard, meta_init

BENCHMARK = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "layer_scaling.py"))
CASES = {
    f"{package}: {name}": case
    for package, cases in BENCHMARK["CASES"].items()
    for name, case in cases.items()
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def calls(work):
    count = 0

    def on_event(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    earlier = sys.getprofile()
    sys.setprofile(on_event)
    try:
        work()
    finally:
        sys.setprofile(earlier)
    return count


def assert_linear(prepare):
    """Each further layer costs the same, whatever the constant cost."""
    prepare(30)()  # for imports, and torch's and Python's caches
    few, some, many = (calls(prepare(depth)) for depth in (18, 24, 30))
    assert 0 < many - some < 1.03 * (some - few)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_call_on_a_model_is_linear(case, tmp_path):
    assert_linear(lambda depth: case(BENCHMARK["Model"](depth), tmp_path / f"{depth}.safetensors"))


def test_a_cast_is_linear_in_the_guarded_parameters_of_one_module():
    def prepare(count):
        return dtype_guard.guard(nn.ParameterList([*torch.ones(count, 2)]), "*").bfloat16

    assert_linear(prepare)


def test_placing_is_linear_in_the_tensors_that_a_constructor_keeps():
    def build(count):
        with dtype_guard.init_on_device_and_dtype("cpu", torch.bfloat16):
            kept = [torch.ones(2) for _ in range(count)]
            return nn.ParameterList(kept)

    assert_linear(lambda count: partial(build, count))


def test_loading_is_linear_in_the_aliases_that_a_checkpoint_leaves_out(tmp_path):
    def prepare(count):
        with meta_init.init_meta_context():
            model = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(count))
            for layer in model:
                layer.register_buffer("row", layer.weight.detach()[0])
        path = tmp_path / f"{count}.safetensors"
        save_file({f"{index}.weight": torch.ones(2, 2) for index in range(count)}, path)
        return partial(meta_init.materialize_module, model, checkpoint=path)

    assert_linear(prepare)
