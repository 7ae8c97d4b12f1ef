"""scaling-meta on four processes, against one. The ranks start once and run every scenario."""

import contextlib
import itertools
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import mesh_of, run_scenarios
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fewbits.scaling_meta import (
    AdamW,
    clip_grad_norm_,
    convert,
    fp8_allreduce_hook,
    initialize,
    model_state,
    msamp,
    revert,
)

RANKS = 4
assert_bitwise = partial(torch.testing.assert_close, rtol=0, atol=0)


class Traffic(TorchDispatchMode):
    """The name of each collective, and the bytes of its largest tensor."""

    def __enter__(self):
        self.calls = []
        return super().__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if func.namespace == "c10d":
            sizes = [t.nbytes for t in tree_leaves(args) if isinstance(t, torch.Tensor)]
            self.calls.append((func.__name__, max(sizes)))
        return func(*args, **(kwargs or {}))


def whole(tree):
    return tree_map_only(DTensor, lambda t: t.full_tensor(), tree)


def mlp(hidden=512):
    """Small integers make every sum exact, so that its order cannot change a code."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, hidden), nn.ReLU(), nn.Linear(hidden, 32))
    for param in model.parameters():
        param.data = torch.randint(-2, 3, param.shape).float()
    return model


def batch(seed):
    torch.manual_seed(seed)
    return torch.randint(-3, 4, (2, 128, 32)).float()


def train(model, optimizer, steps, replica):
    for step in steps:
        optimizer.zero_grad()
        x, grad = batch(step * RANKS + replica) * 2.0 ** (replica - step)
        (model(x).float() * grad).sum().backward()
        optimizer.step()
    return model


def scales_of(model):
    return {name: t for name, t in model.state_dict().items() if "scaling_" in name}


def assert_same_on_every_rank(tensors):
    flat = torch.cat([t.flatten().float() for t in tensors])
    dist.broadcast(first := flat.clone(), 0)
    assert_bitwise(flat, first, equal_nan=True)


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def hooked(layer):
    model = DistributedDataParallel(layer)
    model.register_comm_hook(None, fp8_allreduce_hook)
    return model


def the_hook_averages_ones_exactly_in_a_quarter_of_the_bytes(folder):
    model = hooked(nn.Linear(511, 128))
    loss = model(torch.ones(1, 511)).sum()
    with Traffic() as traffic:
        loss.backward()
    assert all((param.grad == 1).all() for param in model.parameters())
    # A ring all-reduce sends the bucket twice, less a rank's own share. So do these two.
    assert [size for _, size in traffic.calls] == [65536 * 129 // 128, 65536 * 129 // 128 // RANKS]


def the_hook_rounds_twice_and_gives_every_rank_the_same(folder):
    torch.manual_seed(0)
    grads, model = torch.randn(RANKS, 777) * 1e-20, hooked(nn.Linear(777, 1, bias=False))
    model(grads[dist.get_rank()]).backward()
    grad = model.module.weight.grad[0]
    assert ((grad - grads.mean(0)).abs() <= grads.abs().mean(0) / 8 + 1e-24).all()
    assert_same_on_every_rank([grad])


def the_hook_keeps_a_small_gradient_beside_a_large_one(folder):
    model = hooked(nn.Linear(3, 1))
    for _ in range(2):  # DDP orders its buckets anew after the first pass
        model.zero_grad()
        model(torch.full((3,), 2.0**-40)).backward()
        assert [p.grad.unique().tolist() for p in model.parameters()] == [[2.0**-40], [1]]


def a_nan_on_one_rank_makes_every_rank_skip_the_step(folder):
    model = DistributedDataParallel(mlp())
    model, optimizer = initialize(model, torch.optim.AdamW(model.parameters()), "O2")
    scaler, (x, grad) = torch.amp.GradScaler("cpu"), batch(0)
    if dist.get_rank() == 2:
        grad[5, 5] = math.nan
    scaler.scale((model(x) * grad).sum()).backward()
    scaler.step(optimizer)
    assert not optimizer.state
    assert model.module[2].scaling_metas["ograd"].amax_counter == 0
    assert model.module[2].scaling_metas["input"].amax_counter == 1


def ddp_keeps_replicas_equal_with_one_all_reduce_for_the_scales(folder):
    model = DistributedDataParallel(convert(mlp(), "delayed"))
    optimizer = AdamW(model.parameters())
    train(model, optimizer, range(2), dist.get_rank())
    with Traffic() as traffic:
        train(model, optimizer, [2], dist.get_rank())
    assert [name for name, _ in traffic.calls] == ["allreduce_.default"] * 2
    assert traffic.calls[1][1] == 2 * 4 * 4
    assert model.module[0].scaling_metas["input"].amax[:3].tolist() == [6, 12, 24]
    assert_same_on_every_rank(model.state_dict().values())


def ranks_that_hold_other_layers_do_not_wait_for_each_other(folder):
    model = convert(mlp(), "delayed")
    with Traffic() as traffic:
        train(model, AdamW(model.parameters()), range(dist.get_rank()), 0)
    assert not traffic.calls
    convert(model, "delayed", window_size=2, group=dist.group.WORLD)
    model_state.register_scaling_metas(model)
    train(model, AdamW(model.parameters()), [0], dist.get_rank())
    assert model[0].scaling_metas["input"].amax[0] == 24


def tensor_parallelism_gives_one_processs_outputs_gradients_and_scales_bitwise(folder):
    mesh = mesh_of(RANKS)
    recipes = "delayed", "current", "rowwise", "block", "mxfp8"
    for recipe, converted_first in zip(recipes, itertools.cycle([True, False]), strict=False):
        results = []
        for shard in lambda model: model, partial(tensor_parallel, mesh=mesh):
            model = (
                shard(convert(mlp(), recipe)) if converted_first else convert(shard(mlp()), recipe)
            )
            for step in range(2):
                x, grad = batch(step)
                (out := model(x.requires_grad_())).backward(grad)
            grads = whole([param.grad.clone() for param in model.parameters()])
            norm = whole(clip_grad_norm_(model.parameters(), 1.0))
            results.append(([out + 0, x.grad, grads, scales_of(model)], norm))
        assert_bitwise(results[1][0], results[0][0])
        torch.testing.assert_close(results[1][1], results[0][1], rtol=1e-4, atol=0)


def tensor_parallel_fp4_is_one_processs_up_to_the_order_of_sums(folder):
    """One layer at a time, since a sum in another order could change the next layer's codes."""
    mesh = mesh_of(RANKS)
    torch.manual_seed(0)
    x, grad = torch.randn(2, 128, 128) * torch.randn(2, 128, 128).exp()
    layouts = (Shard(0), Replicate()), (Shard(1), Shard(1)), (Replicate(), Shard(0))
    for recipe, (held, given) in itertools.product(["nvfp4", "mxfp4"], layouts):
        layers = [convert(nn.Linear(128, 128, bias=False), recipe) for _ in range(2)]
        layers[1].weight = nn.Parameter(distribute_tensor(layers[0].weight.data, mesh, [held]))
        results = []
        for layer, part in zip(
            layers, (x.clone(), distribute_tensor(x, mesh, [given])), strict=True
        ):
            (out := whole(layer(part.requires_grad_()))).backward(grad)
            results.append(whole([out, part.grad, layer.weight.grad]))
        torch.testing.assert_close(*results, rtol=1e-5, atol=1e-3)


