"""meta-init with transformers, Lightning and the sibling packages."""

import copy
import runpy
import sys
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from torch import nn

from fewbits.dtype_guard import DTypeInvariantTensor, ParallelParameter, guard
from fewbits.fp_quant import QuantizedTensor, quantize, quantize_model
from fewbits.meta_init import init_meta_context, is_on_meta_device, materialize_module

PACKAGE = Path(__file__).parents[2] / "packages" / "meta-init"
sys.path.append(str(PACKAGE / "benchmarks"))

from eager_comparison import differences, differences_from_eager, eager_and_deferred  # noqa: E402
from small_architectures import builder  # noqa: E402

ARCHITECTURES = """
    albert bart beit bert bloom clip codegen convnext deberta-v2 deepseek_v3 dinov2 distilbert
    electra falcon falcon_mamba gemma2 gemma3_text gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite
    jamba llama longformer mamba mamba2 marian mistral mixtral mobilenet_v2 modernbert mpt olmo2 opt
    phi qwen2 qwen3_moe roberta rwkv siglip stablelm t5 vit wav2vec2 whisper xlnet
""".split()  # noqa: SIM905


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_an_architecture_is_bitwise_the_eager_one(model_type):
    assert differences_from_eager(builder(model_type)) == []


def llama(**options):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 99}
    config = transformers.LlamaConfig(num_attention_heads=4, tie_word_embeddings=True, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, **options)


TOKENS = torch.arange(8)[None]


def test_a_bf16_llama_with_more_tokens_gives_the_eager_logits():
    def build():
        model = llama(dtype=torch.bfloat16)
        model.resize_token_embeddings(120, mean_resizing=False)
        return model

    eager, model = eager_and_deferred(build)
    assert model.device.type == "meta"
    assert differences(eager, materialize_module(model)) == []
    assert torch.equal(model(TOKENS).logits, eager(TOKENS).logits)


def test_a_70b_llama_is_recorded_and_its_last_norm_made():
    config = transformers.LlamaConfig(
        hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64
    )
    with init_meta_context():
        model = transformers.LlamaForCausalLM(config)
    assert model.num_parameters() > 70e9
    assert materialize_module(model.model.norm).weight.sum() == 8192


@pytest.mark.filterwarnings("error:materialize_module")
@pytest.mark.parametrize("shard_size", ["1GB", "50KB"])
def test_save_pretrained_loads_as_from_pretrained_does(tmp_path, shard_size):
    llama().save_pretrained(tmp_path, max_shard_size=shard_size)
    with init_meta_context():
        model = llama()
    materialize_module(model, checkpoint=tmp_path)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model(TOKENS).logits, expected(TOKENS).logits)


def test_a_new_head_is_initialised_and_reported(tmp_path):
    trained = llama()
    trained.save_pretrained(tmp_path)
    eager, model = eager_and_deferred(
        lambda: transformers.LlamaForSequenceClassification(trained.config)
    )
    with pytest.warns(UserWarning, match=r"initialised: score\.weight\.$"):
        materialize_module(model, checkpoint=tmp_path)
    assert torch.equal(model.score.weight, eager.score.weight)
    assert differences(trained.model, model.model) == []


def test_transform_quantizes_as_quantizing_the_eager_model_does():
    def to_nvfp4(name, tensor):
        return quantize(tensor, "nvfp4") if name.endswith("proj.weight") else tensor

    eager, model = eager_and_deferred(llama)
    weight = model.model.layers[1].mlp.up_proj.weight
    materialize_module(model, transform=to_nvfp4)
    for name, layer in eager.named_modules():
        if name.endswith("proj"):
            layer.weight = nn.Parameter(quantize(layer.weight, "nvfp4"), requires_grad=False)
    assert weight is model.model.layers[1].mlp.up_proj.weight
    assert type(weight) is QuantizedTensor
    assert isinstance(weight, nn.Parameter)
    assert not weight.requires_grad
    assert torch.equal(copy.deepcopy(model)(TOKENS).logits, eager(TOKENS).logits)
    assert torch.equal(model.bfloat16()(TOKENS).logits, eager.bfloat16()(TOKENS).logits)


class Parallel(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = ParallelParameter(torch.randn(4, 6))
        self.weight.mark_as_sharded((0, 1), (), (8, 6))
        self.weight.mark_as_tied("weight", (0, 2), None, self)
        self.gate = ParallelParameter(DTypeInvariantTensor(torch.rand(3)))
        self.register_buffer("inv_freq", DTypeInvariantTensor(torch.rand(5)))
        nn.init.trunc_normal_(self.weight)


@pytest.mark.parametrize("then", [lambda m: m, copy.deepcopy, lambda m: guard(m).half()])
def test_dtype_guards_classes_and_metadata_survive(then):
    eager, model = map(then, eager_and_deferred(Parallel))
    assert isinstance(model.weight, ParallelParameter)
    assert model.weight.is_meta
    with pytest.raises(RuntimeError, match="Cannot convert the type"):
        model.inv_freq.half()
    assert differences(eager, materialize_module(model)) == []
    assert model.weight.get_sharded_info().unsharded_shape == (8, 6)
    assert model.weight.get_tied_info().root_module is model
    assert type(model.inv_freq) is DTypeInvariantTensor


def test_metadata_reaches_transform_and_stays_on_its_result():
    def shard(name, tensor):
        return tensor[:2] if tensor.is_sharded else tensor

    eager, model = eager_and_deferred(Parallel)
    materialize_module(model, transform=shard)
    assert torch.equal(model.weight, eager.weight[:2])
    assert type(model.weight) is ParallelParameter
    assert model.weight.is_tied


class Lit(lightning.LightningModule):
    def __init__(self, depth):
        super().__init__()
        self.save_hyperparameters()
        self.layer = nn.Sequential(*(nn.Linear(4, 4) for _ in range(self.hparams.depth)))

    def training_step(self, batch, _):
        return self.layer(batch).square().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class LitThatMaterializes(Lit):
    def configure_model(self):
        self.was_deferred = is_on_meta_device(self)
        materialize_module(self)


def test_lightnings_interface():
    with init_meta_context():
        model = Lit(3)
        assert type(model) is Lit
        assert model.hparams.depth == 3
        assert model.layer[0].weight.device.type == "meta"
        assert is_on_meta_device(model)
        assert materialize_module(model) is model
        assert model.layer[0].weight.device.type == "cpu"
    assert not is_on_meta_device(Lit(3))


@pytest.mark.parametrize("kind", [Lit, LitThatMaterializes])
def test_a_trainer_fits_a_deferred_model_bitwise_as_the_eager_one(tmp_path, kind):
    models = eager_and_deferred(lambda: kind(2))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    for model in models:
        trainer = lightning.Trainer(
            max_epochs=2, accelerator="cpu", default_root_dir=tmp_path, **quiet
        )
        trainer.fit(model, torch.utils.data.DataLoader(torch.eye(4), batch_size=2))
    assert differences(*models) == []
    assert kind is Lit or models[1].was_deferred


def test_the_example_runs(capsys):
    runpy.run_path(PACKAGE / "examples" / "one_layer.py", run_name="__main__")
    assert "equal to the eager model: True" in capsys.readouterr().out


def test_quantizing_a_deferred_model_is_an_error():
    with init_meta_context():
        model = nn.Sequential(nn.Linear(16, 16))
    with pytest.raises(ValueError, match="is on the meta device"):
        quantize_model(model, "nvfp4")
