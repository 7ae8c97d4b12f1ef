"""meta-init with FSDP2 and DTensor on real gloo processes. Every match is bitwise."""

import gc

import pytest
import torch
import torch.distributed as dist
import transformers
from ranks import mesh_of, run_scenarios
from safetensors.torch import save_model
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from fewbits.meta_init import init_meta_context, is_on_meta_device, materialize_module

RANKS = 2


class Net(nn.Module):
    """Its sizes do not divide by the ranks, and one rank gets nothing of ``gain``."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(11, 6)
        self.blocks = nn.Sequential(nn.Linear(6, 7), nn.Linear(7, 6))
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.gain = nn.Parameter(torch.rand(1))
        self.register_buffer("shift", torch.rand(6), persistent=False)

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens) + self.shift)) * self.gain


def deferred():
    with init_meta_context():
        return Net()


def sharded(model, mesh):
    for part in *model.blocks, model:
        fully_shard(part, mesh=mesh)
    return model


def assert_holds_slices(model, whole):
    assert not is_on_meta_device(model)
    assert model.head.weight is model.embedding.weight
    for (name, part), full in zip(model.named_parameters(), whole.parameters(), strict=True):
        rows = -(-len(full) // RANKS)
        assert type(part) is DTensor, name
        assert part.requires_grad, name
        assert torch.equal(part.to_local(), full[dist.get_rank() * rows :][:rows]), name
        assert part.to_local().untyped_storage().nbytes() <= rows * full[0].nbytes, name


def assert_trains_alike(*models):
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            model(torch.arange(3) + dist.get_rank()).square().mean().backward()
            optimizer.step()
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        assert torch.equal(ours.to_local(), theirs.to_local())


def fully_shard_then_materialize(mesh, folder):
    model = sharded(deferred(), mesh)
    assert is_on_meta_device(model)
    assert_holds_slices(materialize_module(model), Net())
    assert_trains_alike(model, sharded(Net(), mesh))


def fully_shard_inside_the_context(mesh, folder):
    with init_meta_context():
        model = sharded(Net(), mesh)
    assert_holds_slices(materialize_module(model), Net())
    assert_trains_alike(model, sharded(Net(), mesh))


def one_block_at_a_time(mesh, folder):
    model = sharded(deferred(), mesh)
    materialize_module(model.blocks[1])
    assert is_on_meta_device(model.blocks[0])
    assert_holds_slices(materialize_module(model), Net())


def a_cast_after_sharding(mesh, folder):
    model = sharded(deferred(), mesh).double()
    assert_holds_slices(materialize_module(model), Net().double())
    assert_trains_alike(model, sharded(Net().double(), mesh))


def a_checkpoint(mesh, folder):
    model = materialize_module(sharded(deferred(), mesh), checkpoint=folder / "net.safetensors")
    assert_holds_slices(model, Net(seed=1))


def mixtral():
    torch.manual_seed(1)
    sizes = {"hidden_size": 16, "intermediate_size": 6, "num_hidden_layers": 1, "vocab_size": 11}
    config = transformers.MixtralConfig(num_attention_heads=8, num_local_experts=3, **sizes)
    return transformers.MixtralModel(config)


def a_checkpoint_that_transformers_converts(mesh, folder):
    with init_meta_context():
        model = mixtral().apply(lambda module: [p.detach().zero_() for p in module.parameters()])
    fully_shard(model.layers[0], mesh=mesh)
    kind = type(fully_shard(model, mesh=mesh))
    assert type(materialize_module(model, checkpoint=folder / "mixtral")) is kind
    for part, full in zip(model.parameters(), mixtral().parameters(), strict=True):
        assert torch.equal(part.full_tensor(), full)


def ddp_is_refused_even_when_the_heap_is_frozen(mesh, folder):
    wrapper = nn.parallel.DistributedDataParallel(deferred())
    gc.freeze()
    with pytest.raises(RuntimeError, match="DistributedDataParallel holds"):
        materialize_module(wrapper.module)


def a_transform_that_shards(mesh, folder):
    def shard(name, tensor):
        return distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)

    model = deferred()
    materialize_module(model.head, transform=shard)
    assert_holds_slices(materialize_module(model, transform=shard), Net())


def tensor_parallelism(mesh, folder):
    model = deferred()
    parallelize_module(model.blocks[1], mesh, ColwiseParallel())
    weight = materialize_module(model).blocks[1].weight
    assert torch.equal(weight.full_tensor(), Net().blocks[1].weight)


def a_broadcast_in_a_constructor(mesh, folder):
    with init_meta_context():
        model = Net(seed=dist.get_rank())
        dist.broadcast(model.gain.data, src=1)
    assert torch.equal(materialize_module(model).gain, Net(seed=1).gain)


SCENARIOS = [
    fully_shard_then_materialize,
    fully_shard_inside_the_context,
    one_block_at_a_time,
    a_cast_after_sharding,
    a_checkpoint,
    a_checkpoint_that_transformers_converts,
    ddp_is_refused_even_when_the_heap_is_frozen,
    a_transform_that_shards,
    tensor_parallelism,
    a_broadcast_in_a_constructor,
]


def call(scenario, rank, folder):
    return scenario(mesh_of(RANKS), folder)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    save_model(Net(seed=1), folder / "net.safetensors")
    mixtral().save_pretrained(folder / "mixtral")
    return run_scenarios(SCENARIOS, RANKS, folder, call)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_each_rank_matches_one_process_bitwise(results, scenario):
    assert len(results(scenario)) == RANKS
