"""The frameworks' own ways to save, on models that were quantized after they were made."""

import copy
import inspect
import json
import pickle
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers as hf
from tiny_models import TOKENS, assert_same_bits, build, logits, quantized, saved, tokenizer

from fewbits.fp_quant import dequantize_model, load, quantize_model, quantize_transform, save
from fewbits.fp_quant._frameworks import saving
from fewbits.fp_quant.hf import FewbitsConfig, save_pretrained
from fewbits.meta_init import init_meta_context, materialize_module


def in_nvfp4(model, part=None, scheme="nvfp4"):
    quantize_model(model if part is None else part, scheme, progress=False)
    return model


def nested(_):
    model = build("llama")
    return in_nvfp4(model, torch.nn.ModuleDict({"inner": model}))


def one_layer(_):
    model = build("mixtral")
    return in_nvfp4(model, model.model.layers[0].mlp)


def half_of_a_tie(_):
    model = build("llama")
    return in_nvfp4(model, model.lm_head, {"weight": "nvfp4"})


def from_a_file(folder):
    save(in_nvfp4(build("gpt2")), folder / "file")
    return load(build("gpt2"), folder / "file")


def materialized(_):
    with init_meta_context():
        model = build("llama")
    materialize_module(model, transform=quantize_transform(model, "mxfp4"))
    return model


def copied(_):
    model = in_nvfp4(build("llama"))
    twin = copy.deepcopy(model)
    dequantize_model(model)
    return twin


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    "make", [nested, one_layer, half_of_a_tie, from_a_file, materialized, copied]
)
def test_save_pretrained_gives_the_same_bits_and_leaves_the_model_alone(make, tmp_path):
    model = make(tmp_path)
    before = set(vars(model)), model.config.to_dict()
    model.save_pretrained(tmp_path / "out")
    assert (set(vars(model)), model.config.to_dict()) == before
    assert quantized(model)
    assert_same_bits(type(model).from_pretrained(tmp_path / "out"), model)


def test_the_inner_model_of_a_loaded_one_saves(tmp_path):
    model = saved("llama", tmp_path).from_pretrained(
        tmp_path, quantization_config=FewbitsConfig("fp8")
    )
    model.model.save_pretrained(tmp_path / "out")
    loaded = hf.AutoModel.from_pretrained(tmp_path / "out")
    assert len(quantized(loaded)) == 7
    assert torch.equal(loaded(TOKENS)[0], model.model(TOKENS)[0])


@pytest.mark.parametrize("route", ["quantize_model", "config", "config, inner model"])
def test_a_dequantized_model_saves_the_folder_of_one_that_never_was_quantized(route, tmp_path):
    architecture = saved("mixtral", tmp_path / "plain")
    options = {} if route == "quantize_model" else {"quantization_config": FewbitsConfig("nvfp4")}
    model = architecture.from_pretrained(tmp_path / "plain", **options)
    if not options:
        in_nvfp4(model).save_pretrained(tmp_path / "out", max_shard_size="20KB")
    dequantize_model(model.model if "inner" in route else model)
    model.save_pretrained(tmp_path / "out")
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    ours, plain = (
        safetensors.torch.load_file(tmp_path / name / "model.safetensors")
        for name in ("out", "plain")
    )
    assert ours.keys() == plain.keys()
    assert_same_bits(architecture.from_pretrained(tmp_path / "out"), model)
    if "inner" not in route:
        assert b"fewbits" not in pickle.dumps(model.half())


def test_saving_over_a_folder_replaces_its_weights_and_keeps_the_rest(tmp_path):
    model = saved("llama", tmp_path).from_pretrained(tmp_path)
    model.save_pretrained(tmp_path, variant="fp32")
    in_nvfp4(model).save_pretrained(tmp_path, max_shard_size="20KB")
    assert_same_bits(type(model).from_pretrained(tmp_path), model)
    model.save_pretrained(tmp_path)
    weights = [name for name in names_in(tmp_path) if name.startswith(("model", "."))]
    assert weights == ["model.fp32.safetensors", "model.safetensors"]
    assert (tmp_path / "tokenizer.json").is_file()


def test_a_given_state_dict_is_what_is_saved(tmp_path):
    other = in_nvfp4(build("llama", initializer_range=0.1), scheme="fp8")
    in_nvfp4(build("llama")).save_pretrained(tmp_path, state_dict=other.state_dict())
    assert_same_bits(type(other).from_pretrained(tmp_path), other)


