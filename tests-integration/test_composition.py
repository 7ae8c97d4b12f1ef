"""Every pair of packages in both orders, against a control that uses only one of them."""

import contextlib
import copy
import warnings
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from tiny_models import assert_same_bits, build
from torch import nn

import fewbits.rng_tracker as rng
from fewbits.dtype_guard import (
    DTypeInvariantTensor,
    ParallelParameter,
    audit,
    guard,
    init_on_device_and_dtype,
)
from fewbits.fp_quant import (
    LoRAConfig,
    OptimizedLinear,
    QuantizationConfig,
    QuantizedTensor,
    dequantize_model,
    load,
    quantize,
    quantize_model,
    quantize_transform,
    save,
)
from fewbits.meta_init import init_meta_context, is_on_meta_device, materialize_module
from fewbits.scaling_meta import AdamW, Float8Linear, convert, report, revert

BF16 = torch.bfloat16
TOKENS = torch.tensor([[5, 17, 3, 12], [9, 9, 1, 2]])
assert_bitwise = partial(torch.testing.assert_close, rtol=0, atol=0)
either_order = pytest.mark.parametrize("order", [1, -1], ids=["as named", "reversed"])
# A warning that a test does not ask for means that something was left out.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Model(nn.Module):
    def __init__(self, device, seed=0, finish=None):
        super().__init__()
        torch.manual_seed(seed)
        with device:
            self.embed = nn.Embedding(20, 32)
            self.inv_freq = nn.Buffer(0.9 ** torch.arange(32.0))
            self.up, self.drop, self.down = nn.Linear(32, 48), nn.Dropout(0.25), nn.Linear(48, 32)
            self.gain = nn.Parameter(torch.empty(32))
            self.lm_head = nn.Linear(32, 20, bias=False)
        self.lm_head.weight = self.embed.weight
        self.reset_parameters()
        if finish:
            finish(self)

    def reset_parameters(self):
        nn.init.normal_(self.gain, 1.0, 0.1)

    def forward(self, tokens):
        x = self.embed(tokens)
        x = x + (tokens[..., None] * 400 * self.inv_freq).cos().to(x.dtype)
        x = self.down(self.drop(self.up(x).relu()))
        return self.lm_head((x * self.gain).to(x.dtype))


def deferred(device, **options):
    with init_meta_context():
        return Model(device, **options)


def quantized(model, **options):
    quantize_model(model, "nvfp4", progress=False, **options)
    return model


def converted(model, **options):
    return convert(model, "delayed", **options)


def guarded(model):
    return guard(model, "inv_freq", "gain")


def keyed(model, **options):
    rng.key_dropout(model, 7)
    return rng.init_model(model, 7, **options)


def applied(model, steps):
    for step in steps:
        step(model)
    return model


def cast_by_hand(model):
    """What a cast of the guarded model must give."""
    kept = model.inv_freq, model.gain.data
    model.to(BF16).inv_freq, model.gain.data = kept
    return model


def assert_same_state(model, control):
    mine, theirs = model.state_dict(keep_vars=True), control.state_dict(keep_vars=True)
    assert mine.keys() == theirs.keys()
    for name, tensor in mine.items():
        other = theirs[name]
        assert (type(tensor), tensor.requires_grad) == (type(other), other.requires_grad), name
        assert_bitwise(tensor, other, msg=name)
    assert model.lm_head.weight is model.embed.weight


def trained(model, run=nn.Module.__call__):
    """Three steps, so that delayed scales have moved and been used."""
    optimizer, outputs = AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01), []
    for step in range(3):
        torch.manual_seed(step)
        with rng.dropout_step(step, [0, 1]):
            outputs.append(run(model, TOKENS.to(model.gain.device)))
        outputs[-1].float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return outputs


def assert_alike(model, control):
    assert_same_state(model, control)
    assert_bitwise(trained(model), trained(control))
    assert_same_state(model, control)


