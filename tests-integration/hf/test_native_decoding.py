"""fast_decoding(exact=False) against transformers' own logits. Each test counts native calls."""

import copy
import gc
import io
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf
from test_fast_decoding import (  # noqa: F401 (fixtures)
    ALL,
    CHANGES,
    LAYERS,
    PROMPT,
    TOKENS,
    attributes,
    build,
    case,
    in_thread,
    logits,
    one_token,
    requantized,
    steps,
)
from transformers.models.llama import modeling_llama

from fewbits.fp_quant import quantize_model, set_activations
from fewbits.fp_quant.hf import fast_decoding
from fewbits.fp_quant.hf._decoding.native import plan
from fewbits.fp_quant.hf._decoding.native.program import CACHE
from fewbits.kernels import backend
from fewbits.kernels._decoder import bound

FP32 = torch.float32
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
WINDOWED = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
MODELS = {
    "Llama": ("Llama", {}),
    "tied Llama": ("Llama", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "Mistral": ("Mistral", {"hidden_act": "silu"}),
    "Qwen2": ("Qwen2", {}),
    "Qwen2 with a window": ("Qwen2", WINDOWED),
    "Qwen3": ("Qwen3", {}),
    "Qwen3-MoE": ("Qwen3Moe", EXPERTS | {"norm_topk_prob": True}),
    "partly dense Qwen3-MoE": ("Qwen3Moe", EXPERTS | {"mlp_only_layers": [0]}),
}
LONG = torch.randint(1, 99, (1, 11), generator=torch.Generator().manual_seed(0))


def model_of(name="Llama", dtype=FP32, scheme="nvfp4", **changes):
    family, settings = MODELS[name]
    return build(family, dtype, scheme, **settings | changes)


@pytest.fixture
def calls(monkeypatch):
    """The native calls of the test's models, without those of the trial."""
    calls, local = [], threading.local()
    launch, trial = bound.launch, plan.require_agreement

    def counted(*arguments):
        if not getattr(local, "in_trial", False):
            calls.append(None)
        launch(*arguments)

    def uncounted(model):
        local.in_trial = True
        try:
            trial(model)
        finally:
            local.in_trial = False

    monkeypatch.setattr(bound, "launch", counted)
    monkeypatch.setattr(plan, "require_agreement", uncounted)
    return calls


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def assert_generates_alike(model, calls, prompt=LONG, count=TOKENS, **options):
    torch.manual_seed(0)
    expected = logits(model, prompt, **options)
    with fast_decoding(model, exact=False) as served:
        torch.manual_seed(0)
        assert_close(logits(model, prompt, **options), expected)
    assert (served, len(calls)) == (LAYERS, count)
    return served


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("scheme", ["nvfp4", None])
def test_each_token_and_the_prompt_are_one_call_with_transformers_logits(name, scheme, calls):
    assert assert_generates_alike(model_of(name, scheme=scheme), calls).reason is None


@pytest.mark.parametrize("name", ["Llama", "Mistral", "Qwen3-MoE"])
@pytest.mark.parametrize("sequences", [3, 16])
def test_a_padded_batch(name, sequences, calls):
    prompt = torch.randint(1, 99, (sequences, 7), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(7) >= torch.arange(sequences)[:, None] % 7).long()
    assert_generates_alike(model_of(name), calls, prompt * mask, attention_mask=mask)


def test_mixed_schemes_and_unquantized_layers(calls):
    model = model_of("Qwen3-MoE", scheme=None)
    schemes = {"*q_proj": "mxfp6", "*k_proj": "fp8", "*down_proj": "fp8-block", "*": "mxfp4"}
    quantize_model(model, schemes, skip=["*v_proj"], progress=False)
    assert_generates_alike(model, calls)


FACTORS = {"short_factor": [1.5] * 12, "long_factor": [4.0] * 12}
ROPES = {
    "linear": {},
    "dynamic": {},
    "yarn": {"original_max_position_embeddings": 7},
    "longrope": {"original_max_position_embeddings": 13} | FACTORS,
    "llama3": {"original_max_position_embeddings": 8, "low_freq_factor": 1, "high_freq_factor": 4},
}


@pytest.mark.parametrize("kind", ROPES)
def test_every_kind_of_rotary_embedding_across_the_length_where_it_changes(kind, calls):
    rope = {"rope_type": kind, "factor": 2.0, "rope_theta": 100.0} | ROPES[kind]
    assert_generates_alike(model_of(rope_parameters=rope, max_position_embeddings=14), calls)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@torch.no_grad()
def test_in_sixteen_bits_it_is_at_least_as_close_to_fp32_as_transformers(dtype, calls):
    model = model_of("Qwen3", dtype)
    exact, theirs = copy.deepcopy(model).float()(LONG).logits, model(LONG)
    with fast_decoding(model, exact=False):
        ours = model(LONG)
    assert ours.logits.dtype == ours[CACHE].layers[0].keys.dtype == dtype
    assert (ours.logits - exact).norm() < (theirs.logits - exact).norm()
    assert_close(ours.logits.float(), exact, 16 * torch.finfo(dtype).eps)
    assert len(calls) == 1


@torch.no_grad()
def test_inputs_are_rounded_only_while_the_weights_ask_for_it(calls):
    model = model_of()
    exact = model(PROMPT).logits
    with fast_decoding(model, exact=False):
        set_activations(model, "int8")
        rounded = model(PROMPT).logits
        expected = in_thread(torch.no_grad()(model), PROMPT).logits
        set_activations(model, None)
        assert_close(model(PROMPT).logits, exact)
    assert (rounded - expected).abs().median() < (rounded - exact).abs().median() / 10
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"do_sample": True, "top_k": 5, "num_return_sequences": 3}, TOKENS),
        ({"num_beams": 3}, TOKENS),
        ({"repetition_penalty": 1.5}, TOKENS),
        ({"prefill_chunk_size": 4}, TOKENS + 2),
        ({"guidance_scale": 2.0}, 2 * TOKENS),
        ({"cache_implementation": "static"}, 0),
        ({"use_cache": False}, 0),
        ({"tokenizer": object()}, TOKENS),
    ],
    ids=str,
)
def test_options_of_generate(options, count, calls):
    served = assert_generates_alike(model_of(), calls, count=count, **options)
    assert (served.reason is None) == (count > 0)