def ddp_in_fp4_sends_only_gradients_and_counts_steps_alike_on_every_rank(folder):
    class OneOfTwo(nn.ModuleList):
        def forward(self, x):
            return self[dist.get_rank() % 2](x)

    model = convert(OneOfTwo([mlp(32), mlp(32)]), "nvfp4")
    ddp = DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = AdamW(model.parameters())
    with Traffic() as traffic:
        train(ddp, optimizer, range(2), dist.get_rank())
    assert {name for name, _ in traffic.calls} == {"allreduce_.default"}
    assert model[0][0].scaling_step == model[1][2].scaling_step == 2
    assert_same_on_every_rank(model.state_dict().values())


def a_shard_is_rounded_by_the_scale_of_the_whole(folder):
    """By its own scale, the small part would survive."""
    mesh, x = mesh_of(RANKS), torch.full((8, 8), 2.0**-20)
    x[0, 0] = 1
    for recipe, dim in itertools.product(["delayed", "current", "rowwise"], [0, 1]):
        single, sharded = (convert(nn.Linear(8, 8, bias=False), recipe) for _ in range(2))
        single.weight.data = torch.eye(8)
        sharded.weight = nn.Parameter(
            distribute_tensor(torch.eye(8), mesh, [Shard(1)] if dim else None)
        )
        out, expected = sharded(distribute_tensor(x, mesh, [Shard(dim)])).full_tensor(), single(x)
        (out + expected).backward(torch.eye(8))
        assert expected[0, 7] == 0
        assert_bitwise([out, whole(sharded.weight.grad)], [expected, single.weight.grad])