@contextlib.contextmanager
def refused(model, message, kind=ValueError):
    def parts():
        tensors = dict(model.named_parameters()) | dict(model.named_buffers())
        return [type(m) for m in model.modules()], {n: (id(t), type(t)) for n, t in tensors.items()}

    before, values = parts(), copy.deepcopy(model.state_dict())
    with pytest.raises(kind, match=message):
        yield
    assert parts() == before
    if not is_on_meta_device(model):
        assert_bitwise(model.state_dict(), values)


def stored(model, folder, dtype=None):
    state = {
        name: tensor.to("cpu", dtype, copy=True) for name, tensor in model.state_dict().items()
    }
    save_file(state, folder / "model.safetensors")
    return folder


def test_the_controls_differ_where_a_package_is_left_out(device):
    plain = trained(Model(device))[-1]
    for step in quantized, converted, keyed:
        assert not torch.equal(trained(step(Model(device)))[-1], plain)
    assert not torch.equal(*(trained(m(Model(device)).to(BF16))[0] for m in (guarded, copy.copy)))


# meta-init and fp-quant


def test_deferred_then_quantized_while_loading_a_checkpoint(device, tmp_path):
    control, model = Model(device, seed=1), deferred(device)
    for each in control, model:
        each.down.requires_grad_(False)
    transform = quantize_transform(model, "nvfp4")
    materialize_module(model, checkpoint=stored(control, tmp_path), transform=transform)
    assert_alike(model, quantized(control))
    assert_alike(model.to(BF16), control.to(BF16))
    assert_alike(dequantize_model(model), dequantize_model(control))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt-oss"])
def test_the_transform_takes_the_weights_that_quantize_model_takes(kind, device):
    schemes = {"lm_head": "mxfp8", "*": "nvfp4"}
    with warnings.catch_warnings(), init_meta_context():
        warnings.simplefilter("ignore")  # transformers' own, on importing the architecture
        model = build(kind)
    control = build(kind).to(device)
    quantize_model(control, schemes, progress=False)
    transform = quantize_transform(model, schemes)
    assert_same_bits(materialize_module(model, device=device, transform=transform), control)


def test_the_transform_leaves_marked_parameters_and_ties_through_data(device):
    def finish(model):
        model.up.weight = ParallelParameter(model.up.weight)
        model.twin = nn.Linear(32, 20, device=device)
        model.twin.weight.data = model.embed.weight.data

    model = deferred(device, finish=finish)
    materialize_module(model, transform=quantize_transform(model, "nvfp4"))
    assert_alike(model, quantized(Model(device, finish=finish)))


def test_a_transform_that_fails_leaves_the_model_deferred(device):
    model = deferred(device, finish=lambda model: nn.init.constant_(model.down.weight, torch.nan))
    transform = quantize_transform(model, "nvfp4")
    with refused(model, r"'down.weight' holds 1536 NaN.*skip="):
        materialize_module(model, transform=transform)
    with refused(model, "Make the transform from the module that you materialize"):
        materialize_module(model.up, transform=transform)
    with pytest.raises(ValueError, match="scales must be"):
        quantize_transform(model, "nvfp4", scales="best")


def test_deferred_then_filled_from_a_quantized_file(device, tmp_path):
    control = quantized(Model(device, seed=1))
    save(control, tmp_path / "model")
    model = load(deferred(device), tmp_path / "model").to(device)
    assert not is_on_meta_device(model)
    assert_alike(model, control)


def test_quantize_model_refuses_a_deferred_model(device):
    model = deferred(device)
    with refused(model, "is on the meta device.*quantize_transform"):
        quantized(model)
    assert_alike(materialize_module(model), Model(device))


def test_a_constructor_that_quantizes_is_deferred(device):
    model = materialize_module(deferred(device, finish=quantized))
    assert_alike(model, quantized(Model(device)))


def test_deepspeeds_layers_are_deferred(device):
    def finish(model):
        packing = QuantizationConfig(source_dtype=torch.float32)
        model.up = OptimizedLinear(32, 48, True, LoRAConfig(4), packing, device, torch.float32)

    assert_alike(materialize_module(deferred(device, finish=finish)), Model(device, finish=finish))