@pytest.mark.parametrize("name", ["Llama", "Mistral"])
def test_guesses_that_are_cropped_from_the_cache(name, calls):
    model, prompt = model_of(name), LONG.repeat(1, 2)
    expected = model.generate(prompt, max_new_tokens=20)
    with fast_decoding(model, exact=False) as served:
        actual = model.generate(prompt, max_new_tokens=20, prompt_lookup_num_tokens=3)
    assert torch.equal(actual, expected)
    assert (served.reason, bool(calls)) == (None, True)


@torch.no_grad()
def feed(model, cache, tokens):
    return model(tokens, **{CACHE: cache}).logits


def contents(cache):
    return [(layer.keys, layer.values, layer.get_seq_length()) for layer in cache.layers]


@pytest.mark.parametrize("name", ["Llama", "Qwen2 with a window"])
def test_the_cache_grows_in_place_and_is_the_one_that_transformers_makes(name, calls):
    model = model_of(name)
    ours, theirs = (hf.DynamicCache(config=model.config) for _ in range(2))
    tokens, storages = LONG.repeat(1, 14), []
    expected = feed(model, theirs, tokens)
    with fast_decoding(model, exact=False):
        for token, wanted in zip(tokens.split(1, 1), expected.split(1, 1), strict=True):
            assert_close(feed(model, ours, token), wanted)
            storages.append(ours.layers[1].keys.untyped_storage())
    assert len({storage.data_ptr() for storage in storages}) == 2
    assert_close(contents(ours), contents(theirs))
    assert [(type(a), vars(a).keys()) for a in ours.layers] == [
        (type(b), vars(b).keys()) for b in theirs.layers
    ]
    assert_close(feed(model, ours, LONG), feed(model, theirs, LONG))
    assert len(calls) == tokens.numel()


