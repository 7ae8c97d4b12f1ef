"""fast_decoding against transformers' own layers. Each test counts the fast steps that ran."""

import contextlib
import copy
import gc
import inspect
import io
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize, prune
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

from fewbits.fp_quant import dequantize_model, load, quantize, quantize_model, save
from fewbits.fp_quant.hf import fast_decoding
from fewbits.fp_quant.hf._decoding import plan, snapshot
from fewbits.fp_quant.hf._decoding import step as _decoding_step
from fewbits.kernels import backend
from fewbits.kernels._backends import reference as _reference

PROMPT = torch.tensor([[5, 17, 3]])
LAYERS, TOKENS = 2, 6
ALL_STEPS = LAYERS * (TOKENS - 1)
FAMILIES = {
    "Llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 24},
    "Mistral": {"sliding_window": 4, "hidden_act": "gelu"},
    "Qwen2": {"num_key_value_heads": 4},
    "Qwen3": {"head_dim": 32, "rope_parameters": {"rope_type": "yarn", "factor": 2.0}},
}


def build(family="Llama", dtype=torch.bfloat16, scheme="nvfp4", seed=0, **changes):
    architecture = getattr(hf, f"{family}ForCausalLM")
    settings = {"vocab_size": 99, "hidden_size": 72, "intermediate_size": 100, "eos_token_id": None}
    settings |= {"num_hidden_layers": LAYERS, "num_attention_heads": 4, "num_key_value_heads": 2}
    settings |= {"pad_token_id": 0} | FAMILIES.get(family, {}) | changes
    torch.manual_seed(seed)
    model = architecture(architecture.config_class(**settings)).eval()
    for parameter in model.parameters():  # so that no norm or bias is neutral
        parameter.data.add_(torch.randn_like(parameter) / 8)
    model.to(dtype)
    if scheme:
        quantize_model(model, {"lm_head": scheme, "*": scheme}, progress=False)
    return model


def logits(model, prompt=PROMPT, **options):
    options |= {"max_new_tokens": TOKENS, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(prompt, **options).logits)


@torch.no_grad()
def decode(model, prompt=PROMPT, **options):
    """The output for the prompt's last token, which is given alone."""
    has_cache = "cache" in inspect.signature(model.forward).parameters
    cache = {"cache" if has_cache else "past_key_values": hf.DynamicCache(config=model.config)}
    model(prompt[:, :-1], **cache)
    return model(prompt[:, -1:], **cache, **options)


def one_token(model, prompt=PROMPT):
    return decode(model, prompt).logits


def in_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result(60)


def attributes(model):
    return [sorted(vars(module)) for module in model.modules()]


class Steps(list):
    """The thread of each fast step through a layer."""

    def take(self):
        count = len(self)
        self.clear()
        return count


@pytest.fixture
def steps(monkeypatch):
    calls, original = Steps(), _decoding_step.Step.run

    def noting(step, x, mask, cache):
        if isinstance(cache, hf.Cache):  # not the trial that precedes a layer's first step
            calls.append(threading.current_thread())
        return original(step, x, mask, cache)

    monkeypatch.setattr(_decoding_step.Step, "run", noting)
    return calls


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(None) or original(*a, **k))
    return calls


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("scheme", ["nvfp4", "fp8", None])
def test_logits_are_bitwise_those_of_transformers(family, dtype, scheme, steps):
    model = build(family, dtype, scheme)
    expected, state = logits(model), torch.get_rng_state()
    with fast_decoding(model) as served:
        assert torch.equal(logits(model), expected)
    assert (served, len(steps)) == (LAYERS, ALL_STEPS)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_token_is_checked_once_and_its_matmuls_are_bound(monkeypatch, steps):
    model = build()
    with fast_decoding(model), torch.no_grad():
        checks = count_calls(monkeypatch, snapshot.Snapshot, "is_current")
        trials = count_calls(monkeypatch, plan, "_matches_forward")
        linears = count_calls(monkeypatch, torch.nn.functional, "linear")
        model.model(PROMPT[:, :1])
    assert (len(steps), len(checks), len(trials), len(linears)) == (LAYERS, 1, 0, 0)


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"attention_mask": torch.tensor([[0, 1, 1]])}, ALL_STEPS),
        ({"prompt": PROMPT[:, :1]}, ALL_STEPS + LAYERS),
        ({"prompt": PROMPT.repeat(2, 1)}, 0),
        ({"num_beams": 2}, 0),
        ({"use_cache": False}, 0),
        ({"cache_implementation": "static"}, 0),
        ({"output_hidden_states": True}, 0),
    ],
    ids=lambda options: next(iter(options)) if isinstance(options, dict) else "",
)
def test_options_of_generate_keep_their_bits(options, count, steps):
    model = build()
    with torch.inference_mode(), fast_decoding(model) as served:
        actual = logits(model, **options)
    assert (served, len(steps)) == (LAYERS, count)
    assert torch.equal(actual, logits(model, **options))


