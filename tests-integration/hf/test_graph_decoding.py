"""fast_decoding as on a GPU. On a CPU, a trace of torch's ops stands in for a graph.

Like a graph, the trace keeps every tensor and number that it saw, and runs none of our Python.
"""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf
from test_fast_decoding import LAYERS, TOKENS, logits
from test_native_decoding import LONG, assert_close, contents, feed, model_of
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fewbits.fp_quant import quantize_model, set_activations
from fewbits.fp_quant.hf import fast_decoding
from fewbits.fp_quant.hf._decoding import graph_step, snapshot
from fewbits.fp_quant.hf._decoding import plan as exact_plan
from fewbits.fp_quant.hf._decoding.native import plan
from fewbits.kernels._backends.cpu import extension
from fewbits.kernels._decoder import graph


class Trace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        assert waits.isdisjoint(op.tags), f"{op} would wait for the GPU"
        self.calls.append((op, args, kwargs or {}, op(*args, **kwargs or {})))
        return self.calls[-1][-1]

    @torch.inference_mode()
    def replay(self, results):
        now = {}
        for op, *arguments, old in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda t: now.get(id(t), t), arguments)
            new = op(*args, **kwargs)
            now.update(zip(map(id, tree_leaves(old)), tree_leaves(new), strict=True))
        for result in tree_leaves(results):
            result.copy_(now[id(result)])


def trace(work, _):
    expected = work()
    with Trace() as traced:
        result = work()
    return expected, lambda: traced.replay(result), result


def count_replays(module, device, monkeypatch):
    counts, capture = [], module.capture if device.type == "cuda" else trace

    def counted(*arguments):
        expected, replay, result = capture(*arguments)
        counts.append(count := [])
        return expected, lambda: count.append(replay()), result

    monkeypatch.setattr(module, "capture", counted)
    return lambda: list(map(len, counts))


@pytest.fixture
def graphs(device, monkeypatch):
    """The number of replays of each token's graph."""
    if device.type == "cpu":
        monkeypatch.setattr(graph, "serves", lambda _: True)
        monkeypatch.setattr(exact_plan, "may_capture", lambda _: False)
        monkeypatch.setattr(plan, "require_agreement", lambda _: None)  # its trial has a prompt
    return count_replays(graph, device, monkeypatch)


@pytest.fixture
def layer_graphs(device, monkeypatch):
    """The same for the graphs of exact=True, whose first replay is their trial."""
    if device.type == "cpu":
        monkeypatch.setattr(exact_plan, "may_capture", lambda _: True)
        monkeypatch.setattr(snapshot, "serves_as_graph", lambda _: True)
    return count_replays(graph_step, device, monkeypatch)