def test_quantized_then_part_of_a_deferred_model(device):
    layer = quantized(Model(device, seed=1)).up
    model = deferred(device, finish=lambda model: setattr(model, "up", copy.deepcopy(layer)))
    control = Model(device, finish=lambda model: setattr(model, "up", layer))
    materialize_module(model, transform=quantize_transform(model, "nvfp4"))
    assert_alike(model, quantized(control))


@pytest.mark.parametrize("inside", [False, True])
def test_quantize_reads_a_deferred_tensor(inside, device):
    model = deferred(device)
    with init_meta_context() if inside else contextlib.nullcontext():
        model.up.weight = nn.Parameter(quantize(model.up.weight, "nvfp4", scales="search"), False)
    assert_alike(materialize_module(model), quantized(Model(device), skip="down"))


# meta-init and scaling-meta


@pytest.mark.parametrize("inside", [False, True])
def test_deferred_and_converted(inside, device):
    model = deferred(device, finish=converted) if inside else converted(deferred(device))
    control = converted(Model(device))
    assert_alike(materialize_module(model.to(BF16)), control.to(BF16))


def test_a_model_converted_in_the_context_resumes_with_its_scales(device, tmp_path):
    control = converted(Model(device, seed=1))
    trained(control)
    folder, model = stored(control, tmp_path), converted(deferred(device))
    with refused(model, "Not loaded.*real already: up.scaling_input_scale", UserWarning):
        materialize_module(model, checkpoint=folder)
    with init_meta_context():
        model = converted(Model(device))
    assert_alike(materialize_module(model, checkpoint=folder), control)


def test_converted_then_part_of_a_deferred_model(device):
    def finish(model):
        model.up = copy.deepcopy(layer)

    layer = converted(Model(device, seed=1).up)
    assert_alike(materialize_module(deferred(device, finish=finish)), Model(device, finish=finish))


# meta-init and rng-tracker


@pytest.mark.parametrize("inside", [False, True])
def test_deferred_and_keyed(inside, device):
    model = deferred(device, finish=keyed) if inside else keyed(deferred(device))
    assert_alike(materialize_module(model), keyed(Model(device, seed=1)))


def test_a_constructor_that_forks_the_tracker_is_deferred(device):
    def built(context):
        tracker = rng.RNGStatesTracker(device)
        tracker.add("stream", 3)

        def finish(model):
            for layer in model.up, model.down:
                with tracker.fork("stream"):
                    torch.empty(5_000_000, device=device).uniform_()  # enough to be jumped over
                    layer.reset_parameters()
            rng.normal_(model.gain, rng.key(1, "gain"))

        model = context(device, finish=finish)
        with tracker.fork("stream"):
            return model, torch.rand(4, device=device)

    (model, next_draw), (control, expected) = built(deferred), built(Model)
    assert_bitwise(next_draw, expected)
    assert_alike(materialize_module(model), control)


# meta-init and dtype-guard


@pytest.mark.parametrize("inside", [False, True])
def test_deferred_and_guarded(inside, device):
    model = deferred(device, finish=guarded) if inside else guarded(deferred(device))
    assert_alike(materialize_module(model.to(BF16)), cast_by_hand(Model(device)))
    assert model.half().gain.dtype == model.inv_freq.dtype == torch.float32


def test_a_guarded_deferred_model_loads_full_precision(device, tmp_path):
    control, model = Model(device, seed=1), guarded(deferred(device)).to(BF16)
    materialize_module(model, checkpoint=stored(control, tmp_path))
    assert audit(model) == []
    assert_alike(model, cast_by_hand(control))