def test_prompt_lookup_mixes_single_tokens_with_longer_guesses(steps):
    model, options = build(), {"prompt_lookup_num_tokens": 2, "prompt": PROMPT.repeat(1, 2)}
    with fast_decoding(model):
        actual = logits(model, **options)
    assert steps
    assert torch.equal(actual, logits(model, **options))


def test_hidden_states_asked_of_a_single_token_are_all_there_now_and_later(steps):
    model = build()
    expected = decode(build(), output_hidden_states=True).hidden_states
    with fast_decoding(model):
        results = [decode(model, output_hidden_states=True) for _ in range(2)]
    for result in *results, decode(model, output_hidden_states=True):
        assert torch.equal(torch.stack(result.hidden_states), torch.stack(expected))
    assert not steps


@torch.no_grad()
def test_a_token_may_be_given_as_an_embedding(steps):
    model = build()
    x = model.model.embed_tokens(PROMPT[:, :1])
    before, expected = x.clone(), model(inputs_embeds=x).logits
    with fast_decoding(model):
        assert torch.equal(model(inputs_embeds=x).logits, expected)
        assert steps.take() == LAYERS
        model(inputs_embeds=x, unknown_to_us=True)
        with pytest.raises(RuntimeError, match="size"):
            model(inputs_embeds=x[..., :1].repeat(1, 1, 5))
    assert torch.equal(x, before)
    assert not steps


def test_a_back_end_chosen_inside_is_used(monkeypatch, steps):
    model, calls = build(dtype=torch.float32), count_calls(monkeypatch, _reference, "linear")
    with backend("reference"):
        expected, count = one_token(model), len(calls)
    with fast_decoding(model), backend("reference"):
        assert torch.equal(one_token(model), expected)
    assert (len(steps), len(calls)) == (LAYERS, 2 * count)


class SeesFunctions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


class SeesOps(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("context", "count"),
    [
        (lambda: torch.autocast("cpu"), 0),
        (SeesFunctions, 0),
        (SeesOps, 0),
        (torch.autograd.forward_ad.dual_level, 0),
        (lambda: torch.device("cpu"), LAYERS),
    ],
    ids=["autocast", "function mode", "dispatch mode", "forward AD", "default device"],
)
def test_a_mode_that_sees_each_op_takes_the_usual_way_while_it_lasts(context, count, steps):
    model = build(dtype=torch.float32)
    with contextlib.ExitStack() as stack:
        with context():
            expected = one_token(model)
            stack.enter_context(fast_decoding(model))
            assert torch.equal(one_token(model), expected)
        assert steps.take() == count
        one_token(model)
        assert steps.take() == LAYERS


@pytest.mark.filterwarnings("ignore")  # tracing is deprecated, and warns of each shape
@torch.no_grad()
def test_tracers_and_transforms_see_the_usual_layers(steps):
    model, token = build(dtype=torch.float32, scheme=None).requires_grad_(False), PROMPT[:, :1]
    mask = torch.ones(1, 1, 1, 1, dtype=torch.bool)

    def run(token):
        return model(token, attention_mask=mask).logits

    with fast_decoding(model):
        expected = run(token + 1)
        assert steps.take() == LAYERS
        assert torch.equal(torch.jit.trace(run, token, check_trace=False)(token + 1), expected)
        torch.testing.assert_close(torch.vmap(run)(token[None] + 1)[0], expected)
        # Without a hook, the compiler would go straight to the decoder's forward.
        model.model.register_forward_pre_hook(lambda *_: None)
        assert torch.equal(torch.compile(run, backend="eager", fullgraph=True)(token + 1), expected)
    assert not steps