@pytest.mark.parametrize("name", ["Llama", "Qwen2 with a window"])
def test_a_cache_that_nobody_looked_at_is_an_ordinary_one_after_the_block(name, calls):
    def answer():
        return model.generate(LONG, max_new_tokens=140, return_dict_in_generate=True)[CACHE]

    model = model_of(name)
    theirs = answer()
    with fast_decoding(model, exact=False):
        ours = answer()
    assert list(map(type, ours.layers)) == list(map(type, theirs.layers))
    assert_close(contents(ours), contents(theirs))
    assert len(calls) == 140


def test_a_cache_outlives_a_change_of_the_model_and_passes_to_another_thread(calls):
    def run(exact):
        model, cache = model_of(), hf.DynamicCache()

        def in_its_own_block():
            with fast_decoding(model, exact=exact):
                return feed(model, cache, PROMPT)

        with fast_decoding(model, exact=exact):
            feed(model, cache, LONG)
            model.model.norm.variance_epsilon = 1.0
            return feed(model, cache, LONG), in_thread(in_its_own_block), feed(model, cache, LONG)

    assert_close(run(exact=False), run(exact=True))
    assert len(calls) == 4


def saved_and_loaded(cache):
    torch.save(cache, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


def sharing_tensors(cache):
    clone = copy.copy(cache)
    clone.layers = list(map(copy.copy, cache.layers))
    return clone


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c)), saved_and_loaded, sharing_tensors],
)
def test_a_cache_and_its_copy_go_their_own_ways(duplicate, calls):
    def branches():
        feed(model, first := hf.DynamicCache(), LONG)
        second = duplicate(first)
        return [feed(model, c, PROMPT + i) for i, c in enumerate([first, second, first, second])]

    model = model_of()
    expected = branches()
    with fast_decoding(model, exact=False):
        assert_close(branches(), expected)
    assert len(calls) == 5


