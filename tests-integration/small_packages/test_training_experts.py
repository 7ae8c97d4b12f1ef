"""transformers' stacked experts in FP8 and FP4."""

import copy
import importlib
import pickle
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny_models
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from ranks import mesh_of, run_scenarios
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_module
from torch.utils.checkpoint import checkpoint

from fewbits.fp_quant import quantize_model
from fewbits.scaling_meta import Float8Linear, HealthMonitor, convert, initialize, report, revert

RELEASED = Path(__file__).parents[1] / "fixtures" / "experts-unconverted-v1.pt"
FP8 = ["current", "rowwise", "block", "mxfp8"]
EXPERTS, WIDTH, INNER, TOKENS = 4, 24, 40, 19
TOKEN_IDS = torch.randint(99, (2, 9), generator=torch.Generator().manual_seed(0))
assert_bitwise = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def transformers_class(family, name):
    path = f"transformers.models.{family}.modeling_{family}"
    pytest.importorskip(path, reason=f"this transformers has no {family}")
    return getattr(importlib.import_module(path), name)


def randomized(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.2)
    return module


def experts_of(family="mixtral", name="MixtralExperts"):
    counts = "num_local_experts", "num_experts", "n_routed_experts", "n_shared_experts"
    sizes = dict.fromkeys([*counts, "moe_num_experts"], EXPERTS)
    sizes |= dict.fromkeys(["intermediate_size", "moe_intermediate_size", "ffn_hidden_size"], INNER)
    activations = {"hidden_act": "silu", "mlp_hidden_act": "relu2", "ffn_act_fn": {}}
    config = SimpleNamespace(hidden_size=WIDTH, moe_latent_size=None, **sizes, **activations)
    vars(config).update(swiglu_alpha=1.702, swiglu_limit=1.0, rms_norm_eps=1e-6, post_norm_eps=1e-6)
    config._experts_implementation = "eager"
    return randomized(transformers_class(family, name)(config))


def routing(tokens=TOKENS):
    """Two choices for each token. Expert 1 is never one."""
    choices = torch.tensor([0, 2, 3])[torch.rand(tokens, 3).argsort(1)[:, :2]]
    return [torch.randn(tokens, WIDTH), choices, torch.rand(tokens, 2)]


def passes(module, inputs, run=None):
    """The output, and every gradient."""
    inputs = [t.clone().requires_grad_(t.is_floating_point()) for t in inputs]
    out = (module if run is None else run)(*inputs)
    module.zero_grad()
    out.backward(torch.linspace(-1, 1, out.numel()).view_as(out).to(out))
    return [out.detach(), *(t.grad for t in (*inputs, *module.parameters()))]


def dense(x, weight, recipe, bias=None):
    layer = Float8Linear(*weight.shape[::-1], bias is not None, recipe=recipe)
    values = {"weight": weight} | ({} if bias is None else {"bias": bias})
    return torch.func.functional_call(layer, values, x)