def test_gradients_take_the_usual_way(steps):
    model = build(scheme=None)
    with fast_decoding(model) as served:
        model(PROMPT[:, :1]).logits.sum().backward()
    assert (served, len(steps)) == (LAYERS, 0)
    assert all(parameter.grad is not None for parameter in model.parameters())


def doubled(module, args, output):
    return output * 2 if isinstance(module, nn.Linear) else None


def doubled_input(module, args):
    return (args[0] * 2,) if isinstance(module, nn.Linear) else None


class Doubling(nn.Module):
    def forward(self, x):
        return x * 2


class DoublingLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


def other(layer):
    """The same layer of a model with other weights."""
    return build(seed=1).model.layers[layer.self_attn.layer_idx]


def reloaded(c):
    save(build(seed=1), c.folder / "other.safetensors")
    load(c.model, c.folder / "other.safetensors")


def shared_and_changed(c):
    ForkingPickler.dumps(c.model.state_dict())  # as a queue does: it moves every storage
    c.model.load_state_dict(build(seed=1).state_dict())


def with_lora(c):
    config = peft.LoraConfig(
        target_modules=["q_proj"], layers_to_transform=1, init_lora_weights=False
    )
    peft.inject_adapter_in_model(config, c.model).eval()


def narrowed(c):
    mlp = c.layer.mlp
    for linear in mlp.gate_proj, mlp.up_proj:
        linear.weight = nn.Parameter(linear.weight.dequantize()[:40])
        linear.bias.data = linear.bias.data[:40]
    mlp.down_proj.weight = nn.Parameter(mlp.down_proj.weight.dequantize()[:, :40].clone())


def new_hook_table(c):
    c.up._forward_hooks = type(c.up._forward_hooks)()
    c.up.register_forward_hook(doubled)


def requantized(weight):
    return nn.Parameter(quantize(weight.dequantize() * 2, "nvfp4"), requires_grad=False)


def with_other_codes(c):
    c.up.weight.data = c.up.weight.clone()
    c.up.weight.packed.codes.zero_()


def doubled_attention(*args, **named):
    return _decoding_step.sdpa_attention_forward(*args, **named)[0] * 2, None