@pytest.mark.parametrize(
    "edit",
    [
        lambda cache: cache.crop(-4),
        lambda cache: cache.reset(),
        lambda cache: cache.layers[1].values.mul_(2),
        lambda cache: cache.layers[0].keys.share_memory_().mul_(2),
        lambda cache: setattr(cache.layers[1], "keys", -cache.layers[1].keys),
        lambda cache: cache.reorder_cache(torch.tensor([1, 0])),
    ],
    ids=["crop", "reset", "write", "move", "replace", "reorder"],
)
def test_an_edit_of_the_cache_counts_and_no_tensor_that_was_taken_from_it_changes(edit, calls):
    def run():
        feed(model, cache := hf.DynamicCache(config=model.config), torch.cat([LONG, LONG // 2]))
        taken = cache.layers[0].values
        before = taken.clone()
        edit(cache)
        result = feed(model, cache, PROMPT.repeat(2, 1))
        edit(cache)  # this time before anyone has looked
        return result, feed(model, cache, PROMPT.repeat(2, 1)), taken - before

    model = model_of()
    expected = run()
    with fast_decoding(model, exact=False):
        assert_close(run(), expected)
    assert len(calls) == 3


def test_a_cache_passes_between_the_paths_and_between_grad_modes(calls):
    model, cache = model_of("Mistral"), hf.DynamicCache()
    expected = feed(model, None, LONG).split([3, 2, 1, 4, 1], 1)
    pieces = zip(LONG.split([3, 2, 1, 4, 1], 1), expected, strict=True)
    with fast_decoding(model, exact=False):
        for index, (tokens, wanted) in enumerate(pieces):
            with torch.inference_mode(index == 0):
                call = in_thread if index == 2 else lambda function, *rest: function(*rest)
                assert_close(call(feed, model, cache, tokens), wanted)
    assert len(calls) == 4


def test_a_cache_is_freed_with_its_last_reference_and_an_error_leaves_it_as_it_was(calls):
    model, cache = model_of(), hf.DynamicCache()
    expected = feed(model, None, LONG)[:, 5:]
    with fast_decoding(model, exact=False):
        feed(model, cache, LONG[:, :5])
        with pytest.raises(IndexError):
            feed(model, cache, torch.tensor([[1, 99]]))
        assert_close(feed(model, cache, LONG[:, 5:]), expected)
        storage = weakref.ref(cache.layers[0].keys.untyped_storage())
        feed(model, cache, PROMPT)
        assert storage() is not None
        del cache
        assert storage() is None
    assert len(calls) == 4


# The changes that leave the layers to the bitwise path, but are beyond the native one.
NOT_NATIVE = {"bias of stride 0", "new activation", "new layer"}
STILL_NATIVE = {"fewer layers"}


@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_the_next_call_follows_a_change_made_inside(name, case, calls):  # noqa: F811
    (change, count), model = CHANGES[name], case.model
    with fast_decoding(model, exact=False) as served:
        before = model(PROMPT).logits
        assert len(calls) == 1
        change(case)
        torch.manual_seed(0)
        actual = model(PROMPT).logits
    is_native = (count == ALL or name in STILL_NATIVE) and name not in NOT_NATIVE
    assert (len(calls), served.reason is None) == (1 + is_native, is_native), served.reason
    torch.manual_seed(0)
    with fast_decoding(model, exact=not is_native):
        assert torch.equal(actual, model(PROMPT).logits)
    assert not torch.equal(actual, before)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda m: m.register_forward_hook(lambda *_: None), "the model has hooks"),
        (lambda m: m.lm_head.register_forward_hook(lambda *_: None), "lm_head has hooks"),
        (lambda m: m.model.rotary_emb.register_forward_hook(lambda *_: None), "rotary"),
        (lambda m: setattr(m.model.rotary_emb, "forward", m.model.rotary_emb.forward), "rotary"),
        (lambda m: m.model.layers[1].mlp.train(), "model.layers.1.mlp is in training mode"),
        (lambda m: setattr(m.config, "is_causal", False), "not causal"),
        (lambda m: setattr(m.config, "output_hidden_states", True), "output_hidden_states"),
        (lambda m: setattr(m.model.embed_tokens, "max_norm", 9.0), "max_norm"),
        (lambda m: m.double(), "float64"),
    ],
)
def test_the_reason_names_the_cause(change, reason, calls):
    model = model_of()
    with fast_decoding(model, exact=False) as served, torch.no_grad():
        change(model)
        model(PROMPT)
    with fast_decoding(model, exact=False) as again:
        assert reason in served.reason
        assert reason in again.reason
    assert not calls


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"labels": PROMPT}, "labels"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"is_causal": False}, "is_causal"),
        ({"attention_mask": torch.ones(1, 1, 3, 3, dtype=torch.bool)}, "attention_mask"),
        ({"position_ids": torch.tensor([[0.5, 1, 2]])}, "position_ids"),
        ({"logits_to_keep": torch.tensor([0])}, "logits_to_keep"),
        ({"logits_to_keep": 2, "return_dict": False}, None),
        ({"logits_to_keep": 9, "position_ids": torch.tensor([[7, 2, 900]])}, None),
    ],
)
@torch.no_grad()
def test_arguments_of_a_call(options, reason, calls):
    model = model_of()
    expected = model_of()(PROMPT, **options)
    with fast_decoding(model, exact=False) as served:
        actual = model(PROMPT, **options)
    assert (type(actual), len(actual), len(calls)) == (
        type(expected),
        len(expected),
        reason is None,
    )
    assert_close(actual[0], expected[0])
    assert served.reason is None if reason is None else reason in served.reason


@pytest.mark.parametrize("name", ["Llama", "Qwen3-MoE"])
@torch.no_grad()
def test_the_output_has_transformers_fields(name, calls):
    model = model_of(name)
    expected = model(PROMPT)
    with fast_decoding(model, exact=False):
        actual = model(PROMPT)
    for output in actual, copy.deepcopy(actual):
        assert (type(output), list(output)) == (type(expected), list(expected))
        assert all((getattr(output, n) is None) == (v is None) for n, v in vars(expected).items())
    assert len(calls) == 1


