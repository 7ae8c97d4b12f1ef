"""rng-tracker on eight gloo processes, against one process.

The ranks start once and run every scenario. A scenario asserts what one rank can see, and returns
what must be compared across ranks.
"""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from ranks import mesh_of, run_scenarios
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.multiprocessing.reductions import StorageWeakRef

import fewbits.rng_tracker as rng
from fewbits.meta_init import init_meta_context, materialize_module

RANKS, SEED, KEY = 8, 1234, rng.key(1234, "w")
VOCABULARY, WIDTH, HEAD, BATCH, LENGTH, STEPS = 21, 16, 4, 8, 5, 3
assert_bitwise = partial(torch.testing.assert_close, rtol=0, atol=0)


def peers(*axes):
    groups = (getattr(rng, f"get_{axis}_parallel_group")() for axis in axes)
    return [dist.get_process_group_ranks(group) for group in groups]


def team_of(teams):
    return next(team for team in teams if dist.get_rank() in team)


def assert_seeds(model_parallel, expert):
    rng.model_parallel_cuda_manual_seed(SEED)
    seeds = {"data": SEED, "model": model_parallel, "expert": expert}
    assert_bitwise(
        rng.get_cuda_rng_tracker().get_states(),
        {
            f"{k}-parallel-rng": torch.Generator().manual_seed(v).get_state()
            for k, v in seeds.items()
        },
    )