ALL, ONE_LESS = LAYERS, LAYERS - 1
# A change to the model, and the number of layers that take a fast step after it.
CHANGES = {
    "load": (reloaded, ALL),
    "load_state_dict": (lambda c: c.model.load_state_dict(build(seed=1).state_dict()), ALL),
    "assign": (lambda c: c.model.load_state_dict(build(seed=1).state_dict(), assign=True), ALL),
    "send the state_dict": (shared_and_changed, ALL),
    "share_memory": (lambda c: c.model.share_memory() and c.up.bias.add_(1), ALL),
    "to(dtype)": (lambda c: c.model.to(torch.float32), ALL),
    "dequantize_model": (lambda c: [dequantize_model(c.model), c.up.weight.mul_(2)], ALL),
    "write to a norm": (lambda c: c.norm.weight.mul_(2), ALL),
    "write to a bias": (lambda c: c.up.bias.data.add_(1), ALL),
    "write to codes": (lambda c: c.up.weight.packed.codes.zero_(), ALL),
    "set_ on codes": (lambda c: (t := c.up.weight.packed.codes).set_(t.flip(0)), ALL),
    "norm.data": (lambda c: setattr(c.norm.weight, "data", c.norm.weight * 2), ALL),
    "bias.data": (lambda c: setattr(c.up.bias, "data", c.up.bias * 2), ALL),
    "bias of stride 0": (lambda c: setattr(b := c.up.bias, "data", b[:1].expand(len(b))), ALL),
    "quantized.data": (with_other_codes, ALL),
    "norm in fp32": (lambda c: c.norm.float(), ONE_LESS),
    "swap_tensors": (lambda c: torch.utils.swap_tensors(w := c.up.weight, requantized(w)), ALL),
    "new weight": (lambda c: setattr(c.up, "weight", requantized(c.up.weight)), ALL),
    "no bias": (lambda c: setattr(c.up, "bias", None), ALL),
    "new table": (lambda c: setattr(c.up, "_parameters", c.up._parameters | {"bias": None}), ALL),
    "fewer channels": (narrowed, ALL),
    "epsilon": (lambda c: setattr(c.norm, "variance_epsilon", 1.0), ALL),
    "scaling": (lambda c: setattr(c.layer.self_attn, "scaling", 1.0), ALL),
    "new linear": (lambda c: setattr(c.layer.mlp, "up_proj", other(c.layer).mlp.up_proj), ALL),
    "new activation": (lambda c: setattr(c.layer.mlp, "act_fn", nn.ReLU().eval()), ALL),
    "foreign module": (lambda c: setattr(c.layer.mlp, "act_fn", Doubling().eval()), ONE_LESS),
    "misplaced module": (lambda c: setattr(c.layer, "mlp", nn.ReLU().eval()), ONE_LESS),
    "new layer": (lambda c: c.model.model.layers.__setitem__(1, other(c.layer)), ALL),
    "layer removed": (lambda c: c.model.model.layers.pop(1), ONE_LESS),
    "fewer layers": (lambda c: setattr(c.model.config, "num_hidden_layers", 1), ONE_LESS),
    "new class": (lambda c: setattr(c.up, "__class__", DoublingLinear), ONE_LESS),
    "new forward": (lambda c: setattr(c.layer.mlp, "forward", torch.neg), ONE_LESS),
    "layer's forward": (lambda c: setattr(c.layer, "forward", lambda x, **_: x), ONE_LESS),
    "hook": (lambda c: c.up.register_forward_hook(doubled), ONE_LESS),
    "pre-hook": (lambda c: c.up.register_forward_pre_hook(doubled_input), ONE_LESS),
    "hook in a new table": (new_hook_table, ONE_LESS),
    "decoder's hook": (
        lambda c: c.model.model.register_forward_hook(lambda m, x, y: y[0].mul_(2).size() and y),
        0,
    ),
    "global hook": (lambda c: c.enter(torch_module.register_module_forward_hook(doubled)), 0),
    "global pre-hook": (
        lambda c: c.enter(torch_module.register_module_forward_pre_hook(doubled_input)),
        0,
    ),
    "prune": (lambda c: prune.l1_unstructured(c.norm, "weight", 0.5), ONE_LESS),
    "parametrize": (
        lambda c: parametrize.register_parametrization(c.up, "bias", Doubling()).eval(),
        ONE_LESS,
    ),
    "LoRA": (with_lora, ONE_LESS),
    "training": (lambda c: c.layer.self_attn.train(), ONE_LESS),
    "eager attention": (lambda c: c.model.set_attn_implementation("eager"), 0),
    "other sdpa": (
        lambda c: c.patch.setitem(
            ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", doubled_attention
        ),
        0,
    ),
    "class's forward": (
        lambda c: c.patch.setattr(type(c.layer.mlp), "forward", Doubling.forward),
        0,
    ),
    "rotate_half": (lambda c: c.patch.setattr(modeling_llama, "rotate_half", torch.neg), 0),
}


@pytest.fixture
def case(monkeypatch, tmp_path):
    """A model, the parts of its last layer that the changes aim at, and their tools."""
    model = build(attention_dropout=0.5)
    layer = model.model.layers[1]
    with contextlib.ExitStack() as stack:
        yield SimpleNamespace(
            model=model,
            layer=layer,
            up=layer.mlp.up_proj,
            norm=layer.post_attention_layernorm,
            folder=tmp_path,
            patch=monkeypatch,
            enter=stack.enter_context,
        )


@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_the_next_token_follows_a_change_made_inside(name, case, steps):
    (change, count), model = CHANGES[name], case.model
    with fast_decoding(model):
        before = one_token(model)
        assert steps.take() == LAYERS
        change(case)
        torch.manual_seed(0)
        actual = one_token(model)
    torch.manual_seed(0)
    assert torch.equal(actual, one_token(model))
    assert not torch.equal(actual, before)
    assert len(steps) == count


def test_a_layer_is_served_again_when_its_hook_is_gone(case, steps):
    expected, hook = one_token(case.model), case.up.register_forward_hook(doubled)
    with fast_decoding(case.model) as served:
        one_token(case.model)
        assert served == steps.take() == LAYERS - 1
        hook.remove()
        assert torch.equal(one_token(case.model), expected)
    assert len(steps) == LAYERS


