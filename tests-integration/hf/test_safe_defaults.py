"""What quantize_model leaves alone, over transformers' architectures, by what they say of it."""

import json
import warnings
from unittest import mock

import pytest
import torch
import transformers as hf
from tiny_models import quantized
from torch import nn
from transformers.models.auto import modeling_auto as auto

from fewbits.fp_quant import quantize_model
from fewbits.fp_quant._cli.main import main
from fewbits.fp_quant._weights.choices import choose_weights
from fewbits.fp_quant.hf import FewbitsConfig

TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 99}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2}
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "image_size": 8}
VISION |= {"num_attention_heads": 2, "patch_size": 4}
DEPTHS = "num_hidden_layers", "num_layers", "depth", "encoder_layers", "decoder_layers"


def llava():
    vision, text = hf.CLIPVisionConfig(**VISION), hf.LlamaConfig(**TEXT)
    return hf.LlavaForConditionalGeneration(hf.LlavaConfig(vision_config=vision, text_config=text))


def qwen2_moe():
    sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "num_experts": 4}
    return hf.Qwen2MoeForCausalLM(hf.Qwen2MoeConfig(**TEXT, **sizes))


def phimoe():
    return hf.PhimoeForCausalLM(hf.PhimoeConfig(**TEXT, num_local_experts=4))


@pytest.mark.parametrize(
    ("build", "part", "role"),
    [
        (qwen2_moe, "shared_expert_gate", "router or gate"),
        (qwen2_moe, "gate", "router or gate"),
        (phimoe, "router", "router or gate"),
        (llava, "vision_tower", "vision or audio tower"),
        (llava, "multi_modal_projector", "multimodal projector"),
    ],
)
def test_it_is_left_alone_and_reported_unless_a_pattern_names_it(build, part, role):
    model = build()
    report = quantize_model(model, "nvfp4", progress=False)
    assert quantized(model)
    assert not [name for name in quantized(model) if f".{part}." in name]
    model = build()
    quantize_model(model, {part: "fp8", "*": "nvfp4"}, progress=False)
    taken = {name for name, weight in quantized(model).items() if str(weight.scheme) == "fp8"}
    assert taken
    assert all(f".{part}." in name and report.skipped[name] == role for name in taken)
    assert model(torch.tensor([[1, 2, 3]])).logits.isfinite().all()


def test_a_pattern_that_also_matches_the_language_model_does_not_name_the_tower():
    report = quantize_model(llava(), {"q_proj": "fp8"}, progress=False)
    assert [layer.name.split(".")[1] for layer in report.layers] == ["language_model"]


def test_the_command_and_from_pretrained_choose_alike_and_the_command_says_so(tmp_path, capsys):
    (model := llava()).save_pretrained(tmp_path / "plain")
    quantize_model(model, "nvfp4", progress=False)
    options = {"quantization_config": FewbitsConfig("nvfp4")}
    loaded = type(model).from_pretrained(tmp_path / "plain", **options)
    assert quantized(loaded).keys() == quantized(model).keys()
    arguments = ["convert", str(tmp_path / "plain"), str(tmp_path / "out"), "--force", "--quiet"]
    assert main([*arguments, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["schemes"] == {"nvfp4": len(quantized(model))}
    assert result["left_alone"]["model.multi_modal_projector.linear_1.weight"].endswith("projector")
    assert main(arguments) == 0
    assert "multimodal projector (2)" in capsys.readouterr().out


@pytest.mark.parametrize("kind", [hf.CLIPVisionModel, hf.CLIPVisionModelWithProjection])
def test_a_model_that_only_sees_is_quantized(kind):
    model = kind(hf.CLIPVisionConfig(**VISION))
    linears = sum(isinstance(module, nn.Linear) for module in model.modules())
    assert len(quantize_model(model, "nvfp4", progress=False).layers) == linears


def configs_of(config):
    yield config
    for name in config.sub_configs:
        if isinstance(inner := getattr(config, name, None), hf.PreTrainedConfig):
            yield from configs_of(inner)


def skeleton(name):
    """Four layers deep, or None where the default config does not make a model."""
    try:
        with warnings.catch_warnings(), torch.device("meta"):
            warnings.simplefilter("ignore")
            kind = getattr(hf, name)
            config = kind.config_class()
            for each in configs_of(config):
                vars(each).update({k: 4 for k in DEPTHS if (vars(each).get(k) or 0) > 4})
            return kind(config)
    except Exception:
        return None


def chosen_modules(model):
    return {
        slot.module
        for group, _ in choose_weights(model, "nvfp4", (), "search").chosen
        for slot in group
    }


@pytest.fixture(scope="module")
def architectures():
    """Each one's skeleton, and the modules whose weights would be quantized."""
    tables = [auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES]
    tables.append(auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES)
    names = sorted({name for table in tables for name in table.values()})
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):  # some ask it for kernels
        models = list(filter(None, map(skeleton, names)))
    return [(model, chosen_modules(model)) for model in models]


def test_no_layer_with_an_output_for_each_expert_is_quantized(architectures):
    """Such a layer, or one with a single output, decides which experts count."""
    checked, wrong = set(), set()
    for model, chosen in architectures:
        settings = [item for config in configs_of(model.config) for item in vars(config).items()]
        counts = {n for key, n in settings if key.endswith("experts") and type(n) is int and n > 1}
        for block in model.modules():
            if not any(name.endswith("experts") for name, _ in block.named_children()):
                continue
            for name, layer in block.named_modules():
                is_expert = name.startswith("shared_expert.")  # its width may equal the count
                if (
                    isinstance(layer, nn.Linear)
                    and layer.out_features in {1, *counts}
                    and not is_expert
                ):
                    checked.add(type(model))
                    wrong |= {(type(model).__name__, name)} if layer in chosen else set()
    assert not wrong
    assert len(checked) >= 10


def test_a_multimodal_model_is_quantized_as_its_language_model_alone_would_be(architectures):
    """transformers says which module is the decoder."""
    checked, wrong = 0, set()
    for model, chosen in architectures:
        if not {"vision_config", "audio_config"} & model.config.sub_configs.keys():
            continue
        decoder = model.get_decoder()
        if decoder in (model, model.base_model) or model.config.is_encoder_decoder:
            continue  # it has no module for the language model alone
        alone = chosen_modules(decoder)
        odd = chosen ^ alone
        wrong |= {(type(model).__name__, n) for n, layer in model.named_modules() if layer in odd}
        checked += bool(alone)
    assert not wrong
    assert checked >= 60


def test_most_of_every_language_model_is_still_quantized(architectures):
    wrong = set()
    for model, chosen in architectures:
        decoder = model.get_decoder()
        layers = [m for m in decoder.modules() if isinstance(m, nn.Linear)]
        layers = [m for m in layers if m is not model.get_output_embeddings()]
        kept = sum(layer.weight.numel() for layer in layers if layer not in chosen)
        is_text_only = not model.config.sub_configs
        if is_text_only and kept > 0.2 * sum(layer.weight.numel() for layer in layers):
            wrong.add(type(model).__name__)
    assert not wrong
    assert len(architectures) >= 200
