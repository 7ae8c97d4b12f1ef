import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import FREQUENCIES, Model, assert_intact
from torch import nn

from fewbits.dtype_guard import DTypeInvariantTensor, Finding, audit, guard

BF16, FP16 = torch.bfloat16, torch.float16


def holding(values, name="table"):
    module = nn.Module()
    setattr(module, name, values if isinstance(values, nn.Parameter) else nn.Buffer(values))
    return module


def problems(module):
    return [(finding.problem, finding.dtype) for finding in audit(module)]


def test_rotary_frequencies_are_found_and_printed_as_a_table(device):
    model = Model().to(device)
    findings = audit(model)
    assert isinstance(findings, list)
    assert str(findings).splitlines() == [
        "tensor           problem  dtype     detail",
        "rotary.inv_freq  rotary   bfloat16  up to 11.4 rad off at position 8191",
        "rotary.inv_freq  rotary   float16   up to 0.762 rad off at position 8191",
    ]
    assert_intact(model)


def test_guarding_what_was_found_clears_it():
    model = Model()
    guard(model, *(finding.name for finding in audit(model)))
    assert audit(model) == audit(model.bfloat16()) == audit(Model(DTypeInvariantTensor)) == []
    assert str(audit(model)) == "No findings."


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (FREQUENCIES.view(1, -1, 1), [("rotary", BF16), ("rotary", FP16)]),
        (torch.tensor([65519.0, float("inf"), float("nan"), 0]), []),
        (torch.tensor([-65520.0]), [("overflow", FP16)]),
        (torch.tensor(torch.finfo().min), [("overflow", BF16), ("overflow", FP16)]),
        (torch.tensor([1e6], dtype=BF16), [("overflow", FP16)]),
        (torch.tensor([1e6]).to_sparse(), [("overflow", FP16)]),
        (torch.tensor([1, 1e-8]), [("underflow", FP16)]),
        (torch.tensor([1e-60], dtype=torch.float64), [("underflow", BF16), ("underflow", FP16)]),
        (torch.tensor([1j]), [("complex", BF16), ("complex", FP16)]),
        (torch.tensor([2**40]), []),
        (torch.ones(2).to(torch.float8_e4m3fn), []),
        (torch.empty(0), []),
        (torch.empty(2, device="meta"), [("unchecked", None)]),
    ],
)
def test_each_kind_of_damage_is_found_unless_guarded(values, expected):
    module = holding(values)
    assert problems(module) == expected
    assert problems(guard(module, "table")) == []


@given(st.lists(st.floats(width=32), min_size=1, max_size=3))
def test_fp16_findings_agree_with_numpy(numbers):
    exact = np.array(numbers, dtype=np.float32)
    with np.errstate(all="ignore"):
        cast = exact.astype(np.float16)
    found = problems(holding(torch.from_numpy(exact)))
    assert (("overflow", FP16) in found) == (np.isinf(cast) & np.isfinite(exact)).any()
    assert (("underflow", FP16) in found) == ((cast == 0) & (exact != 0)).any()


def test_a_few_tiny_values_matter_in_a_buffer_but_not_in_a_weight():
    values = torch.ones(2**20 + 1)
    values[-1] = 1e-9
    assert audit(holding(values))[0].detail == "1 of 1048577 non-zero values become zero"
    assert problems(holding(nn.Parameter(values))) == []
    assert problems(holding(nn.Parameter(values * 1e-9))) == [("underflow", FP16)]


def test_scaled_frequencies_are_known_by_name():
    scaled = torch.cat([FREQUENCIES[:16], FREQUENCIES[16:] / 8])
    assert problems(holding(scaled, "inv_freq")) == [("rotary", BF16), ("rotary", FP16)]


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_guard_that_came_too_late_is_found(dtype):
    assert problems(guard(Model().to(dtype), "inv_freq")) == [("rounded", dtype)]
    assert problems(guard(Model().to(dtype).float(), "inv_freq")) == [("rounded", dtype)]
    assert problems(holding(2.0 ** torch.arange(-4, 4), "freq_bands")) == []


@pytest.mark.filterwarnings("ignore:load_state_dict")
def test_a_changed_dtype_is_found_until_the_tensor_is_named_again():
    model = guard(Model(), "rotary")
    model.rotary.scale.data = model.rotary.scale.data.half()
    guard(model.float()).load_state_dict(model.state_dict())
    assert audit(model) == [
        Finding("rotary.scale", "changed", FP16, "it was guarded as torch.float32")
    ]
    assert audit(guard(model, "scale")) == []


def test_an_invariant_tensor_that_was_replaced_is_found():
    module = guard(holding(DTypeInvariantTensor(torch.ones(1))))
    module.table = torch.ones(1, dtype=BF16)
    assert problems(module) == [("changed", BF16)]
    del module.table
    assert problems(module) == [("missing", None)]


def test_a_tie_to_an_unguarded_module_is_found():
    pair = nn.Sequential(guard(nn.Linear(2, 2), "weight"), nn.Linear(2, 2))
    pair[1].weight = pair[0].weight
    assert [(finding.name, finding.problem) for finding in audit(pair)] == [("1.weight", "exposed")]
    assert audit(guard(pair).half()) == []


def test_a_shallow_copy_is_found():
    original = guard(holding(torch.ones(1)), "table")
    assert problems(copy.copy(original)) == [("exposed", None)]
    assert problems(guard(copy.copy(original))) == problems(original) == []


def test_lazy_parameters_are_reported_as_unchecked():
    assert problems(nn.LazyLinear(2)) == [("unchecked", None)] * 2