def test_materializing_says_when_it_would_round_a_guarded_tensor(device, tmp_path):
    model = guarded(deferred(device))
    with refused(model, "Guarded, but cast by transform: gain. Cast the model", UserWarning):
        materialize_module(model, transform=lambda name, tensor: tensor.to(BF16))
    with refused(model, "Guarded, but rounded in the checkpoint: gain, inv_freq", UserWarning):
        materialize_module(model, checkpoint=stored(Model(device), tmp_path, BF16))
    assert_alike(materialize_module(model), Model(device))


# fp-quant and scaling-meta


def test_a_converted_layer_that_is_quantized_runs_only_once_it_is_reverted(device):
    model = converted(Model(device))
    message = r"'up.weight' is in a layer that multiplies in FP8.*revert\(model\)"
    for attempt in quantized, partial(quantize_transform, scheme="nvfp4"):
        with refused(model, message, UserWarning):
            attempt(model)
    with pytest.warns(UserWarning, match=message):
        quantized(model)
    with refused(model, r"revert\(model\)", RuntimeError):
        model(TOKENS.to(device))
    assert_alike(revert(model), quantized(Model(device)))


def test_a_packed_weight_loaded_into_a_converted_layer_does_not_run(device, tmp_path):
    control = quantized(Model(device))
    save(control, tmp_path / "model")
    model = load(convert(Model(device, seed=1)), tmp_path / "model")
    with refused(model, r"revert\(model\)", RuntimeError):
        model(TOKENS.to(device))
    assert_alike(revert(model), control)


def test_converting_leaves_quantized_layers_out_with_a_warning(device):
    model = quantized(Model(device), skip="down")
    with pytest.warns(UserWarning, match=r"left out 'up' \(its weight is a QuantizedTensor\)"):
        converted(model)
    control = quantized(converted(Model(device), skip="up"), skip="down")
    assert list(report(model).recipes) == ["down", "lm_head"]
    assert_alike(model, control)
    assert_alike(model.to(BF16), control.to(BF16))


def test_a_quantized_model_on_the_meta_device_is_not_converted_either(device):
    model = quantized(Model(device)).to("meta")
    with pytest.warns(UserWarning, match="left out 'up'"):
        assert not isinstance(convert(model).up, Float8Linear)


# fp-quant and rng-tracker


def test_keyed_then_quantized_is_the_same_for_any_constructor_seed(device):
    control = Model(device)
    control.load_state_dict(keyed(Model(device, seed=1)).state_dict())
    rng.key_dropout(control, 7)
    assert_alike(quantized(keyed(Model(device, seed=2))), quantized(control))


def test_keyed_initialisation_of_quantized_weights_is_refused_or_skips_them(device):
    model = quantized(Model(device))
    with refused(model, "'up.weight' is neither a dense tensor.*or skip it"):
        rng.init_model(model, 7)
    skip = ["up.weight", "down.weight"]
    assert_alike(keyed(model, skip=skip), quantized(keyed(Model(device), skip=skip)))
    model.up = OptimizedLinear(32, 48, quantization_config=QuantizationConfig(), device=device)
    with refused(model, "'up.weight' is neither a dense tensor.*or skip it"):
        rng.init_model(model, 7, skip=["down.weight"])


def test_a_keyed_fill_of_a_quantized_tensor_is_refused(device):
    model = quantized(Model(device))
    with refused(model, "read-only.*dequantize", RuntimeError):
        rng.normal_(model.up.weight, rng.key(1, "up"))


@pytest.mark.parametrize("step", [quantized, converted, guarded])
def test_recomputation_with_keyed_dropout_changes_nothing(step, device):
    model, control = (step(keyed(Model(device))) for _ in range(2))
    assert_bitwise(trained(model, lambda m, x: rng.checkpoint(m, False, x)), trained(control))
    assert_same_state(model, control)


# fp-quant and dtype-guard


@either_order
def test_quantized_and_guarded(order, device):
    model = applied(Model(device), [quantized, guarded][::order]).to(BF16)
    assert audit(model) == []
    assert_alike(model, cast_by_hand(quantized(Model(device))))