def ranks_with_no_rows_of_a_weight_keep_step(folder):
    for recipe in "delayed", "current", "nvfp4":
        results = []
        for mesh in None, mesh_of(RANKS):
            layer, (x, _) = convert(mlp(1)[0], recipe), batch(0)
            if mesh is not None:
                parallelize_module(layer, mesh, ColwiseParallel(use_local_output=False))
            whole(layer(x.requires_grad_())).sum().backward()
            results.append([x.grad, whole(layer.weight.grad), scales_of(layer)])
        assert_bitwise(*results)


def compiled_tensor_parallelism_is_eager_bitwise(folder):
    models = [tensor_parallel(convert(mlp(), "delayed"), mesh_of(RANKS)) for _ in range(2)]
    models[1].compile(fullgraph=True, backend="aot_eager")
    for model in models:
        train(model, AdamW(model.parameters()), range(2), 0)
    assert_bitwise(*(whole(model.state_dict()) for model in models))


def a_sharded_optimizer_step_is_one_processs_bitwise(folder):
    torch.manual_seed(0)
    values, results = torch.randn(4, 9, 5).bfloat16(), []
    for place in (
        torch.clone,
        partial(distribute_tensor, device_mesh=mesh_of(RANKS), placements=[Shard(0)]),
    ):
        optimizer = AdamW([param := nn.Parameter(place(values[0].clone()))])
        for grad in values[1:]:
            param.grad = place(grad)
            optimizer.step()
        results.append(whole([param.detach(), optimizer.state[param]]))
    assert_bitwise(*results)


def sharded_run(mesh, level="O2", recipe="delayed", hidden=510, **options):
    model = mlp(hidden)
    if mesh.ndim == 2:
        model, mesh = tensor_parallel(model, mesh["tp"]), mesh["dp"]
    for part in model[0], model:
        fully_shard(part, mesh=mesh, **options)
    return initialize(model, torch.optim.AdamW(model.parameters()), level, recipe=recipe)


def o3_gathers_a_quarter_of_the_bytes_and_trains_as_o2_bitwise(folder):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for mesh, options in (
        (mesh_of(RANKS), {}),
        (mesh_of(RANKS), {"mp_policy": policy}),
        (mesh_of(2, 2), {"hidden": 512}),
    ):
        states, gathered = [], []
        for level in "O2", "O3":
            model, optimizer = sharded_run(mesh, level, "current", **options)
            # A step of 1e-3 from zero would leave weights too small for any recipe to keep.
            optimizer.param_groups[0]["lr"] = 0.25
            with Traffic() as traffic:
                train(model, optimizer, range(2), mesh.get_local_rank(0))
            gathered.append(sum(size for name, size in traffic.calls if "allgather" in name))
            states.append(whole(model.state_dict()))
        assert_bitwise(*states)
        assert gathered[1] < gathered[0] * (0.6 if "mp_policy" in options else 0.32)
    with pytest.raises(ValueError, match="reshard_after_forward"):
        sharded_run(mesh_of(RANKS), "O3", reshard_after_forward=2)
    model.unshard()
    with pytest.raises(RuntimeError, match="Call reshard"):
        revert(model)
    model.reshard()
    plain, (x, _) = mlp(512), batch(0)
    plain.load_state_dict(whole(revert(model).state_dict()), strict=True)
    torch.testing.assert_close(model(x) + 0, plain(x), rtol=0, atol=1e-2)


def o3_on_one_fsdp_rank_trains_as_o2_bitwise(folder):
    runs = [sharded_run(mesh_of(1, RANKS), level, hidden=512) for level in ("O2", "O3")]
    assert_bitwise(*(whole(train(*run, range(2), 0).state_dict()) for run in runs))


