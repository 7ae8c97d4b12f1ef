"""Each private name of transformers and PEFT that we use still means what we take it to mean."""

import peft
import pytest
import torch
import transformers as hf
from tiny_models import build, saved
from transformers.quantizers import HfQuantizer

from fewbits.fp_quant._internals import modules_kept_in_fp32
from fewbits.fp_quant.hf import FewbitsConfig, _internals
from fewbits.fp_quant.hf._quantizer import FewbitsQuantizer


@pytest.mark.parametrize(
    ("key", "option"),
    [(_internals.ATTENTION, "attn_implementation"), (_internals.EXPERTS, "experts_implementation")],
)
def test_a_config_keeps_the_choice_of_kernels_under_our_key(key, option):
    assert vars(hf.MixtralConfig(**{option: "eager"}))[key] == "eager"


def test_from_pretrained_leaves_its_notes_under_our_keys(tmp_path):
    architecture = saved("mixtral", tmp_path)
    assert vars(architecture.from_pretrained(tmp_path))[_internals.WEIGHT_CONVERSIONS]
    model = architecture.from_pretrained(tmp_path, quantization_config=FewbitsConfig("fp8"))
    assert vars(model.config)[_internals.IS_QUANTIZED] is True


def test_a_model_is_built_from_its_config():
    model = _internals.build_model(hf.LlamaForCausalLM, build("llama").config)
    assert type(model) is hf.LlamaForCausalLM


def test_the_layers_that_stay_in_fp32_are_listed():
    model = build("t5")
    model.config.dtype = torch.float16
    assert _internals.dtype_overrides(model) == {"wo": torch.float32}


def test_a_diffusers_model_keeps_its_config_and_its_fp32_layers_where_we_look():
    import diffusers

    model = diffusers.PriorTransformer(1, 16, num_layers=1, embedding_dim=16)
    assert vars(model)[_internals.DIFFUSERS_CONFIG] is model.config
    assert "time_embedder" in modules_kept_in_fp32(diffusers.WanTransformer3DModel)


def test_the_tensors_that_a_checkpoint_may_lack_are_listed():
    model, name = build("marian"), "model.encoder.embed_positions.weight"
    assert name in _internals.names_never_saved(model)
    assert name in _internals.patterns_that_may_be_missing(model)


def test_a_model_says_when_it_has_adapters_of_its_own():
    model = build("llama")
    assert not _internals.has_own_adapters(model)
    model.add_adapter(peft.LoraConfig())
    assert _internals.has_own_adapters(model)


def test_an_adapter_follows_the_dtype_of_its_base_layer():
    model = peft.get_peft_model(build("llama"), peft.LoraConfig())
    layer = model.get_base_model().model.layers[0].self_attn.q_proj
    layer.base_layer.bfloat16()
    _internals.move_adapter_to_base_layer(layer, "default")
    assert layer.lora_A.default.weight.dtype == torch.bfloat16


def test_every_method_of_our_quantizer_overrides_one_of_transformers():
    ours = FewbitsQuantizer.__mro__[: FewbitsQuantizer.__mro__.index(HfQuantizer)]
    methods = {name for kind in ours for name, value in vars(kind).items() if callable(value)}
    assert "_dequantize" in methods
    assert {name for name in methods if not hasattr(HfQuantizer, name)} == set()
