"""accelerate's and diffusers' offloading, and what frameworks report as a model's size."""

import copy
from importlib.metadata import version
from unittest import mock

import accelerate
import pytest
import torch
from accelerate.hooks import remove_hook_from_submodules
from accelerate.utils import compute_module_sizes, set_module_tensor_to_device
from huggingface_hub import get_torch_storage_size
from packaging.version import Version
from peft import LoraConfig, get_peft_model
from tiny_models import TOKENS, assert_same_bits, build, quantized
from torch import nn
from transformers.integrations import accelerate as transformers_accelerate

from fewbits.fp_quant import QuantizationConfig, QuantizedLinear, QuantizedTensor, quantize_model

CPU = torch.device("cpu")


def packed(kind, scheme="nvfp4", dtype=torch.float32, activations=None):
    model = build(kind).to(dtype)
    quantize_model(model, scheme, scales="absmax", progress=False, activations=activations)
    return model


def on_disk_but_for_one(model, folder):
    places = dict.fromkeys([name for name, _ in model.base_model.named_children()], "disk")
    places = {f"{model.base_model_prefix}.{name}": place for name, place in places.items()}
    accelerate.dispatch_model(model, places | {"lm_head": "cpu"}, CPU, offload_dir=folder)


OFFLOADS = {
    "cpu_offload": lambda model, folder: accelerate.cpu_offload(model, CPU),
    "with a hook": lambda model, folder: accelerate.cpu_offload_with_hook(model, CPU),
    "disk_offload": lambda model, folder: accelerate.disk_offload(model, folder, CPU),
    "dispatch_model": on_disk_but_for_one,
}
MODELS = {
    "nvfp4": ("untied", "nvfp4", torch.bfloat16),
    "transposed": ("gpt2", "fp8", torch.float32),
    "experts": ("mixtral", "nvfp4", torch.float32, "fp8"),
    "tied": ("llama", {"embed_tokens": "mxfp8", "*": "nvfp4"}, torch.float32),
}


@pytest.mark.parametrize("offload", OFFLOADS.values(), ids=OFFLOADS)
@pytest.mark.parametrize("recipe", MODELS.values(), ids=MODELS)
@torch.no_grad()
def test_an_offloaded_model_gives_the_same_bits_and_stays_packed(offload, recipe, tmp_path):
    model = packed(*recipe)
    original = copy.deepcopy(model)
    offload(model, tmp_path)
    for _ in range(2):
        assert torch.equal(model(TOKENS).logits, original(TOKENS).logits)
        assert quantized(model).keys() == quantized(original).keys()
    for name, weight in quantized(original).items():
        if (file := tmp_path / f"{name}.dat").exists():
            assert file.stat().st_size == weight.packed_nbytes + 16
    remove_hook_from_submodules(model)
    assert_same_bits(model, original)


def test_another_schemes_offload_folder_is_refused(tmp_path):
    accelerate.disk_offload(packed("untied", "mxfp6"), tmp_path, CPU)
    model = accelerate.disk_offload(packed("untied", "mxfp6-e3m2"), tmp_path, CPU)
    with pytest.raises(ValueError, match="empty offload folder"):
        model(TOKENS)


def test_a_weight_can_be_set_to_a_quantized_value_only():
    model, name = packed("untied"), "model.layers.0.mlp.up_proj.weight"
    before, value = model.get_parameter(name), packed("untied", "fp8").get_parameter(name).data
    with pytest.raises(RuntimeError, match="dequantize_model"):
        set_module_tensor_to_device(model, name, "cpu", value=value.dequantize())
    assert model.get_parameter(name) is before
    set_module_tensor_to_device(model, name, "meta")
    set_module_tensor_to_device(model, name, "cpu", value=value, dtype=torch.float64)
    after = model.get_parameter(name)
    assert (after.scheme, after.dtype, after.requires_grad) == (value.scheme, torch.float64, False)
    assert torch.equal(after, value.double())


@pytest.mark.parametrize("place", ["cpu", "disk"])
@pytest.mark.parametrize("skeleton", [packed, build])
@torch.no_grad()
def test_a_packed_state_dict_is_loaded_and_dispatched(skeleton, place, tmp_path):
    original, model, path = packed("untied"), skeleton("untied"), str(tmp_path / "state.bin")
    torch.save(original.state_dict(), path)
    model.model.layers.to("meta")
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
    places |= {"model.layers": place, "lm_head": "cpu"}
    accelerate.load_checkpoint_and_dispatch(model, path, places, offload_folder=tmp_path / "disk")
    torch.testing.assert_close(model(TOKENS).logits, original(TOKENS).logits)
    if skeleton is packed or place == "cpu":
        assert quantized(model).keys() == quantized(original).keys()


def test_a_plain_checkpoint_does_not_quietly_replace_packed_weights(tmp_path):
    build("untied").save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="Load plain weights before quantize_model"):
        accelerate.load_checkpoint_and_dispatch(packed("untied"), str(tmp_path), {"": "cpu"})


@pytest.mark.parametrize("offload", ["cpu_offload", "disk_offload"])
def test_deepspeeds_layer_keeps_its_format_when_offloaded(offload, tmp_path):
    config = QuantizationConfig(q_bits=6, group_size=64)
    model = nn.Sequential(QuantizedLinear(64, 8, quantization_config=config))
    x = torch.randn(2, 64, dtype=torch.bfloat16)
    expected = model(x)
    OFFLOADS[offload](model, tmp_path)
    assert all(torch.equal(model(x), expected) for _ in range(2))