def megatrons_groups_and_seeds(rank, folder):
    rng.initialize_model_parallel(2, 2)
    assert peers("tensor_model", "data", "pipeline_model") == [
        team_of([[0, 1], [2, 3], [4, 5], [6, 7]]),
        team_of([[0, 2], [1, 3], [4, 6], [5, 7]]),
        team_of([[0, 4], [1, 5], [2, 6], [3, 7]]),
    ]
    rng.destroy_model_parallel()

    rng.initialize_model_parallel(4, 2)
    assert rng.get_tensor_model_parallel_rank() == rank % 4
    assert rng.get_pipeline_model_parallel_rank() == rank // 4
    assert rng.get_tensor_model_parallel_world_size() == 4
    assert rng.get_pipeline_model_parallel_world_size() == 2
    assert_seeds(SEED + 2718 + rank % 4, SEED + 1024 + rank % 4)
    assert (rng.is_pipeline_first_stage(), rng.is_pipeline_last_stage()) == (rank < 4, rank >= 4)
    rng.destroy_model_parallel()

    rng.initialize_model_parallel(2, context_parallel_size=2)
    assert rng.get_context_parallel_rank() == rank // 2 % 2
    assert rng.get_context_parallel_world_size() == rng.get_data_parallel_world_size() == 2
    both = rng.get_data_parallel_group(with_context_parallel=True)
    assert dist.get_process_group_ranks(both) == team_of([[0, 2, 4, 6], [1, 3, 5, 7]])
    assert rng.get_data_parallel_rank(with_context_parallel=True) == rank // 2
    assert rng.get_data_parallel_world_size(with_context_parallel=True) == 4
    rng.destroy_model_parallel()

    rng.initialize_model_parallel()
    assert (rng.get_data_parallel_rank(), rng.get_data_parallel_world_size()) == (rank, 8)
    rng.destroy_model_parallel()

    experts = {"expert_model_parallel_size": 4, "expert_tensor_parallel_size": 2}
    rng.initialize_model_parallel(4, context_parallel_size=2, **experts)
    assert peers("context", "expert_model", "expert_tensor") == [
        [rank % 4, rank % 4 + 4],
        team_of([[0, 2, 4, 6], [1, 3, 5, 7]]),
        team_of([[0, 1], [2, 3], [4, 5], [6, 7]]),
    ]
    assert_seeds(SEED + 2718 + rank % 4, SEED + 1024 + 100 * (rank // 2) + rank % 2)


def own_meshes_and_bad_sizes(rank, folder):
    for sizes in {"tensor_model_parallel_size": 3}, {"expert_model_parallel_size": 16}:
        with pytest.raises(ValueError, match="world size, 8, is not divisible"):
            rng.initialize_model_parallel(**sizes)
    with pytest.raises(RuntimeError, match="call initialize_model_parallel first"):
        rng.model_parallel_cuda_manual_seed(SEED)
    with pytest.raises(ValueError, match="dimensions named from"):
        rng.initialize_model_parallel(mesh=init_device_mesh("cpu", (8,), mesh_dim_names=("model",)))
    mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("tp", "dp_replicate", "dp_shard"))
    with pytest.raises(ValueError, match="must hold all 8 ranks"):
        rng.initialize_model_parallel(mesh=mesh["tp"])
    assert rng.initialize_model_parallel(mesh=mesh) is mesh
    assert rng.get_tensor_model_parallel_group() is mesh.get_group("tp")
    assert peers("data", "pipeline_model") == [team_of([[0, 1, 2, 3], [4, 5, 6, 7]]), [rank]]
    assert_seeds(SEED + 2718 + rank // 4, SEED + 1024 + rank // 4)


def distributed_activations_give_the_plain_gradients_bitwise(rank, folder):
    def layer(x, weight):
        with rng.get_cuda_rng_tracker().fork():
            return F.dropout(x * weight, 0.3).sin()

    cases = [(2, (3, 5), torch.float32), (4, (3,), torch.bfloat16), (4, (), torch.float32)]
    for tp, shape, dtype in [*cases, (2, (4, 4), torch.float16), (2, (0, 2), torch.float32)]:
        rng.initialize_model_parallel(tp, 2)
        gradients = []
        for distributed in False, True:
            rng.model_parallel_cuda_manual_seed(SEED)
            leaf, weight = (torch.randn(shape, dtype=dtype, requires_grad=True) for _ in range(2))
            x = leaf * 2
            whole, memory = x.detach().flatten().clone(), StorageWeakRef(x.untyped_storage())
            y = rng.checkpoint(layer, True, x, weight) if distributed else layer(x, weight)
            if distributed:
                share = -(-len(whole) // tp)
                assert_bitwise(x.detach(), whole[rank % tp * share :][:share])
                assert x.untyped_storage().nbytes() == x.nbytes
                assert memory.expired()
            for _ in range(2):
                y.sum().backward(retain_graph=True)
            gradients.append([leaf.grad, weight.grad])
        assert_bitwise(*gradients)
        rng.destroy_model_parallel()

    rng.initialize_model_parallel(2, 2)
    y = rng.checkpoint(torch.sin, True, torch.full((4,), float(rank), requires_grad=True))
    with pytest.raises(RuntimeError, match="differs between the tensor-parallel ranks"):
        y.sum().backward()


def draw():
    with rng.get_cuda_rng_tracker().fork():
        inside = torch.randn(3)
    return torch.cat([inside, torch.randn(3)])


def saved_streams_resume_bitwise_under_their_layout_only(rank, folder):
    tracker = rng.get_cuda_rng_tracker()
    rng.initialize_model_parallel(4, 2)
    rng.model_parallel_cuda_manual_seed(SEED)
    for _ in range(rank):
        draw()
    dcp.save({"rng": tracker}, checkpoint_id=folder / "eight")
    torch.save(tracker.state_dict(), folder / f"tracker-{rank}")
    expected = draw()
    dist.barrier()

    def from_file(rank):
        tracker.load_state_dict(torch.load(folder / f"tracker-{rank}", weights_only=True))

    from_dcp = partial(dcp.load, {"rng": tracker}, checkpoint_id=folder / "eight")
    for load in from_dcp, partial(from_file, rank):
        tracker.reset()
        load()
        assert_bitwise(draw(), expected)
    with pytest.raises(ValueError, match=r"was saved by .* keys"):
        from_file(rank ^ 1)
    rng.destroy_model_parallel()
    rng.initialize_model_parallel(2, 2)
    for load in from_dcp, partial(from_file, rank):
        with pytest.raises(ValueError, match=r"tp rank . of 4.*tp rank . of 2.* keys"):
            load()
    with pytest.raises(dcp.CheckpointException, match="keys work under any"):
        dcp.load({"rng": tracker}, checkpoint_id=folder / "one")
    return expected.tolist()


def dtensors_hold_the_single_process_values_bitwise(rank, folder):
    grid = init_device_mesh("cpu", (2, 4), mesh_dim_names=("dp", "tp"))
    choices = [Shard(0), Shard(-1), Replicate()]
    layouts = [(grid["tp"], [one]) for one in choices]
    layouts += [(grid, pair) for pair in itertools.product(choices, repeat=2)]
    dtypes = itertools.cycle([torch.float32, torch.bfloat16, torch.float16])
    cases = [*itertools.product(layouts, [(7, 16), (3, 2, 5)]), ((grid, [Replicate()] * 2), ())]
    cases += [(layouts[0], (8, 16)), (layouts[3], (5,))]
    for ((mesh, placements), shape), dtype in zip(cases, dtypes, strict=False):
        # With no source rank, torch cuts each rank's own copy and nothing is sent.
        cut = partial(
            distribute_tensor, device_mesh=mesh, placements=placements, src_data_rank=None
        )
        for fill in rng.uniform_, rng.normal_, rng.trunc_normal_:
            whole = fill(torch.empty(shape, dtype=dtype), KEY)
            ours = fill(nn.Parameter(cut(torch.zeros_like(whole))), KEY)
            assert_bitwise(ours.to_local(), cut(whole).to_local())
        for rows in None, torch.arange(whole.shape[:-1].numel()).view(shape[:-1]) * 3 + 1:
            drop = partial(rng.dropout, p=0.4, key=KEY, rows=rows, col_offset=3)
            y = drop(ours)
            assert (y.shape, y.placements) == (ours.shape, ours.placements)
            assert_bitwise(y.to_local(), cut(drop(whole)).to_local())
            (gradient,) = torch.autograd.grad(y, ours, cut(whole))
            assert_bitwise(gradient.to_local(), y.to_local())

    # A strided shard alone is two separate runs of rows or of columns.
    whole, mine = rng.normal_(torch.empty(8, 8), KEY), torch.tensor([0, 1, 4, 5]) + rank // 4 * 2
    for dim in 0, 1:
        local, strided = whole.index_select(dim, mine), [_StridedShard(dim, split_factor=2)]
        ours = rng.normal_(
            DTensor.from_local(
                torch.zeros_like(local),
                grid["dp"],
                strided,
                shape=whole.shape,
                stride=whole.stride(),
            ),
            KEY,
        )
        assert_bitwise(ours.to_local(), local)
        dropped = rng.dropout(whole, 0.5, KEY).index_select(dim, mine)
        assert_bitwise(rng.dropout(ours, 0.5, KEY).to_local(), dropped)

    # Each rank's gradient is only a term of the sum here.
    x = distribute_tensor(torch.ones(4, 8), grid["tp"], [Replicate()]).requires_grad_()
    rng.dropout(x, 0.5, KEY).to_local(grad_placements=[Partial()]).sum().backward()
    assert_bitwise(x.grad.full_tensor(), 4 * rng.dropout(torch.ones(4, 8), 0.5, KEY))

    with pytest.raises(ValueError, match="Redistribute"):
        rng.normal_(DTensor.from_local(torch.ones(2), grid["tp"], [Partial()]), KEY)
    lopsided = DTensor.from_local(torch.ones(5), grid["tp"], [Shard(0)], shape=(8,), stride=(1,))
    with pytest.raises(ValueError, match="gives this rank"):
        rng.normal_(lopsided, KEY)
    few = rng.normal_(distribute_tensor(torch.ones(4), DeviceMesh("cpu", [0, 1]), [Shard(0)]), KEY)
    assert_bitwise(few.to_local(), rng.normal_(torch.empty(4), KEY)[2 * rank : 2 * rank + 2])


def dtensor_dropout_compiles_whole(rank, folder):
    mesh = init_device_mesh("cpu", (2, 4), mesh_dim_names=("dp", "tp"))
    if rank == RANKS - 1:  # One rank is enough, and compiling is slow.
        cut = partial(distribute_tensor, device_mesh=mesh, src_data_rank=None)
        x = cut(torch.ones(7, 16), placements=[Shard(0), Shard(1)])
        compiled = torch.compile(
            lambda x, k: rng.dropout(x, 0.5, k), fullgraph=True, backend="eager"
        )
        for step in range(3):
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                y = compiled(x, rng.key(SEED, "drop", step))
            whole = rng.dropout(torch.ones(7, 16), 0.5, rng.key(SEED, "drop", step))
            assert_bitwise(y.to_local(), whole[4:, 12:])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.drop_scores, self.drop_hidden, self.drop = (nn.Dropout(0.2) for _ in range(3))

    def forward(self, x):
        h = self.norm1(x)
        q, k, v = (f(h).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        scores = self.drop_scores((q @ k.mT).softmax(-1))
        x = x + self.drop(self.out((scores @ v).transpose(1, 2).flatten(2)))
        return x + self.drop(self.down(self.drop_hidden(F.gelu(self.up(self.norm2(x))))))


def transformer():
    with torch.device("meta"):
        embedding = nn.Embedding(VOCABULARY, WIDTH, padding_idx=10)
        return nn.Sequential(embedding, Block(), Block(), nn.Linear(WIDTH, VOCABULARY))


def init(module):
    if isinstance(module, Block):
        nn.init.trunc_normal_(module.up.weight, std=0.2, a=-0.3, b=0.3)
        module.down.weight.mul_(0.5)
        module.v.weight[:3].normal_()  # This one cannot be deferred to the shards.


def split_tensors(model, mesh):
    plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
    plan |= {name: RowwiseParallel() for name in ("out", "down")}
    for block in model:
        if isinstance(block, Block):
            parallelize_module(block, mesh, plan)
    rank = mesh.get_local_rank()
    return {"*.drop": {}, "*.drop_scores": {1: rank}, "*.drop_hidden": {-1: rank}}


def loss_of(logits, tokens):
    return F.cross_entropy(logits.flatten(0, 1), tokens.roll(1, 1).flatten())


def whole_batch(model, step, samples, tokens, excess=1):
    with rng.dropout_step(step, samples):
        loss = loss_of(model(tokens[samples]), tokens[samples])
    (loss / excess).backward()
    return loss.item()


def train(model, samples, *, run=whole_batch, wrap=None, sharded=None):
    rng.init_model(model.to_empty(device="cpu"), SEED, init=init)
    assert rng.key_dropout(model, SEED, sharded=sharded) == {}
    weights = {
        name: (p.full_tensor() if isinstance(p, DTensor) else p).detach().clone()
        for name, p in model.named_parameters()
    }
    masks, losses = [], []

    def record(name, module, inputs, output):
        if torch._C._current_graph_task_id() == -1:
            masks.append((name, output != 0))

    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout):
            module.register_forward_hook(partial(record, name))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, foreach=False)
    model = wrap(model) if wrap else model
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH), generator=torch.Generator().manual_seed(0))
    for step in range(STEPS):
        losses.append(run(model, step, samples, tokens))
        optimizer.step()
        optimizer.zero_grad()
    return {"weights": weights, "masks": masks, "losses": losses, "samples": samples}


