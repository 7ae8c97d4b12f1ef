"""A megatron-core layer on two tensor-parallel ranks, with our tracker and with its own.

Megatron names the GPU throughout, so the ranks point those names at the CPU.
"""

import importlib

import pytest
import torch
from ranks import run_scenarios

import fewbits.rng_tracker as rng

SEED = 1234


def point_cuda_at_the_cpu(random):
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.manual_seed = torch.default_generator.manual_seed
    torch.cuda.get_rng_state = random._get_cuda_rng_state = lambda **_: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, **_: torch.set_rng_state(state)


def train(**recomputation):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig, TransformerLayer

    sizes = {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 4}
    config = TransformerConfig(**sizes, tensor_model_parallel_size=2, **recomputation)
    layer = TransformerLayer(config, get_gpt_layer_local_spec().submodules)
    x, later = torch.randn(6, 2, 32), torch.ones(1, 1, 6, 6, dtype=torch.bool).triu(1)
    outputs = []
    for _ in range(2):
        y = layer(x.requires_grad_(), attention_mask=later)[0]
        y.square().sum().backward()
        outputs.append(y.detach())
    return {
        "outputs": outputs,
        "weights": {name: p.detach() for name, p in layer.named_parameters()},
        "gradients": [x.grad, *(p.grad for p in layer.parameters())],
    }


def on_each_tracker(rank, folder):
    from megatron.core import parallel_state, tensor_parallel

    random = importlib.import_module("megatron.core.tensor_parallel.random")
    point_cuda_at_the_cpu(random)
    parallel_state.initialize_model_parallel(2)
    random.model_parallel_cuda_manual_seed(SEED)
    runs = {"theirs": train()}

    random._CUDA_RNG_STATE_TRACKER = rng.get_cuda_rng_tracker()
    rng.initialize_model_parallel(2)

    def ours(graph_safe=False, **recomputation):
        rng.model_parallel_cuda_manual_seed(SEED, False, False, graph_safe, force_reset_rng=True)
        return train(**recomputation)

    selective = {"recompute_granularity": "selective", "recompute_modules": ["core_attn"]}
    runs |= {"ours": ours(), "their checkpoint": ours(**selective)}
    tensor_parallel.checkpoint = rng.checkpoint
    tensor_parallel.CheckpointWithoutOutput = rng.CheckpointWithoutOutput
    selective["recompute_modules"] += ["layernorm"]
    return runs | {"our checkpoints": ours(**selective), "graph-safe": ours(True, **selective)}


def call(scenario, rank, folder):
    return scenario(rank, folder)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pytest.importorskip("megatron", reason="megatron-core is not installed")
    folder = tmp_path_factory.mktemp("ranks")
    return run_scenarios([on_each_tracker], 2, folder, call)(on_each_tracker)


@pytest.mark.parametrize("run", ["ours", "their checkpoint", "our checkpoints", "graph-safe"])
def test_the_layer_gives_the_bits_of_megatrons_own_tracker(ranks, run):
    for runs in ranks:
        torch.testing.assert_close(runs[run], runs["theirs"], rtol=0, atol=0)


def test_ranks_draw_their_own_shards_and_agree_on_the_output(ranks):
    first, second = (runs["ours"] for runs in ranks)
    name = "self_attention.linear_qkv.weight"
    assert not torch.equal(first["weights"][name], second["weights"][name])
    assert torch.equal(first["outputs"][0], second["outputs"][0])
    assert not torch.equal(*first["outputs"])