def test_deepspeeds_layer_packs_what_accelerate_loads_by_its_own_config():
    config, values = QuantizationConfig(q_bits=4, group_size=64), torch.randn(8, 64).bfloat16()
    layer = QuantizedLinear(64, 8, quantization_config=config, device="meta")
    set_module_tensor_to_device(layer, "weight", "cpu", value=values)
    expected = QuantizedLinear(64, 8, quantization_config=config)
    expected.load_state_dict({"weight": values})
    assert torch.equal(layer.weight.dequantized(), expected.weight.dequantized())


def test_a_prepared_model_trains_its_adapters():
    model = get_peft_model(packed("untied"), LoraConfig(target_modules="all-linear"))
    twin = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model, optimizer = accelerate.Accelerator(cpu=True).prepare(model, optimizer)
    for it, step in (model, optimizer), (twin, torch.optim.SGD(twin.parameters(), lr=1)):
        it(TOKENS, labels=TOKENS).loss.backward()
        step.step()
    assert_same_bits(model, twin)


def test_adapters_are_added_while_the_experts_graph_is_alive():
    model = packed("mixtral")
    before = model(TOKENS).logits
    adapted = get_peft_model(model.to("cpu"), LoraConfig(target_modules="all-linear"))
    torch.testing.assert_close(adapted(TOKENS).logits, before)


def held_bytes(model):
    return sum(map(get_torch_storage_size, [*model.parameters(), *model.buffers()]))


@pytest.mark.parametrize("recipe", MODELS.values(), ids=MODELS)
def test_sizes_are_the_packed_ones_and_counts_are_unchanged(recipe):
    model, plain = packed(*recipe), build(recipe[0]).to(recipe[2])
    assert model.get_memory_footprint() == held_bytes(model) < plain.get_memory_footprint()
    assert compute_module_sizes(model)[""] == held_bytes(model)
    assert model.num_parameters() == plain.num_parameters()
    by_name = transformers_accelerate.compute_module_sizes(model, only_modules=False)[0]
    halved = compute_module_sizes(model, dtype=torch.float16)
    for name, weight in model.named_parameters():
        if isinstance(weight, QuantizedTensor):
            assert halved[name] == weight.packed_nbytes
            assert by_name[name] == weight.packed_nbytes


def test_lightnings_summary_has_the_packed_size_and_the_true_count():
    lightning = pytest.importorskip("lightning.pytorch")
    task = lightning.LightningModule()
    task.model = packed("untied")
    summary = lightning.utilities.model_summary.summarize(task)
    expected = sum(map(get_torch_storage_size, task.parameters()))
    assert summary.model_size * 1e6 == pytest.approx(expected)
    assert summary.total_parameters == build("untied").num_parameters()


def test_a_device_map_fits_what_is_packed():
    model, plain = packed("untied"), build("untied")
    room = {"cpu": plain.get_memory_footprint() - 1}
    assert "disk" in accelerate.infer_auto_device_map(plain, room).values()
    assert set(accelerate.infer_auto_device_map(model, room).values()) == {"cpu"}


def denoiser():
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "sample_size": 4}
    sizes |= {"in_channels": 4, "cross_attention_dim": 32, "use_additional_conditions": False}
    model = diffusers.PixArtTransformer2DModel(**sizes).eval()
    quantize_model(model, "nvfp4", scales="absmax", progress=False)
    return model


def in_a_pipeline(model):
    from diffusers import DiffusionPipeline

    class Pipeline(DiffusionPipeline):
        model_cpu_offload_seq = "transformer"

        def __init__(self, transformer):
            self.register_modules(transformer=transformer)

    return Pipeline(model)


def sequentially(model):
    """diffusers would name the device cpu:0, on which accelerate fails for plain weights too."""
    offload = accelerate.cpu_offload
    with mock.patch("accelerate.cpu_offload", lambda it, _, **options: offload(it, CPU, **options)):
        in_a_pipeline(model).enable_sequential_cpu_offload(device="cpu")


DIFFUSERS_OFFLOADS = {
    "model": lambda model: in_a_pipeline(model).enable_model_cpu_offload(device="cpu"),
    "sequential": sequentially,
    # Another name for the CPU makes every move a copy, as a move to a GPU is.
    "blocks": lambda model: model.enable_group_offload(
        torch.device("cpu", 0), num_blocks_per_group=1
    ),
    "leaves": lambda model: model.enable_group_offload(
        torch.device("cpu", 0), offload_type="leaf_level"
    ),
    "leaves from kept copies": lambda model: model.enable_group_offload(
        torch.device("cpu", 0), offload_type="leaf_level", low_cpu_mem_usage=True
    ),
}


@pytest.mark.parametrize("offload", DIFFUSERS_OFFLOADS.values(), ids=DIFFUSERS_OFFLOADS)
@torch.no_grad()
def test_diffusers_offloads_packed_weights(offload):
    model, inputs = denoiser(), (torch.randn(1, 4, 4, 4), torch.randn(1, 3, 32), torch.tensor([3]))
    expected, names, size = model(*inputs).sample, quantized(model).keys(), held_bytes(model)
    assert model.get_memory_footprint() == size
    offload(model)
    assert all(torch.equal(model(*inputs).sample, expected) for _ in range(2))
    assert names
    assert all(isinstance(model.get_parameter(name), QuantizedTensor) for name in names)


def test_diffusers_offloading_to_disk_is_refused_and_nothing_is_lost(tmp_path):
    model = denoiser()
    before = copy.deepcopy(model.state_dict())
    # From 0.44 on, diffusers refuses before it asks for the storage.
    is_ours = Version(version("diffusers")).release < (0, 44)
    error, cause = (
        (RuntimeError, "quantized tensor") if is_ours else (ValueError, "QuantizedTensor")
    )
    with pytest.raises(error, match=cause):
        model.enable_group_offload(CPU, num_blocks_per_group=1, offload_to_disk_path=str(tmp_path))
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