def clipping_across_meshes_is_torchs_in_one_process(folder):
    grid, torch_clip = mesh_of(2, 2), torch.nn.utils.clip_grad_norm_
    layouts = [(grid, [Shard(0), Shard(1)]), (grid, [Replicate(), Shard(0)])]
    layouts += [(grid["dp"], [Shard(0)]), (grid["tp"], [Replicate()])]
    layouts += [(mesh_of(RANKS), [Shard(0)])]  # The last rank has none of its three rows.

    def with_gradients(grads):
        params = [nn.Parameter(torch.empty_like(grad)) for grad in grads]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.clone()
        return params

    def both_ways(values):
        *cut, term, plain = values
        spread = [distribute_tensor(x, *how) for x, how in zip(cut, layouts, strict=True)]
        spread += [DTensor.from_local(term / 2, grid["tp"], [Partial()]), plain]
        return with_gradients(spread), with_gradients(values)

    torch.manual_seed(0)
    values = torch.randn(len(layouts) + 2, 3, 6)
    for max_norm, order in (1, 2), (100, 2), (1, 1), (0.5, "inf"):
        ours, theirs = both_ways(values)
        norm = clip_grad_norm_(iter(ours), max_norm, order)
        torch.testing.assert_close(norm, torch_clip(theirs, max_norm, order))
        torch.testing.assert_close(whole([p.grad for p in ours]), [p.grad for p in theirs])
        assert_same_on_every_rank([norm])
    with pytest.raises(ValueError, match="norm_type must be above 0"):
        clip_grad_norm_(ours, 1, 0)
    values[0, 2, 5] = math.nan
    for order in 2, math.inf:
        with pytest.raises(RuntimeError, match="non-finite"):
            clip_grad_norm_(both_ways(values)[0], 1, order, error_if_nonfinite=True)