def test_quantizing_a_guarded_weight_warns_and_keeps_its_logical_dtype(device):
    model = guard(Model(device), "up.weight")
    with refused(model, r"'up.weight' is guarded.*skip=\['up.weight'\]", UserWarning):
        quantized(model)
    assert type(quantized(copy.deepcopy(model), skip="up.weight").up.weight) is nn.Parameter
    with pytest.warns(UserWarning, match="is guarded"):
        quantized(model)
    control = quantized(Model(device))
    for each in model, guard(quantized(Model(device)), "up.weight"):
        assert type(each.to(BF16).up.weight) is QuantizedTensor
        assert_bitwise(each.up.weight, control.up.weight)
        assert_bitwise(dequantize_model(each).half().up.weight, control.up.weight.dequantize())


def test_an_invariant_weight_is_not_quantized_nor_a_quantized_one_made_invariant(device):
    model = Model(device)
    model.up.weight = nn.Parameter(DTypeInvariantTensor(model.up.weight.detach()))
    assert "DTypeInvariant" in quantize_model(model, "nvfp4", progress=False).skipped["up.weight"]
    assert_bitwise(model.up.weight, Model(device).up.weight)
    with refused(model, r"guard\(module, name\)", TypeError):
        DTypeInvariantTensor(model.down.weight)


# scaling-meta and rng-tracker


@either_order
def test_converted_and_keyed(order, device):
    control = Model(device)
    control.load_state_dict(rng.init_model(Model(device, seed=1), 7).state_dict())
    rng.key_dropout(control, 7)
    assert_alike(applied(Model(device, seed=2), [converted, keyed][::order]), converted(control))


def test_a_trained_model_starts_afresh_once_it_is_reverted(device):
    model = converted(Model(device))
    trained(model)
    assert_alike(converted(keyed(revert(model))), converted(keyed(Model(device))))


# scaling-meta and dtype-guard


@either_order
def test_converted_and_guarded(order, device):
    model = applied(Model(device), [converted, guarded][::order]).to(BF16)
    control = converted(cast_by_hand(Model(device)))
    assert_alike(model, control)
    assert audit(model) == []
    assert_alike(revert(copy.deepcopy(model)).to(BF16), revert(control))


def test_converting_a_guarded_weight_warns_and_keeps_it_in_full_precision(device):
    model = guard(Model(device), "up.weight")
    with refused(model, "the weights of 'up' are guarded.*skip=", UserWarning):
        converted(model)
    assert not isinstance(converted(copy.deepcopy(model), skip="up").up, Float8Linear)
    with pytest.warns(UserWarning, match="are guarded"):
        converted(model)
    assert_bitwise(model.to(BF16).up.weight, Model(device).up.weight)


@pytest.mark.parametrize("step", [quantized, converted, keyed])
def test_a_constructor_in_the_dtype_context_may_use_the_others(step, device):
    with init_on_device_and_dtype(device, BF16):
        model, control = Model(device, finish=step), Model(device)
    assert_alike(model, step(control))


# rng-tracker and dtype-guard


@either_order
def test_keyed_and_guarded(order, device):
    model = applied(Model(device, seed=1), [keyed, guarded][::order]).to(BF16)
    assert_alike(model, cast_by_hand(keyed(Model(device))))


def test_keyed_initialisation_draws_a_guarded_tensor_in_full_precision(device):
    model = Model(device, seed=1)
    model.gain = ParallelParameter(DTypeInvariantTensor(model.gain.detach()))
    keyed(guard(model, "inv_freq").to(BF16))
    assert isinstance(model.gain, DTypeInvariantTensor)
    assert_bitwise(model.gain, keyed(Model(device)).gain)
    assert audit(model) == []


def test_all_five_in_one_model(device):
    def steps(model):
        return converted(keyed(model), skip="up")

    model = steps(guarded(deferred(device, seed=1)).to(BF16))
    materialize_module(model, transform=quantize_transform(model, {"up": "nvfp4"}))
    assert_alike(model, quantized(steps(cast_by_hand(Model(device))), skip="down"))