class DenseMatmuls(torch.overrides.TorchFunctionMode):
    """Sends each expert's matmul in transformers' own code through a converted linear layer."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear:
            return dense(*args, "current")
        if func is torch.Tensor.matmul:
            return dense(args[0], args[1].T, "current")
        if func is torch.bmm:
            return torch.stack([dense(x, w.T, "current") for x, w in zip(*args, strict=True)])
        return func(*args, **kwargs or {})


LAYOUTS = {
    "mixtral": ("MixtralExperts", routing),
    "gpt_oss": ("GptOssExperts", routing),  # transposed, interleaved and with biases
    "nemotron_h": ("NemotronHExperts", routing),  # no gate
    "ergo": ("ErgoExperts", routing),  # a norm after each expert
    "dbrx": ("DbrxExperts", routing),
    "llama4": ("Llama4TextExperts", lambda: [torch.randn(EXPERTS * 5, WIDTH)]),
    "inkling": ("InklingSharedExperts", lambda: [torch.randn(2, 3, WIDTH), torch.rand(6, EXPERTS)]),
}


@pytest.mark.parametrize("family", LAYOUTS)
def test_each_layout_is_transformers_own_code_with_fp8_matmuls(family):
    name, make_inputs = LAYOUTS[family]
    plain, inputs = experts_of(family, name), make_inputs()
    converted = convert(copy.deepcopy(plain))
    assert report(converted).recipes == {"": "current"}
    assert report(converted).skipped.keys() <= {"post_expert_norm"}

    def with_dense_matmuls(*given):
        with DenseMatmuls():
            return plain(*given)

    found = passes(converted, inputs)
    torch.testing.assert_close(found, passes(plain, inputs, with_dense_matmuls))
    assert not torch.allclose(found[0], plain(*inputs), atol=1e-3)
    assert_bitwise(passes(pickle.loads(pickle.dumps(converted)), inputs), found)
    assert type(revert(converted)) is type(plain)


def stack(experts, features=WIDTH):
    kind = transformers_class("jetmoe", "JetMoeParallelExperts")
    return randomized(kind(experts, features, INNER))


@pytest.mark.parametrize(
    "recipe", [*FP8, "nvfp4-no-stochastic-rounding", "mxfp4-no-stochastic-rounding"]
)
@settings(max_examples=5, deadline=None, derandomize=True)
@given(sizes=st.lists(st.integers(0, 140), min_size=1, max_size=4), features=st.integers(1, 140))
@example(sizes=[0, 0], features=8)
@example(sizes=[1, 129, 33, 17], features=33)
def test_each_expert_has_its_own_scales_as_a_linear_layer(recipe, sizes, features):
    module = convert(stack(len(sizes), features), recipe)
    magnitudes = 1000.0 ** torch.arange(len(sizes))
    module.weight.data /= magnitudes[:, None, None]
    x = (
        torch.randn(sum(sizes), features)
        * magnitudes.repeat_interleave(torch.tensor(sizes))[:, None]
    )

    def one_by_one(x):
        pairs = zip(x.split(sizes), module.weight, strict=True)
        return torch.cat([dense(rows, weight, recipe) for rows, weight in pairs])

    found, expected = (
        passes(module, [x], lambda x: module(x, sizes)),
        passes(module, [x], one_by_one),
    )
    # With one scale for a tensor the operands have other strides, so sums may take another order.
    for ours, theirs in zip(found, expected, strict=True):
        bound = 1e-5 * theirs.abs().amax(-1, keepdim=True) * (recipe == "current")
        assert ((ours - theirs).abs() <= bound).all()


def test_experts_draw_their_own_noise_and_a_pass_is_one_step():
    module = convert(stack(2), "nvfp4")
    module.weight.data[1] = module.weight.data[0]
    x, grad = torch.randn(32, WIDTH).repeat(2, 1), torch.randn(32, INNER).repeat(2, 1)
    (out := module(x, [32, 32])).backward(grad)
    assert torch.equal(*out.chunk(2))
    assert not torch.equal(*module.weight.grad)
    module(x[:0], [0, 0]).sum().backward()
    assert module.scaling_step == 2


@pytest.mark.parametrize("recipe", ["delayed", "block", "nvfp4"])
def test_an_expert_without_tokens_is_harmless_and_a_used_one_shows_nan(recipe, device):
    module = convert(experts_of("gpt_oss", "GptOssExperts").to(device), recipe)
    inputs = [t.to(device) for t in routing()]
    module.down_proj.data[1] = torch.nan
    assert all(t is None or t.isfinite().all() for t in passes(module, inputs))
    assert not any(parameter.grad[1].any() for parameter in module.parameters())
    assert passes(module, [t[:0] for t in inputs])[0].shape == (0, WIDTH)
    assert not any(parameter.grad.any() for parameter in module.parameters())
    inputs[0][0, 0] = torch.inf
    assert not passes(module, inputs)[0][0].isfinite().all()
    assert not module.gate_up_proj.grad.isfinite().all()
    assert all(buffer.isfinite().all() for buffer in module.buffers())


def test_a_choice_that_names_no_expert_adds_nothing():
    module, (x, choices, weights) = convert(experts_of("gpt_oss", "GptOssExperts")), routing()
    expected = passes(module, [x, choices[:, :1], weights[:, :1]])
    choices[:, 1] = torch.tensor([EXPERTS, -1]).repeat(TOKENS)[:TOKENS]
    found = passes(module, [x, choices, weights])
    assert not found[3][:, 1].any()
    torch.testing.assert_close([*found[:3], found[3][:, :1], *found[4:]], expected)


@pytest.mark.parametrize("recipe", ["current", "nvfp4"])
def test_checkpointing_and_compiling_change_no_bit(recipe):
    plain, batches = experts_of("gpt_oss", "GptOssExperts"), [routing(), routing(), routing(40)]
    wrappers = [
        lambda module: module,
        lambda module: partial(checkpoint, module, use_reentrant=False),
        lambda module: partial(checkpoint, module, use_reentrant=True),
        partial(torch.compile, backend="aot_eager", fullgraph=True, dynamic=True),
    ]
    results = []
    for wrap in wrappers:
        run = wrap(module := convert(copy.deepcopy(plain), recipe))
        results.append([passes(module, batches[0], run)])
        with torch.compiler.set_stance("fail_on_recompile"):
            results[-1] += [passes(module, batch, run) for batch in batches[1:]]
    for found in results[1:]:
        assert_bitwise(found, results[0])


def test_the_op_passes_torchs_checks():
    module = convert(stack(3), "block")
    x, bias = (torch.randn(shape, requires_grad=True) for shape in ((9, WIDTH), (3, INNER)))
    tensors = module._handle, x, module.weight, bias, torch.tensor([0, 3, 3, 8])
    call = "block", torch.float32, False, True, False, "", 0
    torch.library.opcheck(torch.ops.fewbits_scaling.grouped_linear, (*tensors, True, *call))


@pytest.mark.parametrize(("recipe", "share"), [("current", 0.51), ("nvfp4", 0.3)])
def test_inputs_are_saved_packed_and_only_for_a_weight_that_trains(recipe, share):
    module, x = convert(stack(4, 64), recipe), torch.randn(2048, 64, requires_grad=True)
    for trains, limit in (True, share), (False, 0.01):
        module.requires_grad_(trains)
        saved = module(x, [1001, 0, 40, 1007]).grad_fn.saved_tensors
        assert sum(t.nbytes for t in saved if t is not module.weight) <= limit * 2 * x.numel()


def test_autocast_sets_the_dtype_as_for_a_linear_layer():
    module, x = convert(stack(1)), torch.randn(TOKENS, WIDTH)
    runs = lambda x: module(x, [TOKENS]), lambda x: dense(x, module.weight[0], "current")
    found, expected = (passes(module, [x], torch.autocast("cpu")(run)) for run in runs)
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=1e-5)
    assert found[0].dtype == torch.bfloat16


def test_the_monitor_sees_each_experts_casts():
    with HealthMonitor(module := convert(experts_of())) as health:
        passes(module, routing())
    assert [len(each["scale"]) for each in health.history().values()] == [2 * 3] * 3


def test_experts_that_cannot_be_converted_are_named():
    class Own(transformers_class("mixtral", "MixtralExperts")):
        def forward(self, x):
            return x

    modules = {"own": Own(experts_of().config), "wide": experts_of().double()}
    model = nn.ModuleDict(modules | {"packed": experts_of()})
    quantize_model(model["packed"], "nvfp4")
    with pytest.warns(UserWarning, match="left out 'own'"):
        skipped = report(convert(model)).skipped
    assert skipped == {
        "own": "this Own has a forward of its own",
        "wide": "its weight is torch.float64",
        "packed": "its weight is a QuantizedTensor",
    }


def mixtral(recipe=None, **options):
    model = tiny_models.build("mixtral", hidden_size=16, intermediate_size=8, vocab_size=99).train()
    return convert(model, recipe, **options) if recipe else model


def train(model, optimizer, rows=TOKEN_IDS):
    model(rows, labels=rows).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def test_lora_on_experts_gets_the_gradient_of_the_merged_weight():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    model = peft.get_peft_model(mixtral({"experts": "block"}), config)
    adapter = model.base_model.model.model.layers[0].mlp.experts
    nn.init.normal_(adapter.lora_B["default"].weight)
    merged = copy.deepcopy(model).merge_and_unload().requires_grad_()
    for each in model, merged:
        each(TOKEN_IDS, labels=TOKEN_IDS).loss.backward()
    whole, factor = merged.model.layers[0].mlp.experts.down_proj, adapter.lora_A["default"].weight
    expected = torch.autograd.grad(adapter.get_delta_weight("default"), factor, whole.grad)[0]
    assert expected.any()
    torch.testing.assert_close(factor.grad, expected)


def test_a_mapping_gives_experts_a_recipe_of_their_own():
    recipes = report(mixtral({"experts": "nvfp4", "q_proj": "block"})).recipes
    assert {name.rpartition(".")[2]: recipe for name, recipe in recipes.items()} == {
        "q_proj": "block",
        "experts": "nvfp4",
    }


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_from_before_experts_were_converted_resumes(tmp_path):
    """The fixture has the state after one step, and after the next."""
    first, second = torch.load(RELEASED)
    dcp.save(first, checkpoint_id=tmp_path, no_dist=True)
    for skip, tolerance in ("experts", 1e-6), ((), 1e-3):
        model = mixtral("delayed", skip=skip)
        model.load_state_dict(first, strict=True)
        dcp.load(model.state_dict(), checkpoint_id=tmp_path, no_dist=True)
        train(model, torch.optim.SGD(model.parameters(), 0.1))
        torch.testing.assert_close(model.state_dict(), second, rtol=0.1, atol=tolerance)


def sharded(rank, folder):
    """Three experts on two ranks, which get the same batch, so that the mean gradient is exact."""
    states = {}
    for recipe in "delayed", "nvfp4":
        model = mixtral(recipe)
        model.gradient_checkpointing_enable()
        for module in model.model.layers[0].mlp.experts, model.model.layers[0], model:
            fully_shard(module, mesh=mesh_of(2))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            train(model, optimizer)
        states[recipe] = {name: p.full_tensor() for name, p in revert(model).named_parameters()}
    return states


def refusals_and_o3(rank, folder):
    with pytest.raises(TypeError, match="cannot run on DTensors"):
        distribute_module(convert(experts_of()), mesh_of(2))(*routing())
    torch.manual_seed(0)
    model = nn.ModuleList([stack(2), nn.Linear(4, 4)])
    expected = convert(copy.deepcopy(model[0]))(x := torch.randn(5, WIDTH), [2, 3])
    for module in model:
        fully_shard(module, mesh=mesh_of(2))
    initialize(model, None, "O3")
    return model[0](x, [2, 3]).detach(), expected.detach()


def fp4_under_o3(rank, folder):
    """The first layer starts in FP4, and the second changes to it."""
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), torch.randn(5, 32)
    expected = [layer(x).detach() for layer in convert(copy.deepcopy(model), "nvfp4")]
    for layer in model:
        fully_shard(layer, mesh=mesh_of(2))
    initialize(model, None, "O3", recipe={"0": "nvfp4", "1": "current"})
    return [layer(x).detach() for layer in convert(model, {"1": "nvfp4"})], expected


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    scenarios = [sharded, refusals_and_o3, fp4_under_o3]
    return run_scenarios(scenarios, 2, tmp_path_factory.mktemp("ranks"), run)


def run(scenario, rank, folder):
    return scenario(rank, folder)


@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
def test_fsdp2_with_checkpointing_is_one_process_bitwise(results, recipe):
    model = mixtral(recipe)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        train(model, optimizer)
    for found in results(sharded):
        assert_bitwise(found[recipe], dict(model.named_parameters()))


def test_o3_takes_a_stack_that_is_named_weight(results):
    for found, expected in results(refusals_and_o3):
        assert_bitwise(found, expected)


def test_o3_does_not_round_an_fp4_layers_weight_twice(results):
    for found, expected in results(fp4_under_o3):
        assert_bitwise(found, expected)