def assert_generates_alike(model, prompt, tolerance=1e-4, **options):
    expected = logits(model, prompt, **options)
    with fast_decoding(model, exact=False) as served:
        assert_close(logits(model, prompt, **options), expected, tolerance)
    return served


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("Llama", "nvfp4"),
        ("Llama", None),
        ("tied Llama", "fp8-block"),
        ("Mistral", "nvfp4"),
        ("Qwen2 with a window", "mxfp4"),
        ("Qwen3", "fp8"),
        ("partly dense Qwen3-MoE", "nvfp4"),
    ],
)
def test_one_graph_serves_a_padded_batch_with_transformers_logits(device, graphs, name, scheme):
    prompt = torch.cat([LONG, LONG // 2 + 1, LONG.flip(1)]).to(device)
    mask = (torch.arange(11) >= torch.tensor([[0], [9], [3]])).long().to(device)
    model = model_of(name, scheme=scheme).to(device)
    served = assert_generates_alike(model, prompt * mask, attention_mask=mask)
    assert (served, served.reason, graphs()) == (LAYERS, None, [TOKENS - 2])


def test_a_rotary_embedding_that_changes_with_the_length_is_followed(device, graphs):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    model = model_of(rope_parameters=rope, max_position_embeddings=14).to(device)
    assert_generates_alike(model, LONG.to(device))
    assert graphs() == [TOKENS - 2]


def test_a_beam_search_captures_nothing(device, graphs):
    served = assert_generates_alike(model_of().to(device), LONG.to(device), num_beams=2)
    assert (served.reason, graphs()) == (None, [])


def one_by_one(model, cache, tokens):
    return torch.cat([feed(model, cache, token) for token in tokens.split(1, 1)], 1)


def test_in_bf16_it_is_about_as_close_to_fp32_as_transformers(device, graphs):
    model, tokens = model_of("Qwen3", torch.bfloat16).to(device), LONG.to(device)
    exact, theirs = feed(copy.deepcopy(model).float(), None, tokens), feed(model, None, tokens)
    with fast_decoding(model, exact=False):
        ours = one_by_one(model, hf.DynamicCache(), tokens)
    assert (ours.dtype, graphs()) == (torch.bfloat16, [10])
    assert (ours - exact).norm() < 1.5 * (theirs - exact).norm()


def test_a_cache_that_outgrows_its_room_gets_a_new_graph_and_stays_an_ordinary_one(device, graphs):
    model = model_of("Qwen2 with a window", scheme=None).to(device)
    ours, theirs = (hf.DynamicCache(config=model.config) for _ in range(2))
    tokens = LONG.repeat(1, 13)[:, :134].to(device)
    expected = feed(model, theirs, tokens)
    with fast_decoding(model, exact=False):
        with torch.inference_mode():
            first = one_by_one(model, ours, tokens[:, :3])
        assert_close(torch.cat([first, one_by_one(model, ours, tokens[:, 3:])], 1), expected)
    assert graphs() == [128, 4]
    assert list(map(type, ours.layers)) == list(map(type, theirs.layers))
    assert_close(contents(ours), contents(theirs))


def moved(model):
    norm = model.model.norm.weight
    norm.data = norm.data * 2


# Each change, and the replays of each graph.
CHANGES = {
    "values": (lambda model: model.model.norm.weight.data.mul_(2), [5]),
    "address": (moved, [2, 2]),
    "setting": (lambda model: setattr(model.model.norm, "variance_epsilon", 1.0), [2, 2]),
    "activations": (lambda model: set_activations(model, "mxfp4"), [2, 2]),
    "hook": (lambda model: model.model.norm.register_forward_hook(lambda *a: -a[2]), [2]),
}


@pytest.mark.filterwarnings("ignore:fewbits is using its slow reference back end, because")
@pytest.mark.parametrize(
    ("name", "has_extension"),
    [*((name, True) for name in CHANGES), ("setting", False), ("hook", False)],
)
def test_the_next_token_follows_a_change(device, graphs, monkeypatch, name, has_extension):
    def run(model, cache):
        before = one_by_one(model, cache, tokens[:, :3])
        CHANGES[name][0](model)
        return before, one_by_one(model, cache, tokens[:, 3:6])

    if not has_extension:
        monkeypatch.setattr(extension, "load", lambda: "it was not built")
    model, tokens = model_of().to(device), LONG.to(device)
    expected = run(copy.deepcopy(model), hf.DynamicCache())
    with fast_decoding(model, exact=False):
        assert_close(run(model, hf.DynamicCache()), expected)
    assert graphs() == CHANGES[name][1]


def test_each_thread_has_its_own_graph(device, graphs):
    def answer(prompt):
        with fast_decoding(model, exact=False):
            return logits(model, prompt)

    model, prompts = model_of().to(device), [(LONG // n + 1).to(device) for n in (2, 3, 4)]
    expected = [logits(model, prompt) for prompt in prompts]
    with ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(answer, prompts)), expected)
    assert graphs() == [TOKENS - 2] * 3


def test_a_graph_is_freed_with_its_cache(device, graphs):
    model, cache = model_of().to(device), hf.DynamicCache()
    with fast_decoding(model, exact=False):
        one_by_one(model, cache, LONG[:, :3].to(device))
        storage = weakref.ref(cache.layers[0].keys.untyped_storage())
        del cache
        gc.collect()
        assert (storage(), graphs()) == (None, [2])


def out_of_memory(work, device):
    raise torch.OutOfMemoryError("CUDA out of memory.\nOf the allocated memory...")


def without_replay(work, device):
    return work(), lambda: None, work()


@pytest.mark.parametrize(
    ("capture", "reason"),
    [(out_of_memory, "CUDA out of memory."), (without_replay, "other logits")],
)
def test_after_a_graph_has_failed_the_model_runs_as_usual(
    device, graphs, monkeypatch, capture, reason
):
    attempts = []
    monkeypatch.setattr(graph, "capture", lambda *a: attempts.append(None) or capture(*a))
    served = assert_generates_alike(model_of().to(device), LONG.to(device))
    assert served.reason.startswith("the CUDA graph failed")
    assert (reason in served.reason, len(attempts)) == (True, 1)


def test_experts_that_are_not_quantized_run_as_usual(device, graphs):
    model = model_of("Qwen3-MoE", scheme=None)
    quantize_model(model, {"*_proj": "nvfp4"}, skip=["*experts*"], progress=False)
    served = assert_generates_alike(model.to(device), LONG.to(device))
    assert (served.reason, graphs()) == ("the experts are not quantized", [])


@pytest.mark.parametrize(
    ("name", "scheme"), [("Llama", None), ("Qwen2 with a window", "nvfp4"), ("Qwen3", "fp8")]
)
def test_exact_graphs_give_transformers_bits(device, layer_graphs, name, scheme):
    model, prompt = model_of(name, torch.bfloat16, scheme=scheme).to(device), LONG.to(device)
    expected = logits(model, prompt)
    with fast_decoding(model) as served:
        assert torch.equal(logits(model, prompt), expected)
    assert (served, layer_graphs()) == (LAYERS, [TOKENS] * 2 * LAYERS)


def move_codes(layer, _):
    codes = layer.mlp.up_proj.weight.packed.codes
    codes.data = codes.roll(1, 0)


def allow_fp16_sums(_, request):
    flags = torch.backends.cuda.matmul
    flags.allow_fp16_accumulation = True
    request.addfinalizer(lambda: setattr(flags, "allow_fp16_accumulation", False))


@pytest.mark.parametrize(
    ("change", "captured_again"),
    [
        (lambda layer, _: layer.input_layernorm.weight.data.mul_(2), 0),
        (lambda layer, _: setattr(w := layer.input_layernorm.weight, "data", w.data * 2), 1),
        (move_codes, 1),
        (allow_fp16_sums, LAYERS),
    ],
)
def test_an_exact_graph_is_captured_again_when_what_it_holds_changes(
    device, layer_graphs, request, change, captured_again
):
    model, token = model_of().to(device), LONG[:, :1].to(device)
    with fast_decoding(model):
        change(model.model.layers[0], request)
        actual = feed(model, hf.DynamicCache(), token)
    assert torch.equal(actual, feed(model, hf.DynamicCache(), token))
    assert len(layer_graphs()) == 2 * (LAYERS + captured_again)


@pytest.mark.parametrize("capture", [out_of_memory, without_replay])
def test_a_layer_whose_exact_graphs_fail_runs_as_usual(device, layer_graphs, monkeypatch, capture):
    monkeypatch.setattr(graph_step, "capture", capture)
    model, prompt = model_of().to(device), LONG.to(device)
    with fast_decoding(model) as served:
        actual = logits(model, prompt)
    assert (served, torch.equal(actual, logits(model, prompt))) == (0, True)
