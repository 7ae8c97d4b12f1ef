"""FewbitsConfig in diffusers, against quantize_model on the model as diffusers loads it."""

import copy
import json
import pickle
from pathlib import Path

import diffusers
import peft
import pytest
import safetensors.torch
import torch
import transformers
from test_offloading import DIFFUSERS_OFFLOADS
from tiny_models import quantized

from fewbits.fp_quant import quantize_model
from fewbits.fp_quant.diffusers import FewbitsConfig

FIXTURES = Path(__file__).parents[2] / "packages" / "fp-quant" / "tests" / "fixtures"
Flux = diffusers.FluxTransformer2DModel
TO_Q = "transformer_blocks.0.attn.to_q.weight"
WEIGHTS = "diffusion_pytorch_model.safetensors"


def flux():
    torch.manual_seed(0)
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "in_channels": 4}
    sizes |= {"num_attention_heads": 2, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    return Flux(**sizes, axes_dims_rope=(4, 4, 8)).eval()


@torch.no_grad()
def output(model):
    generator = torch.Generator().manual_seed(0)
    shapes = (1, 4, 4), (1, 3, 32), (1, 32), (1,), (4, 3), (3, 3)
    return model(*(torch.rand(s, generator=generator).to(model.dtype) for s in shapes)).sample


def assert_same(model, other):
    mine, theirs = model.state_dict(), other.state_dict()
    assert quantized(model).keys() == quantized(other).keys() != set()
    torch.testing.assert_close(mine, theirs, rtol=0, atol=0)
    for name, weight in quantized(model).items():
        assert (weight.scheme, weight.activations) == (
            theirs[name].scheme,
            theirs[name].activations,
        )


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    flux().save_pretrained(folder, max_shard_size="20KB")
    return folder


@pytest.fixture
def model(plain):
    return Flux.from_pretrained(plain, quantization_config=FewbitsConfig("nvfp4"))


@pytest.mark.parametrize(
    ("scheme", "options", "dtype"),
    [
        ("nvfp4", {"share_scales": True}, torch.bfloat16),
        ({"ff.*": "fp8", "*": "mxfp4"}, {"skip": "proj_out", "scales": "absmax"}, torch.float16),
        ("fp8", {"activations": "fp8"}, None),
    ],
)
def test_loading_and_saving_keep_the_bits_of_quantize_model(
    scheme, options, dtype, plain, tmp_path
):
    expected = Flux.from_pretrained(plain, torch_dtype=dtype)
    quantize_model(expected, scheme, **options, progress=False)
    config = FewbitsConfig(scheme, **options)
    model = Flux.from_pretrained(plain, quantization_config=config, torch_dtype=dtype)
    assert_same(model, expected)
    for size in "20KB", "1GB":  # the second replaces the first
        model.save_pretrained(tmp_path, max_shard_size=size)
        model = Flux.from_pretrained(tmp_path, torch_dtype=dtype, device_map="cpu")
        assert_same(model, expected)
        assert torch.equal(output(model), output(expected))
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", WEIGHTS}
    assert (tmp_path / WEIGHTS).stat().st_size < flux().get_memory_footprint() / 2
    assert_same(pickle.loads(pickle.dumps(copy.deepcopy(model))), expected)


def test_a_single_file_is_quantized_as_it_is_read(model, plain, tmp_path):
    safetensors.torch.save_file(flux().state_dict(), path := tmp_path / "flux.safetensors")
    config = FewbitsConfig("nvfp4")
    single = Flux.from_single_file(str(path), config=str(plain), quantization_config=config)
    single.save_pretrained(tmp_path / "saved")
    assert_same(Flux.from_pretrained(tmp_path / "saved"), model)


def test_layers_that_the_model_keeps_in_fp32_stay_so(plain, monkeypatch):
    monkeypatch.setattr(Flux, "_keep_in_fp32_modules", ["x_embedder"])
    config = FewbitsConfig("fp8")
    model = Flux.from_pretrained(plain, quantization_config=config, torch_dtype=torch.bfloat16)
    assert torch.equal(model.x_embedder.weight, flux().x_embedder.weight)
    assert quantized(model)[TO_Q].dtype == torch.bfloat16


@pytest.mark.parametrize("offload", DIFFUSERS_OFFLOADS.values(), ids=DIFFUSERS_OFFLOADS)
def test_offloading_keeps_the_outputs_and_the_packing(offload, model):
    expected, names = output(model), quantized(model).keys()
    offload(model)
    assert all(torch.equal(output(model), expected) for _ in range(2))
    assert quantized(model).keys() == names


def test_a_dequantized_model_saves_an_ordinary_folder(model, tmp_path):
    values = {name: weight.dequantize() for name, weight in quantized(model).items()}
    model.dequantize()
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    stored = safetensors.torch.load_file(tmp_path / WEIGHTS)
    assert all(torch.equal(stored[name], value) for name, value in values.items())


def test_damage_and_unusable_options_are_errors(model, plain, tmp_path):
    model.save_pretrained(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match="only as safetensors"):
        model.save_pretrained(tmp_path, safe_serialization=False)
    model.add_adapter(peft.LoraConfig(target_modules=["to_q"]))
    with pytest.raises(ValueError, match="has adapters"):
        model.save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

    with pytest.raises(ValueError, match=r"context_embedder\.weight' has shape \(32, 32\)"):
        Flux.from_pretrained(tmp_path, joint_attention_dim=16)
    data = before[tmp_path / WEIGHTS]
    (tmp_path / WEIGHTS).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(ValueError, match=r"the checksum of '.+' does not match"):
        Flux.from_pretrained(tmp_path)
    config = FewbitsConfig("fp8")
    with pytest.raises(ValueError, match="offloaded to the disk"):
        Flux.from_pretrained(plain, quantization_config=config, device_map={"": "disk"})
    flux().save_pretrained(tmp_path)
    state = flux().state_dict()
    state[TO_Q][0, 0] = torch.nan
    safetensors.torch.save_file(state, tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match=r"to_q\.weight' holds 1 NaN"):
        Flux.from_pretrained(tmp_path, quantization_config=config)
    del state[TO_Q]
    safetensors.torch.save_file(state, tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match=f"lacks '{TO_Q}'"):
        Flux.from_pretrained(tmp_path, quantization_config=config)


def test_a_version_1_folder_opens():
    model = diffusers.PriorTransformer.from_pretrained(FIXTURES / "diffusers-v1")
    values = safetensors.torch.load_file(FIXTURES / "diffusers-v1-values.safetensors")
    assert {str(weight.scheme) for weight in quantized(model).values()} == {"nvfp4", "fp8"}
    torch.testing.assert_close(dict(model.state_dict()), values, rtol=0, atol=0)


@pytest.fixture(scope="module")
def pipeline_folder(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"vocab_size": 9, "d_model": 32, "d_ff": 32, "d_kv": 16, "num_layers": 1}
    vae = diffusers.AutoencoderKL(
        block_out_channels=(32,), latent_channels=1, shift_factor=0.1, sample_size=4
    )
    parts = dict.fromkeys(["text_encoder", "tokenizer", "tokenizer_2"])
    parts["text_encoder_2"] = transformers.T5EncoderModel(transformers.T5Config(**sizes))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    folder = tmp_path_factory.mktemp("pipeline")
    diffusers.FluxPipeline(scheduler, vae, transformer=flux(), **parts).save_pretrained(folder)
    return folder


def pipeline_from(folder, **options):
    absent = dict.fromkeys(["text_encoder", "tokenizer", "tokenizer_2"])
    return diffusers.FluxPipeline.from_pretrained(folder, **absent, **options)


@torch.no_grad()
def image(pipeline):
    text = pipeline.text_encoder_2(torch.tensor([[3, 4, 5]])).last_hidden_state
    options = {"height": 4, "width": 4, "num_inference_steps": 2, "output_type": "pt"}
    options["generator"] = torch.Generator().manual_seed(0)
    return pipeline(prompt_embeds=text, pooled_prompt_embeds=text[:, 0], **options).images


MODELS = "transformer", "text_encoder_2", "vae"
PIPELINE_CONFIGS = {
    "alone": (FewbitsConfig("fp8"), MODELS[:1]),
    "mapping": ({"quant_mapping": dict.fromkeys(MODELS[:2], FewbitsConfig("fp8"))}, MODELS[:2]),
    "backend": ({"quant_backend": "fewbits", "quant_kwargs": {"scheme": "fp8"}}, MODELS),
}


@pytest.mark.parametrize(("config", "names"), PIPELINE_CONFIGS.values(), ids=PIPELINE_CONFIGS)
def test_a_pipeline_is_quantized_saved_and_loaded(config, names, pipeline_folder, tmp_path):
    expected = pipeline_from(pipeline_folder)
    for name in names:
        quantize_model(getattr(expected, name), "fp8", progress=False)
    if isinstance(config, dict):
        config = diffusers.PipelineQuantizationConfig(**config)
    first = pipeline_from(pipeline_folder, quantization_config=config)
    first.save_pretrained(tmp_path)
    for pipeline in first, pipeline_from(tmp_path):
        assert [name for name in MODELS if quantized(getattr(pipeline, name))] == list(names)
        assert torch.equal(image(pipeline), image(expected))


def test_lora_trains_loads_offloads_and_fuses(model, pipeline_folder, tmp_path):
    torch.manual_seed(0)
    model.add_adapter(peft.LoraConfig(r=4, lora_alpha=4, target_modules=["to_q", "to_v"]))
    output.__wrapped__(model).square().sum().backward()
    torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.3).step()
    diffusers.FluxPipeline.save_lora_weights(tmp_path, peft.get_peft_model_state_dict(model))

    pipeline, expected = (
        pipeline_from(pipeline_folder, quantization_config=FewbitsConfig("nvfp4")) for _ in range(2)
    )
    expected.transformer.dequantize()
    without, names = image(pipeline), quantized(pipeline.transformer).keys()
    for each in pipeline, expected:
        each.load_lora_weights(tmp_path)
    assert torch.equal(output(pipeline.transformer), output(model))
    assert (image(expected) - without).abs().max() > 1e-3
    pipeline.enable_model_cpu_offload(device="cpu")
    torch.testing.assert_close(image(pipeline), image(expected), rtol=0, atol=1e-5)
    pipeline.unload_lora_weights()
    assert torch.equal(image(pipeline), without)

    pipeline.remove_all_hooks()  # or diffusers would offload again, and ask for an accelerator
    pipeline.load_lora_weights(tmp_path)
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    pipeline.save_pretrained(tmp_path / "fused")
    fused = pipeline_from(tmp_path / "fused")
    torch.testing.assert_close(image(fused), image(expected), rtol=0, atol=1e-5)
    assert len(quantized(fused.transformer)) == len(names) - 4