def test_a_failed_save_leaves_no_folder_or_the_old_one(tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError("No space left on device")

    saved("llama", tmp_path / "old")
    before = {path: path.read_bytes() for path in (tmp_path / "old").iterdir()}
    monkeypatch.setattr(hf.modeling_utils, "safe_save_file", full_disk)
    for name in "old", "new":
        with pytest.raises(OSError, match="No space"):
            in_nvfp4(build("llama")).save_pretrained(tmp_path / name)
    assert names_in(tmp_path) == ["old"]
    assert {path: path.read_bytes() for path in (tmp_path / "old").iterdir()} == before


def trainer_of(model, folder):
    settings = hf.TrainingArguments(
        folder, max_steps=4, save_steps=2, learning_rate=0.1, use_cpu=True, disable_tqdm=True
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    return hf.Trainer(model, settings, train_dataset=rows)


def test_the_trainer_saves_and_resumes(tmp_path):
    model, resumed = in_nvfp4(build("llama")), in_nvfp4(build("llama"))
    trainer = trainer_of(model, tmp_path)
    trainer.train()
    trainer.save_model(tmp_path / "final")
    assert not torch.equal(logits(model.eval()), logits(resumed))
    for name in "final", "checkpoint-4":
        assert_same_bits(type(model).from_pretrained(tmp_path / name), model)
    trainer_of(resumed, tmp_path / "again").train(str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(logits(resumed.eval()), logits(model))
    with pytest.raises(RuntimeError, match="differs from the model's"):
        trainer_of(in_nvfp4(build("llama"), scheme="mxfp4"), tmp_path / "other").train(
            str(tmp_path / "checkpoint-2")
        )


def test_a_sentence_transformer_with_a_dense_layer_saves(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    build("bert").bert.save_pretrained(tmp_path / "bert")
    words = tokenizer()
    words.pad_token = words.eos_token
    words.save_pretrained(tmp_path / "bert")
    model = SentenceTransformer(str(tmp_path / "bert"), device="cpu").append(Dense(64, 32))
    in_nvfp4(model, scheme={"linear": "fp8", "*": "nvfp4"})
    assert any("linear" in name for name in quantized(model))
    model.save(str(tmp_path / "out"), create_model_card=False)
    loaded = SentenceTransformer(str(tmp_path / "out"), device="cpu")
    assert quantized(loaded).keys() == {n for n in quantized(model) if "linear" not in n}
    assert all(map(torch.equal, loaded.parameters(), model.parameters()))
    torch.testing.assert_close(loaded.encode(["few bits"]), model.encode(["few bits"]))


def test_a_diffusers_model_saves_its_values(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.DiTTransformer2DModel(2, 16, 4, num_layers=1, sample_size=4)
    in_nvfp4(model, model.transformer_blocks[0])
    with pytest.warns(UserWarning, match=r"full size.*fewbits\.fp_quant\.save"):
        model.save_pretrained(tmp_path)
    assert quantized(model)
    assert all(
        map(torch.equal, type(model).from_pretrained(tmp_path).parameters(), model.parameters())
    )


def test_a_new_process_refuses_the_folder_without_us_and_saves_with_no_more_imports(tmp_path):
    model = in_nvfp4(build("llama"))
    model.save_pretrained(tmp_path / "packed")
    saved("llama", tmp_path / "plain")
    script = """if True:
        import pytest
        from transformers import LlamaForCausalLM as Model
        with pytest.raises(RuntimeError, match="mismatched_sizes"):
            Model.from_pretrained("packed")
        from fewbits.fp_quant import quantize_model
        model = Model.from_pretrained("plain")
        quantize_model(model, "nvfp4")
        model.save_pretrained("out")
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_same_bits(type(model).from_pretrained(tmp_path / "out"), model)


def test_what_a_folder_cannot_hold_is_refused(tmp_path):
    model = in_nvfp4(build("llama"))
    state, name = model.state_dict(), "model.norm.weight"
    with pytest.raises(ValueError, match="not a tensor with values"):
        model.save_pretrained(tmp_path / "out", state_dict=state | {name: state[name].to("meta")})
    state[name].device_mesh = None  # as a DTensor has
    with pytest.raises(ValueError, match="is sharded"):
        model.save_pretrained(tmp_path / "out", state_dict=state)
    with pytest.raises(ValueError, match="format must be"):
        save_pretrained(model, tmp_path / "out", format="gguf")
    with pytest.raises(TypeError, match="must be a PreTrainedModel"):
        save_pretrained(model.lm_head, tmp_path / "out")
    model.hf_quantizer = object()
    with pytest.raises(ValueError, match="both fewbits and object"):
        model.save_pretrained(tmp_path / "out")
    assert names_in(tmp_path) == []


def test_an_offloaded_or_sharded_diffusers_model_is_not_saved(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    model = in_nvfp4(diffusers.DiTTransformer2DModel(2, 16, 4, num_layers=1, sample_size=4))
    model.proj_out_2.to("meta")
    with pytest.raises(ValueError, match="is offloaded"), pytest.warns(UserWarning, match="size"):
        model.save_pretrained(tmp_path / "out")
    model.proj_out_2.bias.device_mesh = None  # as a DTensor has
    with pytest.raises(ValueError, match="is sharded"), pytest.warns(UserWarning, match="size"):
        model.save_pretrained(tmp_path / "out")
    assert names_in(tmp_path) == []


def test_unpickling_a_model_teaches_the_process_to_save_it(tmp_path, monkeypatch):
    model = in_nvfp4(build("llama"))
    # As in a process that has not quantized anything.
    original = inspect.unwrap(hf.PreTrainedModel.save_pretrained)
    monkeypatch.setattr(hf.PreTrainedModel, "save_pretrained", original)
    monkeypatch.setattr(saving, "_wrapped", saving._wrapped - {hf.PreTrainedModel})
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path)
    assert_same_bits(type(model).from_pretrained(tmp_path), model)