@pytest.mark.parametrize(("scheme", "count"), [("nvfp4", TOKENS), (None, TOKENS - 1)])
def test_a_long_prompt_is_left_to_torch_if_the_weights_are_unquantized(scheme, count, calls):
    assert_generates_alike(model_of(scheme=scheme), calls, LONG.repeat(1, 14), count)


def test_gradients_and_a_forced_back_end_take_the_usual_way(calls):
    model = model_of(scheme=None)
    with fast_decoding(model, exact=False) as served:
        assert model(PROMPT).logits.requires_grad
        assert served.reason == "gradients are enabled"
        with backend("reference"):
            one_token(model)
        assert "reference" in served.reason
    assert not calls


@torch.no_grad()
def test_a_compiled_model_is_traced_as_usual(calls):
    model = model_of(scheme=None, num_hidden_layers=1)
    expected = model(PROMPT).logits
    with fast_decoding(model, exact=False):
        assert_close(torch.compile(model, backend="eager", fullgraph=True)(PROMPT).logits, expected)
    model.compile(backend="eager")
    with fast_decoding(model, exact=False) as served:
        assert served.reason == "the model is compiled"
    assert not calls


def test_what_the_native_path_refuses_takes_the_bitwise_one(calls, steps):  # noqa: F811
    model = build("Mistral")
    expected = logits(model)
    with fast_decoding(model, exact=False) as served:
        assert torch.equal(logits(model), expected)
    assert (served, len(steps), len(calls)) == (LAYERS, LAYERS * (TOKENS - 1), 0)
    assert "GELU" in served.reason


def test_a_change_in_transformers_code_is_found_by_the_trial(monkeypatch, calls):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    state = torch.get_rng_state()
    model = model_of()
    torch.set_rng_state(state)
    with fast_decoding(model, exact=False) as served:
        assert "trial" in served.reason
    assert torch.equal(torch.get_rng_state(), state)


def test_freed_weights_raise_and_replaced_ones_are_let_go(case, calls):  # noqa: F811
    with fast_decoding(case.model, exact=False), torch.no_grad():
        old = weakref.ref(case.up.weight.packed.codes)
        case.up.weight = requantized(case.up.weight)
        one_token(case.model)
        gc.collect()
        assert (old(), len(calls)) == (None, 2)
        storage = case.up.weight.packed.codes.untyped_storage()
        size = storage.nbytes()
        storage.resize_(0)
        with pytest.raises(RuntimeError, match="freed"):
            one_token(case.model)
        storage.resize_(size).fill_(0)
        one_token(case.model)
    assert len(calls) == 4


def test_a_copy_is_its_own_model_and_nothing_is_left(calls):
    model = model_of()
    before, expected = attributes(model), one_token(model)
    with fast_decoding(model, exact=False):
        for clone in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
            assert torch.equal(one_token(clone), expected)
        assert torch.equal(in_thread(one_token, model), expected)
        assert not calls
    assert attributes(model) == before


@pytest.mark.parametrize("part", ["", "model"])
def test_the_innermost_block_decides_what_is_exact(part, calls):
    model = model_of()
    expected = one_token(model)
    with fast_decoding(model, exact=False):
        with fast_decoding(model.get_submodule(part)):
            assert torch.equal(one_token(model), expected)
        assert not calls
        one_token(model)
    assert len(calls) == 2


def test_threads_that_share_a_model_get_the_single_threaded_logits(calls):
    def answer(prompt):
        with fast_decoding(model, exact=False):
            return logits(model, prompt)

    model, prompts = model_of("Qwen3-MoE"), [LONG // n for n in (1, 2, 3, 4)]
    expected = list(map(answer, prompts))
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(answer, prompts), expected))
    assert len(calls) == 8 * TOKENS


def test_a_real_model(calls):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=FP32)
    quantize_model(model, "nvfp4", scales="absmax", progress=False)
    text = "The capital of France is Paris, and the capital of Italy is"
    prompt = hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    expected = logits(model, prompt)
    with fast_decoding(model, exact=False):
        assert_close(logits(model, prompt), expected, 1e-3)
    assert len(calls) == TOKENS
