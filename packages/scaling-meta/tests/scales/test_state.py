import copy
import math
import pickle
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_bitwise
from torch import nn

from fewbits.scaling_meta import (
    Dtypes,
    ModelState,
    ScalingMeta,
    ScalingModule,
    compute_scale,
    model_state,
)

E4M3, E5M2 = Dtypes.kfloat8_e4m3, Dtypes.kfloat8_e5m2
FLAT = {
    "scale": "scales",
    "scale_inv": "scales_inv",
    "amax": "amaxs",
    "amax_counter": "amax_counters",
}


def scaling_module(window=16, ograd=E5M2):
    module = ScalingModule()
    module.scaling_metas = {
        "input": ScalingMeta(E4M3, window_size=window),
        "wgrad": ScalingMeta(E4M3, window_size=1),
        "ograd": ScalingMeta(ograd, window_size=window),
    }
    return module


def registered():
    model, state = nn.Sequential(scaling_module(), scaling_module()), ModelState()
    state.register_scaling_metas(model)
    model[1].scaling_metas["input"].observe(1 / 3)
    state.update()
    return model, state


def assert_views(model, state):
    flat = state.flattened_scaling_metas
    for row, module in enumerate(model):
        for key, meta in module.scaling_metas.items():
            for field, name in FLAT.items():
                assert getattr(meta, field).data_ptr() == flat[key][name][row].data_ptr()


def test_anything_with_named_modules_is_flattened():
    modules = [scaling_module(), SimpleNamespace(scaling_metas=scaling_module().scaling_metas)]
    model = SimpleNamespace(named_modules=lambda: zip("abc", [*modules, nn.ReLU()], strict=True))
    model_state.register_scaling_metas(model)
    flat = model_state.flattened_scaling_metas
    assert set(flat) == {"input", "wgrad", "ograd"}
    assert flat["ograd"].pop("qtype") is E5M2
    shapes = {name: list(tensor.shape) for name, tensor in flat["ograd"].items()}
    assert shapes == {"scales": [2], "scales_inv": [2], "amaxs": [2, 16], "amax_counters": [2]}
    assert_views(modules, model_state)


def loaded(model, **options):
    fresh, _ = registered()
    fresh[1].scaling_metas["input"].reset()
    fresh.load_state_dict(model.state_dict(), **options)
    return fresh


def with_replaced_data(model):
    for buffer in model.buffers():
        buffer.data = buffer.clone()
    return model


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.to(torch.bfloat16),
        lambda model: model.half().double().type(torch.float16),
        lambda model: model.to_empty(device="cpu"),
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        loaded,
        lambda model: loaded(model, assign=True),
        with_replaced_data,
    ],
)
def test_metas_stay_views_and_keep_their_precision(change, device):
    original, _ = registered()
    expected = copy.deepcopy(original.state_dict())
    model = change(original).to(device)
    state = ModelState.of(model)
    assert_bitwise(model.state_dict(), expected, check_device=False)
    assert_views(model, state)
    assert state.flattened_scaling_metas["input"]["scales"].device == device
    model[0].scaling_metas["ograd"].observe(7.0)
    state.update()
    assert model.state_dict()["0.scaling_ograd_scale"] == 8192
    assert (original[0].scaling_metas["ograd"].scale == 1) == (model is not original)


def test_a_model_that_comes_back_from_the_meta_device_starts_afresh():
    model, state = registered()
    assert model.to("meta")[1].scaling_metas["input"].scale.is_meta
    model.to_empty(device="cpu")
    assert_views(model, state)
    assert state.flattened_scaling_metas["input"]["scales"].tolist() == [1, 1]


@pytest.mark.parametrize("other", [{"window": 8}, {"ograd": E4M3}])
def test_metas_that_disagree_are_an_error_that_changes_nothing(other):
    model, state = registered()
    with pytest.raises(ValueError, match=r"one qtype and window size, but '0' has .* '1' has"):
        state.register_scaling_metas(nn.Sequential(model[0], scaling_module(**other)))
    assert_views(model, state)


def test_the_global_state_can_move_on_to_another_model():
    first, second = registered()[0], registered()[0]
    for model in first, second:
        model_state.register_scaling_metas(model)
    first[0].scaling_metas["input"].observe(1.0)
    ModelState.of(first).update()
    assert [model[0].scaling_metas["input"].scale for model in (first, second)] == [256, 1]
    assert_views(second, model_state)
    with pytest.raises(ValueError, match="not registered together"):
        ModelState.of(nn.Sequential(first, second))


AMAXES = st.floats(2.0**-20, 2.0**20, width=32) | st.sampled_from([0, math.nan, math.inf])


@given(st.lists(st.lists(AMAXES, max_size=2), max_size=8))
def test_the_window_holds_the_latest_usable_amaxes(steps):
    meta, history = ScalingMeta(E4M3, window_size=3, margin=1), []
    for amaxes in steps:
        for amax in amaxes:
            meta.observe(amax)
        meta.update()
        if all(map(math.isfinite, amaxes)) and any(amaxes):
            history.insert(0, max(amaxes))
        assert meta.amax.tolist() == [*history, 0, 0, 0][:3]
        assert meta.amax_counter == len(history)
        assert meta.scale == compute_scale(max(history[:3], default=0), 1.0, E4M3, margin=1)
        assert meta.scale * meta.scale_inv == 1


def test_writing_into_a_state_dict_reaches_the_meta():
    model, _ = registered()
    model.state_dict()["1.scaling_input_scale"].fill_(4)
    assert model[1].scaling_metas["input"].scale == 4


def test_state_of_another_format_or_window_is_refused():
    model, _ = registered()
    newer = {name: torch.full_like(t, 2) for name, t in model[0].state_dict().items()}
    with pytest.raises(RuntimeError, match="in format 2"):
        model[0].load_state_dict(newer)
    with pytest.raises(RuntimeError, match="window_size=8"):
        model[0].load_state_dict(scaling_module(window=8).state_dict())
    assert model[0].scaling_metas["input"].scale == 1
    partial = {k: v for k, v in model.state_dict().items() if k != "0.scaling_input_scale"}
    with pytest.raises(RuntimeError, match=r"Missing.*0\.scaling_input_scale"):
        model.load_state_dict(partial)