@pytest.mark.parametrize(("hooked", "count"), [("embed_tokens", LAYERS), ("layers.0", 1)])
def test_a_hook_may_change_a_later_layer_within_the_token(hooked, count, case, steps):
    def hook(module, args, output):
        case.norm.variance_epsilon = 1.0 if args[0].shape[1] == 1 else 1e-6

    case.model.model.get_submodule(hooked).register_forward_hook(hook)
    expected = one_token(case.model)
    with fast_decoding(case.model):
        for _ in range(2):
            assert torch.equal(one_token(case.model), expected)
    assert len(steps) == 2 * count


@pytest.mark.parametrize("hooked", ["embed_tokens", "layers.0"])
def test_a_hook_may_add_a_global_hook_within_the_token(hooked, case, steps):
    def hook(module, args, output):
        if args[0].shape[1] == 1:
            stack.enter_context(torch_module.register_module_forward_hook(doubled))

    case.model.model.get_submodule(hooked).register_forward_hook(hook)
    with contextlib.ExitStack() as stack:
        expected = one_token(case.model)
    with fast_decoding(case.model) as served, contextlib.ExitStack() as stack:
        assert torch.equal(one_token(case.model), expected)
    assert served
    assert not steps


def test_angles_may_come_in_the_same_tensors_for_each_token(steps):
    model, angles = build(), tuple(torch.empty(2, 1, 1, 24, dtype=torch.bfloat16))

    def reuse(module, args, output):
        if output[0].shape != angles[0].shape:
            return None
        torch._foreach_copy_(angles, output)
        return angles

    expected = logits(model)
    model.model.rotary_emb.register_forward_hook(reuse)
    with fast_decoding(model):
        assert torch.equal(logits(model), expected)
    assert len(steps) == ALL_STEPS


def test_angles_of_another_dtype_take_the_usual_way(steps):
    model = build(dtype=torch.float32)
    model.model.rotary_emb.register_forward_hook(lambda m, x, y: (y[0].half(), y[1].half()))
    with fast_decoding(model) as served:
        actual = one_token(model)
    assert (served, len(steps)) == (LAYERS, 0)
    assert torch.equal(actual, one_token(model))


def test_a_forward_that_is_not_the_librarys_runs_even_if_it_changes_nothing(monkeypatch, steps):
    model, calls = build(), count_calls(monkeypatch, modeling_llama.LlamaMLP, "forward")
    with fast_decoding(model) as served:
        one_token(model)
    assert (served, len(steps), len(calls)) == (0, 0, 2 * LAYERS)


def test_freed_weights_raise_and_are_not_read(case, steps):
    with fast_decoding(case.model), torch.no_grad():
        case.up.weight.packed.codes.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="freed"):
            case.model(PROMPT[:, :1])
    assert len(steps) == LAYERS


def saved(model):
    torch.save(model, buffer := io.BytesIO())
    assert b"_decoding" not in buffer.getvalue()
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


def copied_by_attributes(model):
    """As torch's parametrizations copy a module, past its __getstate__."""
    clone = copy.deepcopy(model)
    clone.model.__dict__ = copy.deepcopy(vars(model.model), {id(model.model): clone.model})
    return clone


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved, copied_by_attributes],
    ids=["deepcopy", "pickle", "torch.save", "attributes"],
)
def test_a_copy_made_inside_is_its_own_model(duplicate, steps):
    model, changed = build(), build(seed=1)
    expected = one_token(model), one_token(changed)
    with fast_decoding(model):
        clone = duplicate(model)
        clone.load_state_dict(changed.state_dict())
        assert torch.equal(one_token(clone), expected[1])
        assert steps.take() == 0
        assert torch.equal(one_token(model), expected[0])
        assert steps.take() == LAYERS
    with fast_decoding(clone):
        assert torch.equal(one_token(clone), expected[1])
    assert len(steps) == LAYERS


def test_nothing_is_left_after_an_error(steps):
    model = build()
    before = attributes(model)
    with pytest.raises(IndexError), fast_decoding(model) as served:
        one_token(model, PROMPT + 100)
    one_token(model)
    assert (served, len(steps), attributes(model)) == (LAYERS, 0, before)