def dp_8(rank, folder):
    return train(transformer(), [rank], wrap=nn.parallel.DistributedDataParallel)


def averaged_by_fsdp(mesh):
    """Over gloo, torch 2.7's FSDP2 sums the gradients that it should average. Undoes that."""
    probe = fully_shard(nn.Linear(1, RANKS), mesh=mesh)
    probe(torch.ones(1)).sum().backward()
    return partial(whole_batch, excess=probe.bias.grad.to_local()[0].item())


def fsdp2(rank, folder):
    model, mesh = transformer(), init_device_mesh("cpu", (RANKS,))
    for module in model[1], model[2], model:
        fully_shard(module, mesh=mesh)
    return train(model, [rank], run=averaged_by_fsdp(mesh))


def fsdp2_over_tp_2(rank, folder):
    model, mesh = transformer(), init_device_mesh("cpu", (4, 2), mesh_dim_names=("dp", "tp"))
    sharded = split_tensors(model, mesh["tp"])
    fully_shard(model, mesh=mesh["dp"])
    samples = [rank // 2, rank // 2 + 4]
    return train(model, samples, run=averaged_by_fsdp(mesh["dp"]), sharded=sharded)


def tp_2_dp_2_pp_2(rank, folder):
    mesh = rng.initialize_model_parallel(2, 2)
    first = rng.get_pipeline_model_parallel_rank() == 0
    stage = transformer()[:2] if first else transformer()[2:]
    sharded = split_tensors(stage, mesh["tp"])

    def pipeline(stage, step, samples, tokens):
        """Both microbatches go forward before either goes back, and each is recomputed."""
        passes = []
        for sample in samples[:2], samples[2:]:
            x = tokens[sample] if first else torch.empty(2, LENGTH, WIDTH)
            if not first:
                dist.recv(x, rank - 4)
                x.requires_grad_()
            with rng.dropout_step(step, sample):
                y = rng.checkpoint(stage, not first, x)
            if first:
                dist.send(y.detach(), rank + 4)
            passes.append((x, y if first else loss_of(y, tokens[sample]) / 2))
        for x, y in passes:
            if first:
                dist.recv(gradient := torch.empty_like(y), rank + 4)
                y.backward(gradient)
            else:
                y.backward()
                dist.send(x.grad, rank - 4)
        for p in stage.parameters():
            local = p.grad.to_local() if isinstance(p, DTensor) else p.grad
            dist.all_reduce(local.div_(2), group=rng.get_data_parallel_group())
        return None if first else sum(loss.item() for _, loss in passes)

    samples = [4 * rng.get_data_parallel_rank() + index for index in range(4)]
    return train(stage, samples, run=pipeline, sharded=sharded)


def undeclared_shards_are_an_error_not_a_repeated_mask(rank, folder):
    mesh = init_device_mesh("cpu", (4, 2), mesh_dim_names=("dp", "tp"))
    for with_fsdp in False, True:
        model = nn.Sequential(Block())
        rng.key_dropout(model, SEED)
        split_tensors(model, mesh["tp"])
        if with_fsdp:
            fully_shard(model, mesh=mesh["dp"])
        with pytest.raises(ValueError, match="whether it is a shard"), rng.dropout_step(0, [0]):
            model(torch.ones(1, LENGTH, WIDTH))
    rng.initialize_model_parallel(2, 2)  # Shards that were cut by hand leave no other sign.
    rng.key_dropout(module := nn.Dropout(), SEED)
    with pytest.raises(ValueError, match="whether it is a shard"), rng.dropout_step(0, [0]):
        module(torch.ones(1, WIDTH))


def a_deferred_model_draws_only_its_own_shards_bitwise(rank, folder):
    def build():
        return nn.Sequential(nn.Embedding(24, WIDTH, padding_idx=10), Block())

    mesh, expected = mesh_of(4, 2), rng.init_model(build(), SEED, init=init)
    with init_meta_context():
        model = build()
        for weight in model.parameters():  # Computing the constructor's values would raise.
            zeros = torch.zeros(weight.shape, dtype=torch.int64)
            weight.detach().add_(zeros // zeros)
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    parallelize_module(model[1], mesh["tp"], plan, src_data_rank=None)
    fully_shard(model, mesh=mesh["dp"])
    materialize_module(rng.init_model(model, SEED, init=init))
    assert_bitwise([p.full_tensor() for p in model.parameters()], list(expected.parameters()))


def dropout_modules_take_dtensors(rank, folder):
    mesh = init_device_mesh("cpu", (2, 4), mesh_dim_names=("dp", "tp"))
    rng.key_dropout(module := nn.Dropout(0.5), SEED)
    x, outputs = torch.ones(3, 7, 10), []
    for each in x, *(distribute_tensor(x, mesh, [Shard(0), Shard(dim)]) for dim in (1, 2)):
        with rng.dropout_step(0, [9, 2, 5]):
            outputs.append(module(each))
    assert_bitwise([y.full_tensor() for y in outputs[1:]], outputs[:1] * 2)


CHECKS = [
    megatrons_groups_and_seeds,
    own_meshes_and_bad_sizes,
    distributed_activations_give_the_plain_gradients_bitwise,
    saved_streams_resume_bitwise_under_their_layout_only,
    dtensors_hold_the_single_process_values_bitwise,
    dtensor_dropout_compiles_whole,
    dropout_modules_take_dtensors,
    a_deferred_model_draws_only_its_own_shards_bitwise,
    undeclared_shards_are_an_error_not_a_repeated_mask,
]
LAYOUTS = [dp_8, tp_2_dp_2_pp_2, fsdp2, fsdp2_over_tp_2]


def call(scenario, rank, folder):
    rng.destroy_model_parallel()
    torch.manual_seed(rank)
    return scenario(rank, folder)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    dcp.save({"rng": rng.RNGStatesTracker("cpu")}, checkpoint_id=folder / "one", no_dist=True)
    return run_scenarios(CHECKS + LAYOUTS, RANKS, folder, call)


@pytest.fixture(scope="module")
def single():
    return train(transformer(), list(range(BATCH)))


@pytest.mark.parametrize("scenario", CHECKS)
def test_on_every_rank(results, scenario):
    assert len(results(scenario)) == RANKS


def test_each_rank_resumes_a_stream_of_its_own(results):
    draws = results(saved_streams_resume_bitwise_under_their_layout_only)
    assert len({tuple(numbers) for numbers in draws}) == RANKS


@pytest.mark.parametrize("layout", LAYOUTS)
def test_initial_weights_are_the_single_processs_bitwise(results, single, layout):
    for rank in results(layout):
        assert_bitwise(rank["weights"], {name: single["weights"][name] for name in rank["weights"]})
    assert {name for rank in results(layout) for name in rank["weights"]} == set(single["weights"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_masks_are_the_single_processs_bitwise(results, single, layout):
    for rank, result in enumerate(results(layout)):
        names = {name for name, _ in result["masks"]}
        expected = [(name, mask) for name, mask in single["masks"] if name in names]
        assert len(expected) == STEPS * (4 if layout is tp_2_dp_2_pp_2 else 8)
        size, per_step = len(result["masks"][0][1]), len(expected) // STEPS
        batches = torch.tensor(result["samples"]).split(size)
        order = itertools.product(range(STEPS), batches, range(per_step))
        for (name, mask), (step, samples, call) in zip(result["masks"], order, strict=True):
            expected_name, whole = expected[step * per_step + call]
            part = whole[samples]
            if layout in (tp_2_dp_2_pp_2, fsdp2_over_tp_2) and not name.endswith(".drop"):
                part = part.chunk(2, 1 if name.endswith("scores") else -1)[rank % 2]
            assert name == expected_name
            assert torch.equal(mask, part)
            assert not whole.all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_losses_are_the_single_processs_within_rounding(results, single, layout):
    curves = [rank["losses"] for rank in results(layout) if None not in rank["losses"]]
    expected = torch.tensor(single["losses"])
    torch.testing.assert_close(torch.tensor(curves).mean(0), expected, rtol=2e-6, atol=0)
    assert expected[-1] < expected[0]
