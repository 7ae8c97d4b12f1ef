"""A quantized base with adapters under FSDP2, against one process.

The ranks start once for each kind of device, and run every scenario.
"""

import copy
import datetime
import functools
import itertools
import math
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import run_scenarios
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint import staging
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fewbits.dtype_guard import audit
from fewbits.fp_quant import (
    LoRAConfig,
    OptimizedLinear,
    QuantizationConfig,
    QuantizedTensor,
    Scheme,
    dequantize_model,
    load,
    quantize,
    quantize_model,
    quantize_transform,
    save,
)
from fewbits.fp_quant._distributed.shard import QuantizedShard
from fewbits.fp_quant._tensor.quantized import assemble
from fewbits.kernels import E2M1, E4M3
from fewbits.scaling_meta import Float8Linear, convert

BF16 = torch.bfloat16
NAMED = "nvfp4", "mxfp4", "mxfp6", "mxfp6-e3m2", "mxfp8", "fp8", "fp8-tensor", "fp8-block"
SCHEMES = *NAMED, Scheme(E2M1, (16, 16), E4M3)
# On four ranks: shards that cut blocks of 128 rows, even shards, and ranks that get no row.
WIDTHS = 40, 301, 64, 5, 2
FULL = StateDictOptions(full_state_dict=True)
BROADCAST = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
IS_OLD = torch.__version__ < "2.8"


class World:
    def __init__(self, device, folder):
        self.device, self.folder = device, folder
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.flat = init_device_mesh(device.type, (self.size,))
        names, replicas = ("replicate", "shard"), 1 if self.size % 2 else 2
        self.hybrid, self.unsplit = (
            init_device_mesh(device.type, (count, self.size // count), mesh_dim_names=names)
            for count in (replicas, self.size)
        )
        # Over gloo, torch 2.7's FSDP2 sums gradients, and cannot reduce them among replicas.
        self.averages = not (IS_OLD and device.type == "cpu")
        self.share = 1 / self.size if self.averages else 1

    def batch(self, rank, dtype=torch.float32):
        x = torch.randn(3, WIDTHS[0], generator=torch.Generator().manual_seed(rank))
        return x.to(self.device, dtype)


world_on = functools.cache(World)


class Adapted(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, 4, bias=False), nn.Linear(4, outputs, bias=False)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x))).tanh()