def test_an_error_within_a_step_does_not_spoil_the_next(monkeypatch, steps):
    model = build()
    expected = one_token(model)
    with fast_decoding(model):
        with monkeypatch.context() as patch:
            patch.setattr(_decoding_step.Workspace, "rotate", lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                one_token(model, PROMPT + 1)
        assert torch.equal(one_token(model), expected)
    assert len(steps) == 1 + LAYERS


def test_replaced_weights_are_let_go_at_the_next_token(case, steps):
    with fast_decoding(case.model):
        old = weakref.ref(case.up.weight.packed.codes)
        case.up.weight = requantized(case.up.weight)
        one_token(case.model)
        gc.collect()
        assert (old(), len(steps)) == (None, LAYERS)


def test_blocks_nest_and_end_in_any_order(steps):
    model = build()
    before, expected = attributes(model), one_token(model)
    for order in (0, 1), (1, 0):
        blocks = fast_decoding(model), fast_decoding(model.model)
        assert [block.__enter__() for block in blocks] == [LAYERS, LAYERS]
        for index, count in zip(order, (LAYERS, 0), strict=True):
            blocks[index].__exit__(None, None, None)
            assert torch.equal(one_token(model), expected)
            assert steps.take() == count
        assert attributes(model) == before


def test_a_thread_that_did_not_enter_takes_the_usual_way(steps):
    model = build()
    with fast_decoding(model):
        expected = in_thread(one_token, model)
        assert not steps
        assert torch.equal(one_token(model), expected)
    assert steps == [threading.current_thread()] * LAYERS


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=str)
def test_threads_leave_in_any_order(order, steps):
    model = build()
    before, expected = attributes(model), one_token(model)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        threads, blocks = (first, second), (fast_decoding(model), fast_decoding(model))
        for thread, block in zip(threads, blocks, strict=True):
            assert thread.submit(block.__enter__).result() == LAYERS
        inside = {0, 1}
        for leaving in order:
            threads[leaving].submit(blocks[leaving].__exit__, None, None, None).result()
            inside.remove(leaving)
            for index, thread in enumerate(threads):
                assert torch.equal(thread.submit(one_token, model).result(), expected)
                assert steps.take() == (LAYERS if index in inside else 0)
    assert attributes(model) == before


def test_a_block_may_be_ended_by_another_thread(steps):
    model = build()
    before, block = attributes(model), fast_decoding(model)
    assert block.__enter__() == LAYERS
    in_thread(block.__exit__, None, None, None)
    one_token(model)
    assert (len(steps), attributes(model)) == (0, before)


def test_threads_that_meet_inside_every_step_get_the_single_threaded_logits(monkeypatch, steps):
    model, prompts = build(), [PROMPT + offset for offset in range(3)]
    expected = [logits(model, prompt) for prompt in prompts]
    barrier, rotate = threading.Barrier(len(prompts), timeout=60), _decoding_step.Workspace.rotate

    def meeting(space):
        barrier.wait()
        rotate(space)

    def run(prompt):
        with fast_decoding(model):
            return logits(model, prompt)

    monkeypatch.setattr(_decoding_step.Workspace, "rotate", meeting)
    with ThreadPoolExecutor(len(prompts)) as pool:
        assert torch.equal(torch.stack(list(pool.map(run, prompts))), torch.stack(expected))
    assert [steps.count(thread) for thread in set(steps)] == [ALL_STEPS] * len(prompts)


def test_what_the_user_compiled_is_kept(steps):
    model = build()
    with fast_decoding(model):
        model.model.layers[0].compile(backend="eager", disable=True)
        one_token(model)
        assert steps.take() == LAYERS - 1
        model.model.compile(backend="eager", disable=True)
        compiled = model.model._compiled_call_impl
    with fast_decoding(model) as served:
        one_token(model)
    assert (served, len(steps), model.model._compiled_call_impl) == (0, 0, compiled)


def test_models_that_differ_only_in_their_heads_are_both_served(steps):
    models = [build("Qwen2", num_attention_heads=n, num_key_value_heads=n) for n in (2, 4)]
    expected = torch.stack([logits(model) for model in models])
    with fast_decoding(nn.ModuleList(models)) as served:
        assert torch.equal(torch.stack([logits(model) for model in models]), expected)
    assert (served, len(steps)) == (2 * LAYERS, 2 * ALL_STEPS)


def test_other_models_are_left_alone():
    for model in build("Granite"), build(attn_implementation="eager"), build().to("meta"):
        with fast_decoding(model) as served:
            assert served == 0
    with pytest.raises(TypeError, match=r"nn\.Module, not str"), fast_decoding("a/name"):
        pass