def a_distributed_checkpoint_resumes_bitwise_and_opens_on_other_layouts(folder, recipe="delayed"):
    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def restored(model, optimizer, **options):
        dcp.load(state := state_of(model, optimizer), checkpoint_id=folder / "dcp", **options)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        assert_bitwise(tensors_of(model, optimizer), saved)
        return model, optimizer

    def tensors_of(model, optimizer):
        state = state_of(model, optimizer)
        return tree_map_only(
            torch.Tensor, torch.clone, whole([state["model"], state["optimizer"]["state"]])
        )

    start = partial(sharded_run, recipe=recipe, hidden=512)
    rank, unbroken = dist.get_rank(), start(mesh_of(RANKS))
    train(*unbroken, range(2), rank)
    assert_same_on_every_rank(scales_of(unbroken[0]).values())
    dcp.save(state_of(*unbroken), checkpoint_id=folder / "dcp")
    saved = tensors_of(*unbroken)
    resumed = restored(*start(mesh_of(RANKS)))
    for run in unbroken, resumed:
        train(*run, range(2, 4), rank)
    assert_bitwise(tensors_of(*resumed), tensors_of(*unbroken))
    two_by_two = train(*restored(*start(mesh_of(2, 2))), [2], rank // 2)
    assert_same_on_every_rank(scales_of(two_by_two).values())
    restored(*initialize(mlp(), None, "O2", recipe=recipe), no_dist=True)


def a_distributed_checkpoint_of_fp4_does_the_same(folder):
    a_distributed_checkpoint_resumes_bitwise_and_opens_on_other_layouts(folder / "fp4", "nvfp4")


def msamps_order_of_calls_trains_as_ddp_with_the_hook_bitwise(folder):
    model, optimizer = msamp.initialize(mlp(), None, "O2")
    theirs = train(DistributedDataParallel(model), optimizer, range(2), dist.get_rank())
    ours = train(*initialize(DistributedDataParallel(mlp()), None, "O2"), range(2), dist.get_rank())
    assert_bitwise(theirs.state_dict(), ours.state_dict())


def msamp_without_ddp_shares_weights_gradients_and_scales(folder):
    rank, layer = dist.get_rank(), nn.Linear(2, 1, bias=False)
    nn.init.constant_(layer.weight, rank)
    layer = msamp.LinearReplacer.replace(layer, src_rank=2)
    layer(torch.full((1, 2), 1.0 + rank)).backward()
    msamp.LBAdamW(layer.parameters()).all_reduce_grads(layer)
    assert (layer.weight.tolist(), layer.weight.grad.tolist()) == ([[2, 2]], [[2.5, 2.5]])
    for sync in True, False:
        meta = msamp.ScalingMeta(msamp.Dtypes.kfloat8_e4m3)
        codes = msamp.TypeCast.cast_to_fp8(torch.tensor([2.0**rank]), meta, sync)
        assert meta.scale == (32 if sync else 256 / 2**rank)
        msamp.TensorDist.all_reduce_sum([tensor := msamp.ScalingTensor(codes, meta)])
        assert tensor.float() == 15


def scaling_parameters_stay_equal_under_ddp_and_by_hand_and_are_not_sharded(folder):
    rank, half = dist.get_rank(), msamp.Dtypes.kfloat16
    for options in None, {}, {"gradient_as_bucket_view": True}:
        layer = nn.Linear(2, 1, bias=False)
        nn.init.constant_(layer.weight, 1 + rank)
        model = layer = msamp.LinearReplacer.replace(layer, half, group=dist.group.WORLD)
        optimizer, weight = msamp.LBAdamW(layer.parameters(), 0.25, weight_decay=0), layer.weight
        if options is not None:
            weight.data.add_(rank)  # DDP's own broadcast must undo this
            model = DistributedDataParallel(layer, **options)
        with contextlib.nullcontext() if options is None else model.no_sync():
            model(torch.full((1, 2), 1.0 + rank)).backward()
        model(torch.full((1, 2), 1.0)).backward()
        optimizer.all_reduce_grads(model)
        optimizer.step()
        assert (weight.float().tolist(), weight.grad.float().tolist()) == (
            [[0.75] * 2],
            [[3.5] * 2],
        )
        assert_same_on_every_rank(scales_of(layer).values())
    layer = fully_shard(msamp.FP8Linear(2, 4, weight_qtype=half), mesh=mesh_of(RANKS))
    with pytest.raises(RuntimeError, match="no longer a ScalingParameter"):
        layer(torch.ones(1, 2))
    layer = msamp.FP8Linear(1, 1, weight_qtype=half)
    layer(torch.tensor([[1.0 + rank]])).backward()
    dist.all_reduce(layer.weight.grad)
    assert layer.weight.grad.float() == 10


def msamps_o1_shards_as_torchs_adamw_bitwise_and_scaled_moments_are_refused(folder):
    results = []
    for start in msamp.initialize, initialize:
        model, optimizer = start(fully_shard(mlp(), mesh=mesh_of(RANKS)))
        results.append(whole(train(model, optimizer, range(2), dist.get_rank()).state_dict()))
    assert_bitwise(*results)
    with pytest.raises(ValueError, match="sharded moment"):
        msamp.LBAdamWBase(model.parameters())


SCENARIOS = [
    the_hook_averages_ones_exactly_in_a_quarter_of_the_bytes,
    the_hook_rounds_twice_and_gives_every_rank_the_same,
    the_hook_keeps_a_small_gradient_beside_a_large_one,
    a_nan_on_one_rank_makes_every_rank_skip_the_step,
    ddp_keeps_replicas_equal_with_one_all_reduce_for_the_scales,
    ranks_that_hold_other_layers_do_not_wait_for_each_other,
    tensor_parallelism_gives_one_processs_outputs_gradients_and_scales_bitwise,
    tensor_parallel_fp4_is_one_processs_up_to_the_order_of_sums,
    ddp_in_fp4_sends_only_gradients_and_counts_steps_alike_on_every_rank,
    a_shard_is_rounded_by_the_scale_of_the_whole,
    ranks_with_no_rows_of_a_weight_keep_step,
    compiled_tensor_parallelism_is_eager_bitwise,
    a_sharded_optimizer_step_is_one_processs_bitwise,
    o3_gathers_a_quarter_of_the_bytes_and_trains_as_o2_bitwise,
    o3_on_one_fsdp_rank_trains_as_o2_bitwise,
    clipping_across_meshes_is_torchs_in_one_process,
    a_distributed_checkpoint_resumes_bitwise_and_opens_on_other_layouts,
    msamps_order_of_calls_trains_as_ddp_with_the_hook_bitwise,
    msamp_without_ddp_shares_weights_gradients_and_scales,
    scaling_parameters_stay_equal_under_ddp_and_by_hand_and_are_not_sharded,
    msamps_o1_shards_as_torchs_adamw_bitwise_and_scaled_moments_are_refused,
    a_distributed_checkpoint_of_fp4_does_the_same,
]


def call(scenario, rank, folder):
    return scenario(folder)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_scenarios(SCENARIOS, RANKS, tmp_path_factory.mktemp("ranks"), call)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_every_rank(results, scenario):
    assert len(results(scenario)) == RANKS