def build(world, scheme, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(*map(Adapted, WIDTHS, WIDTHS[1:])).to(world.device)
    quantize_model(model, scheme, skip=["down", "up"], scales="absmax", progress=False)
    return model


def build_optimized(world, shards=1, seed=0, bits=6, **options):
    torch.manual_seed(seed)
    lora = LoRAConfig(lora_r=4, lora_alpha=4, base_weight_sharding=shards, **options)
    packing = bits and QuantizationConfig(bits, group_size=64, source_dtype=torch.float32)
    settings = not IS_OLD, lora, packing, world.device, torch.float32
    layers = [OptimizedLinear(*sizes, *settings) for sizes in itertools.pairwise(WIDTHS)]
    return nn.Sequential(*layers)


def shard(model, mesh, **options):
    for layer in model:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def held_bytes(tensor):
    if hasattr(tensor, "__tensor_flatten__"):
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return sum(held_bytes(part) for part in parts if isinstance(part, torch.Tensor))
    return tensor.untyped_storage().nbytes()


def is_packed(weight):
    return type(weight._local_tensor) is QuantizedShard


def assert_same_packing(weight, control):
    assert is_packed(weight)
    assert torch.equal(weight.full_tensor(), control)
    if weight._local_tensor._whole.ranks == 1:  # then it pickles as the original
        original = copy.copy(weight._local_tensor)
        assert all(map(torch.equal, original._parts(), control._parts()))


def assert_same_output(world, model, control, dtype=torch.float32):
    x = world.batch(world.rank, dtype)
    with torch.no_grad():
        torch.testing.assert_close(model(x), control(x), rtol=0, atol=0)


def assert_trains_alike(world, model, control, steps=2, run=nn.Module.__call__, batch=None):
    """The control takes every rank's batch in turn, so only the order of one sum differs."""
    pairs = zip(model.parameters(), control.parameters(), strict=True)
    pairs = [pair for pair in pairs if pair[1].requires_grad]
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, control)]
    batch = batch or world.batch
    for step in range(steps):
        outputs = [run(control, batch(rank)) for rank in range(world.size)]
        (world.share * sum(output.square().mean() for output in outputs)).backward()
        output = run(model, batch(world.rank))
        exact = {} if step else {"rtol": 0, "atol": 0}
        torch.testing.assert_close(output, outputs[world.rank], **exact)
        output.square().mean().backward()
        for mine, theirs in pairs if step == steps - 1 else ():
            assert theirs.grad.any()
            torch.testing.assert_close(whole(mine.grad.to(world.device)), theirs.grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


class Traffic(TorchDispatchMode):
    """Counts the bytes that this rank gives to all-gathers."""

    sent = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d" and "gather" in func.name():
            self.sent += args[1].nbytes
        return func(*args, **kwargs or {})


def every_scheme_trains_as_on_one_process(world):
    for scheme in SCHEMES:
        model = shard(build(world, scheme), world.flat)
        assert_trains_alike(world, model, build(world, scheme))


def a_rank_holds_and_sends_its_share_of_the_packed_bytes(world):
    for scheme in SCHEMES:
        layer = nn.Linear(1024, 512, bias=False, device=world.device)
        quantize_model(layer, scheme, scales="absmax", progress=False)
        share = layer.weight.packed_nbytes * math.ceil(512 / world.size) / 512
        # Where rows share a block, each row of a shard has its own copy of the scales.
        excess = {"fp8-tensor": 1.004, "fp8-block": 1.032, SCHEMES[-1]: 1.12}.get(scheme, 1.003)
        codes = StorageWeakRef(layer.weight.packed.codes.untyped_storage())
        model = shard(nn.Sequential(layer), world.flat)
        assert codes.expired()
        gathered = []
        layer.register_forward_pre_hook(lambda layer, _, seen=gathered: seen.append(layer.weight))
        with Traffic() as traffic:
            model(torch.ones(1, 1024, device=world.device))
        assert share <= held_bytes(layer.weight) <= excess * share
        assert world.size == 1 or traffic.sent == held_bytes(layer.weight)
        assert type(gathered[0]) is QuantizedTensor
        assert gathered[0].packed.codes.untyped_storage().nbytes() == 0


def other_layouts_and_policies_train_as_on_one_process(world):
    offload = CPUOffloadPolicy(pin_memory=world.device.type == "cuda")
    for scheme, mesh, options in (
        ("nvfp4", world.hybrid, {}),
        ("fp8-block", world.unsplit, {}),
        ("nvfp4", world.unsplit, {}),
        ("fp8-block", world.flat, {"reshard_after_forward": False}),
        ("nvfp4", world.flat, {"offload_policy": offload}),
    ):
        model = shard(build(world, scheme), mesh, **options)
        check = assert_trains_alike if world.averages or mesh.ndim == 1 else assert_same_output
        check(world, model, build(world, scheme))


def activation_checkpointing_gathers_again(world):
    def run(model, x):
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    model = shard(build(world, "nvfp4"), world.flat)
    assert_trains_alike(world, model, build(world, "nvfp4"), run=run)


def a_policy_or_a_cast_changes_only_the_logical_dtype_bitwise(world):
    control = build(world, "nvfp4").to(BF16)
    policy = MixedPrecisionPolicy(param_dtype=BF16, reduce_dtype=torch.float32)
    mixed = shard(build(world, "nvfp4"), world.flat, mp_policy=policy)
    cast = shard(build(world, "nvfp4"), world.flat).to(BF16)
    for rank in range(world.size):
        control(world.batch(rank, BF16)).sum().backward()
    for model in mixed, cast:
        assert_same_output(world, model, control, BF16)
        model(world.batch(world.rank, BF16)).sum().backward()
        assert is_packed(model[0].base.weight)
        gradient = model[0].up.weight.grad.full_tensor().float()
        expected = control[0].up.weight.grad.float() * world.share
        assert (gradient - expected).abs().max() <= 2**-6 * expected.abs().max()


def inference_mode_and_compilation_give_the_same_bits(world):
    control, model = build(world, "nvfp4"), shard(build(world, "nvfp4"), world.flat)
    with torch.inference_mode(world.size > 1 and not IS_OLD):  # elsewhere FSDP2 cannot run in it
        for _ in range(2):
            assert_same_output(world, model, control)
    model = build(world, "nvfp4")
    model[1].base.compile(backend="eager", fullgraph=True)
    assert_trains_alike(world, shard(model, world.flat), control)


class Experts(nn.Module):
    def __init__(self, is_transposed):
        super().__init__()
        self.is_transposed = is_transposed
        self.stack, self.gain = nn.Parameter(torch.randn(5, 40, 40)), nn.Parameter(torch.ones(40))

    def forward(self, x):
        x = x * self.gain
        return sum(x @ (each if self.is_transposed else each.T) for each in self.stack) / 40


def stacks_of_experts_are_cut_between_experts(world):
    for is_transposed, scheme in (False, "nvfp4"), (True, "nvfp4"), (True, "fp8-block"):
        torch.manual_seed(0)
        control = nn.Sequential(Experts(is_transposed)).to(world.device)
        quantize_model(control, scheme, progress=False)
        model = shard(copy.deepcopy(control), world.flat)
        assert_trains_alike(world, model, control)
        assert held_bytes(model[0].stack) < control[0].stack.dequantize().nbytes / world.size / 2
        assert torch.equal(model[0].stack.full_tensor(), control[0].stack)
        assert model[0].stack.stride() == model[0].stack.full_tensor().stride()


def experts_keep_their_own_scales_and_activations_in_shards_and_checkpoints(world):
    def experts(seed, runs):
        """``runs`` global scales in all, where () is the one scale of older checkpoints."""
        torch.manual_seed(seed)
        model = nn.Sequential(Experts(False)).to(world.device)
        codes, scales, _ = quantize(model[0].stack, "nvfp4")._parts()
        extras = [torch.rand(shape).to(world.device) * 300 + 300 for shape in (runs, (5,))]
        layout = "nvfp4", (5, 40, 40), torch.float32, False
        model[0].stack = nn.Parameter(assemble(*layout, [codes, scales, *extras], "nvfp4"), False)
        return model

    for stored, own in ((5,), (5,)), ((10,), (10,)), ((), (5,)):
        control, path = experts(0, stored), world.folder / f"experts{stored}"
        dcp.save(get_model_state_dict(shard(experts(0, stored), world.hybrid)), checkpoint_id=path)
        for mesh in world.unsplit, world.flat:
            model = shard(experts(1, own), mesh)
            model(world.batch(0))  # so that FSDP2 has gathered the old weights
            assert_same_output(world, load_checkpoint(model, path), control)
            assert is_packed(model[0].stack)
        assert_trains_alike(world, model, control)
    # Scales that cut experts are folded into fp32 ones, for which the kernels sum in another order.
    model, control = shard(experts(0, (4,)), world.flat), experts(0, (4,))
    assert torch.equal(model[0].stack.full_tensor(), control[0].stack)
    torch.testing.assert_close(model(world.batch(0)), control(world.batch(0)))


def peft_adapts_a_llama_with_a_tied_quantized_head(world):
    import peft
    from tiny_models import TOKENS
    from tiny_models import build as build_tiny

    from fewbits.fp_quant.hf import fast_decoding

    def adapted():
        base = build_tiny("llama").to(world.device)
        quantize_model(base, {"lm_head": "mxfp8", "*": "nvfp4"}, progress=False)
        config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        return peft.get_peft_model(base, config)

    model, control = adapted(), adapted()
    fully_shard(model.base_model.model.model.layers[0], mesh=world.flat)
    fully_shard(model, mesh=world.flat)
    tokens = TOKENS.to(world.device)
    options = {"run": lambda model, x: model(x).logits, "batch": lambda rank: tokens + rank}
    assert_trains_alike(world, model, control, **options)
    state = get_model_state_dict(model, options=FULL)
    packed = {n: p for n, p in control.state_dict().items() if isinstance(p, QuantizedTensor)}
    assert len(packed) == 9
    for name, weight in packed.items():
        assert torch.equal(state[name], weight)
    gathered = fully_shard(build_tiny("llama").eval().to(world.device), mesh=world.flat)
    gathered.unshard()
    with fast_decoding(gathered) as served:
        assert served == 0


def the_full_state_dict_holds_the_values_in_plain_tensors_bitwise(world):
    cases = [(scheme, world.flat) for scheme in ("nvfp4", "mxfp6", *SCHEMES[-3:])]
    path = world.folder / f"full-{world.rank}.safetensors"
    for scheme, mesh in *cases, ("fp8-block", world.unsplit):
        model, control = shard(build(world, scheme), mesh), dequantize_model(build(world, scheme))
        save_file(get_model_state_dict(model, options=FULL), path)
        state = load_file(path, str(world.device))
        torch.testing.assert_close(state, dict(control.state_dict()), rtol=0, atol=0)


def set_full_state(world, model, state, options):
    sends = world.rank == 0 or not options.broadcast_from_rank0
    set_model_state_dict(model, dict(state) if sends else {}, options=options)


def a_full_state_dict_of_the_same_base_loads_and_stays_packed(world):
    control = build(world, "fp8-block")
    nn.init.ones_(control[1].up.weight)
    states = control.state_dict(), dequantize_model(copy.deepcopy(control)).state_dict()
    for state, options in itertools.product(states, (FULL, BROADCAST)):
        model = shard(build(world, "fp8-block"), world.flat)
        set_full_state(world, model, state, options)
        assert_same_output(world, model, control)
        assert all(is_packed(layer.base.weight) for layer in model)


def other_values_load_into_plain_shards_with_a_warning(world):
    one_row = dequantize_model(build(world, "nvfp4"))
    for layer in one_row:
        layer.base.weight[0] += 1  # so that only one rank sees a difference
    other = dequantize_model(build(world, "mxfp4", seed=1))
    for control, options, mesh in (
        (one_row, FULL, world.flat),
        (one_row, BROADCAST, world.flat),
        (other, BROADCAST, world.unsplit),
        (other, FULL, world.hybrid if world.averages else world.flat),
    ):
        model, control = shard(build(world, "nvfp4"), mesh), copy.deepcopy(control)
        assert_same_output(world, model, build(world, "nvfp4"))  # FSDP2 now has packed buffers
        with pytest.warns(UserWarning, match="Linear.weight lose their nvfp4 packing"):
            set_full_state(world, model, control.state_dict(), options)
        check = assert_trains_alike if world.averages or mesh.ndim == 1 else assert_same_output
        check(world, model, control)
    model = shard(build(world, "nvfp4").to("meta"), world.flat)
    with pytest.warns(UserWarning, match="lose their nvfp4 packing"):
        set_full_state(world, model, other.state_dict(), BROADCAST)
    assert_same_output(world, model, other)
    model, plain = shard(build(world, "nvfp4"), world.flat), shard(other, world.flat)
    model(world.batch(0))
    with pytest.warns(UserWarning, match="lose their nvfp4 packing"):
        model.load_state_dict(plain.state_dict(), assign=True)
    assert_same_output(world, model, plain)


def load_checkpoint(model, path, **options):
    state = get_model_state_dict(model)
    dcp.load(state, checkpoint_id=path, **options)
    set_model_state_dict(model, state)
    return model


def a_distributed_checkpoint_loads_on_other_numbers_of_ranks_bitwise(world):
    for scheme in "nvfp4", "fp8-block":
        control, path = build(world, scheme), world.folder / scheme
        dcp.save(
            get_model_state_dict(shard(build(world, scheme), world.hybrid)), checkpoint_id=path
        )
        for mesh in world.flat, world.unsplit:
            model = shard(build(world, scheme, seed=1), mesh)
            model(world.batch(0))  # so that FSDP2 has gathered the old weights
            assert_same_output(world, load_checkpoint(model, path), control)
            for mine, theirs in zip(model, control, strict=True):
                assert_same_packing(mine.base.weight, theirs.base.weight)
        emptied = shard(build(world, scheme, seed=1).to("meta"), world.flat)
        emptied.to_empty(device=world.device)
        assert_same_output(world, load_checkpoint(emptied, path), control)
        # One process takes it into the same base, or into plain weights.
        same_base = build(world, scheme)
        nn.init.ones_(same_base[0].up.weight)
        assert_same_output(world, load_checkpoint(same_base, path), control)
        plain = load_checkpoint(dequantize_model(build(world, scheme, seed=1)), path)
        assert_same_output(world, plain, dequantize_model(control))


def a_checkpoint_of_another_scheme_is_refused_or_exact(world):
    control, path = build(world, "fp8"), world.folder / "rows"
    dcp.save(get_model_state_dict(shard(build(world, "fp8"), world.flat)), checkpoint_id=path)
    model = load_checkpoint(shard(build(world, "fp8-tensor"), world.flat), path)
    assert_same_output(world, model, control)
    assert_same_packing(model[0].base.weight, control[0].base.weight)
    model = shard(build(world, "mxfp8"), world.flat)
    with pytest.raises(dcp.CheckpointException, match=r"a sharded mxfp8 weight.*dequantize_model"):
        load_checkpoint(model, path)
    load_checkpoint(dequantize_model(model), path)
    assert_same_output(world, model, dequantize_model(control))


def an_asynchronous_save_loses_nothing(world):
    def saved(name, model, **options):
        state, path = get_model_state_dict(model), world.folder / name
        dcp.async_save(state, checkpoint_id=path, process_group=group, **options).result()
        return path

    group, control = dist.new_group(backend="gloo"), build(world, "nvfp4")
    model, same_base = (shard(build(world, "nvfp4"), world.flat) for _ in range(2))
    nn.init.ones_(same_base[0].up.weight)
    # The default stager copies into plain tensors.
    assert_same_output(world, load_checkpoint(same_base, saved("plain", model)), control)
    if hasattr(staging, "DefaultStager"):
        for name, source in ("shards", model), ("whole", control):
            stager = staging.DefaultStager(staging.StagingOptions(False, False, False, False))
            path = saved(name, source, async_stager=stager)
            other = shard(build(world, "nvfp4", seed=1), world.flat)
            assert_same_output(world, load_checkpoint(other, path), control)


def a_shard_reads_as_its_rows_and_refuses_writes(world):
    control, model = build(world, "fp8-block"), shard(build(world, "fp8-block"), world.flat)
    weight, values = model[0].base.weight, control[0].base.weight.dequantize()
    assert torch.equal(weight.to_local(), values.chunk(world.size)[world.rank])
    assert torch.equal(whole(weight * 2), values * 2)
    assert {finding.name for finding in audit(model)} <= {f.name for f in audit(control)}
    with pytest.raises(RuntimeError, match="read-only"):
        weight.mul_(2)


def layouts_that_cannot_be_packed_train_on_plain_shards_with_a_warning(world):
    def by_columns(weight):
        return Shard(1) if weight.shape == (5, 64) else None

    cases = [({"shard_placement_fn": by_columns}, r"Shard\(0\)", [2])]
    if world.size == 4:
        cases.append(({"reshard_after_forward": 2}, "True or False", range(4)))
    for options, advice, plain in cases if 64 % world.size == 0 else ():
        model, control = build(world, "nvfp4"), build(world, "nvfp4")
        with pytest.warns(UserWarning, match=f"lose their nvfp4 packing, because .*{advice}"):
            shard(model, world.flat, **options)
        for index, layer in enumerate(model):
            assert is_packed(layer.base.weight) == (index not in plain)
        for index in plain:
            dequantize_model(control[index])
        assert_trains_alike(world, model, control)


def ranks_that_quantized_different_weights_are_told(world):
    if world.size > 1:
        model = shard(build(world, "nvfp4", seed=world.rank), world.flat)
        with pytest.raises(RuntimeError, match="ranks quantized different weights"):
            model(world.batch(0))


def a_transposed_matrix_is_refused(world):
    torch.manual_seed(0)
    linear, x = nn.Linear(32, 32, device=world.device), torch.ones(32, device=world.device)
    linear.is_transposed = True
    quantize_model(linear, "nvfp4", progress=False)
    with pytest.raises(ValueError, match=r"Linear.weight is quantized to nvfp4.*run down.*skip="):
        fully_shard(copy.deepcopy(linear), mesh=world.flat)
    expected = linear(x)
    fully_shard(linear, mesh=world.flat, ignored_params={linear.weight})
    assert torch.equal(linear(x), expected)


def tensor_parallelism_shards_the_dequantized_values(world):
    linear, x = build(world, "nvfp4")[1].base, torch.ones(301, device=world.device)
    expected = linear(x)
    parallelize_module(linear, world.flat, ColwiseParallel(output_layouts=Replicate()))
    torch.testing.assert_close(linear(x), expected)


def a_sharded_model_is_dequantized_in_place(world):
    for reshards in True, False:
        model = shard(build(world, "nvfp4"), world.flat, reshard_after_forward=reshards)
        assert_same_output(world, model, build(world, "nvfp4"))
        control = dequantize_model(build(world, "nvfp4"))  # whose base was frozen before
        assert_same_output(world, dequantize_model(model), control)
        model(world.batch(0)).sum().backward()  # which reshards, as an optimizer needs
        model.zero_grad()
        assert_trains_alike(world, model, control)
        assert not any(is_packed(layer.base.weight) for layer in model)
    model, control = shard(build(world, "nvfp4"), world.flat), build(world, "nvfp4")
    assert_trains_alike(world, *(dequantize_model(it).requires_grad_() for it in (model, control)))


def weights_that_fsdp_has_gathered_or_does_not_hold_are_quantized_saved_and_loaded(world):
    def plain(seed=0):
        return dequantize_model(build(world, "mxfp8", seed))

    def quantize(model):
        return quantize_model(model, "nvfp4", skip=["down", "up"], progress=False)

    model, control = plain(), plain()
    fully_shard(model[0], mesh=world.flat)
    with pytest.warns(UserWarning, match=r"'0\.base\.weight' is under FSDP"):
        assert "DTensor" in quantize(model).skipped["0.base.weight"]
    quantize(control[1:])
    assert_same_output(world, model, control)

    model, control = fully_shard(plain(), mesh=world.flat), plain()
    path = world.folder / f"gathered-{world.rank}.safetensors"
    model.unshard()
    with pytest.warns(UserWarning, match="is under FSDP"):
        quantize(model)
    quantize(control)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        save(model, path)
    model = fully_shard(plain(seed=1), mesh=world.flat)
    model.unshard()
    with pytest.warns(UserWarning, match="load: .* is under FSDP"):
        load(model, path)
    torch.testing.assert_close(model[0].base.weight, control[0].base.weight, rtol=0, atol=0)


def shards_are_not_saved_loaded_or_converted(world):
    control, model = build(world, "nvfp4"), shard(build(world, "nvfp4"), world.flat)
    path = world.folder / f"model-{world.rank}.safetensors"
    save(control, path)
    for action, argument in (save, path), (load, path), (quantize_transform, "fp8"):
        with pytest.raises(ValueError, match=r"'0\.base\.weight' is sharded.*before fully_shard"):
            action(model, argument)
    assert_same_output(world, model, control)
    with pytest.warns(UserWarning, match=r"'0\.base' \(its weight is a QuantizedShard"):
        convert(model)
    assert [isinstance(layer, Float8Linear) for layer in model[0].children()] == [False, True, True]


def base_weight_sharding_trains_as_on_one_process(world):
    for shards, bits, has_root in (world.size, 6, True), (2, 8, False), (world.size, None, True):
        if world.size % shards or shards == 1:
            continue
        model, control = (build_optimized(world, count, bits=bits) for count in (shards, 1))
        if has_root:
            fully_shard(model, mesh=world.flat)
        check = (
            assert_trains_alike if world.averages or shards == world.size else assert_same_output
        )
        check(world, model, control)
        for mine, theirs in zip(model, control, strict=True):
            if IS_OLD:
                mine.reshard()  # there, a root keeps what it gathered until a backward pass
            largest = theirs.weight.detach().chunk(shards)[0]
            assert held_bytes(mine.weight) == largest.nbytes


def two_offloaded_shards_in_bf16_get_bitwise_the_gradients_of_accumulation(world):
    if world.size % 2 or not world.averages:
        return
    layers = []
    for options in {"base_weight_sharding": 2, "offload": True}, {}:
        torch.manual_seed(0)
        configs = LoRAConfig(lora_r=4, **options), QuantizationConfig()
        layers.append(OptimizedLinear(WIDTHS[0], 8, False, *configs, world.device))
    layers[0](world.batch(world.rank % 2, BF16)).square().sum().backward()
    for rank in range(2):
        layers[1](world.batch(rank, BF16)).square().sum().div(2).backward()
    mine, theirs = (whole(layer.lora_weight_2.weight.grad) for layer in layers)
    assert theirs.any()
    assert torch.equal(mine, theirs)


def plain_optimized_layers_load_their_own_state(world):
    model, control = (build_optimized(world, bits=None) for _ in range(2))
    adapters = {p for name, p in model.named_parameters() if "lora" in name}
    shard(model, world.flat, ignored_params=adapters).load_state_dict(model.state_dict())
    assert_same_output(world, model, control)
    packing = QuantizationConfig(source_dtype=torch.float32)
    unpacked = OptimizedLinear(WIDTHS[0], 8, False, None, packing, "meta", torch.float32)
    with pytest.warns(UserWarning, match="not packed yet"):
        fully_shard(unpacked, mesh=world.flat).to_empty(device=world.device)
    control = nn.Linear(WIDTHS[0], 8, bias=False, device=world.device)
    set_model_state_dict(unpacked, control.state_dict(), options=FULL)
    assert_same_output(world, unpacked, control)


def optimized_layers_take_a_plain_fully_shard(world):
    integers = nn.ParameterList([nn.Parameter(torch.arange(8), requires_grad=False)])
    try:
        fully_shard(nn.Sequential(integers), mesh=world.flat)
    except RuntimeError:  # as in torch 2.7
        with pytest.raises(RuntimeError, match="floating point"):
            shard(build_optimized(world), world.flat)
        return
    control = build_optimized(world)
    for options in {}, {"reshard_after_forward": 2 if world.size == 4 else False}:
        model = shard(build_optimized(world), world.flat, **options)
        assert_trains_alike(world, model, copy.deepcopy(control))
        assert held_bytes(model[0].weight) == len(control[0].weight.detach().chunk(world.size)[0])
    model = shard(build_optimized(world), world.flat, mp_policy=MixedPrecisionPolicy(BF16))
    assert_same_output(world, model, control.to(BF16), BF16)


def optimized_layers_load_whole_weights_and_checkpoints_bitwise(world):
    plain, control = (build_optimized(world, seed=1, bits=bits) for bits in (None, 6))
    for layer in *plain, *control:
        nn.init.ones_(layer.lora_weight_2.weight)
    for source in plain, control:
        model = build_optimized(world, world.size, delay_lora_init=True)
        for layer in model:
            layer.init_lora()
        model(world.batch(0))
        model.load_state_dict(source.state_dict())
        assert_same_output(world, model, control)
    state = get_model_state_dict(model, options=FULL)
    torch.testing.assert_close(state, dict(control.state_dict()), rtol=0, atol=0)
    dcp.save(get_model_state_dict(model), checkpoint_id=world.folder / "optimized")
    for shards in {1, world.hybrid["shard"].size()}:
        loaded = load_checkpoint(build_optimized(world, shards), world.folder / "optimized")
        assert_same_output(world, loaded, control)
    with pytest.raises(ValueError, match="is packed as"):
        model.load_state_dict(build_optimized(world, bits=8).state_dict())
    with pytest.raises(ValueError, match=f"must divide the world size, {world.size}"):
        build_optimized(world, world.size + 1)


SCENARIOS = [
    every_scheme_trains_as_on_one_process,
    a_rank_holds_and_sends_its_share_of_the_packed_bytes,
    other_layouts_and_policies_train_as_on_one_process,
    activation_checkpointing_gathers_again,
    a_policy_or_a_cast_changes_only_the_logical_dtype_bitwise,
    inference_mode_and_compilation_give_the_same_bits,
    stacks_of_experts_are_cut_between_experts,
    experts_keep_their_own_scales_and_activations_in_shards_and_checkpoints,
    peft_adapts_a_llama_with_a_tied_quantized_head,
    the_full_state_dict_holds_the_values_in_plain_tensors_bitwise,
    a_full_state_dict_of_the_same_base_loads_and_stays_packed,
    other_values_load_into_plain_shards_with_a_warning,
    a_distributed_checkpoint_loads_on_other_numbers_of_ranks_bitwise,
    a_checkpoint_of_another_scheme_is_refused_or_exact,
    an_asynchronous_save_loses_nothing,
    a_shard_reads_as_its_rows_and_refuses_writes,
    layouts_that_cannot_be_packed_train_on_plain_shards_with_a_warning,
    ranks_that_quantized_different_weights_are_told,
    a_transposed_matrix_is_refused,
    tensor_parallelism_shards_the_dequantized_values,
    a_sharded_model_is_dequantized_in_place,
    weights_that_fsdp_has_gathered_or_does_not_hold_are_quantized_saved_and_loaded,
    shards_are_not_saved_loaded_or_converted,
    base_weight_sharding_trains_as_on_one_process,
    two_offloaded_shards_in_bf16_get_bitwise_the_gradients_of_accumulation,
    plain_optimized_layers_load_their_own_state,
    optimized_layers_take_a_plain_fully_shard,
    optimized_layers_load_whole_weights_and_checkpoints_bitwise,
]


def on_the_cpu(scenario, rank, folder):
    scenario(world_on(torch.device("cpu"), folder))


def on_a_gpu(rank, ranks, folder):
    torch.cuda.set_device(rank)
    store, timeout = dist.FileStore(str(folder / "store"), ranks), datetime.timedelta(minutes=3)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=ranks, timeout=timeout)
    for scenario in SCENARIOS:
        scenario(world_on(torch.device("cuda", rank), folder))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def results_of(tmp_path_factory):
    return run_scenarios(SCENARIOS, 4, tmp_path_factory.mktemp("ranks"), on_the_cpu)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_four_cpu_ranks(scenario, results_of):
    assert len(results_of(scenario)) == 4


@pytest.mark.all_gpus
def test_on_up_to_four_gpus(tmp_path):
    ranks = min(torch.cuda.device_count(), 4)
    torch.multiprocessing.spawn(on_a_gpu, (ranks, tmp_path), ranks)
