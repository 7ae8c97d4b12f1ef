"""meta-init loads transformers' checkpoints. The oracle is ``from_pretrained``."""

import copy
import json
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from fewbits.meta_init import init_meta_context, materialize_module

sys.path.append(str(Path(__file__).parents[2] / "packages" / "meta-init" / "benchmarks"))

from eager_comparison import differences, eager_and_deferred
from pretrained_comparison import differences_from_pretrained, problems_of, small_model

LM, SEQ2SEQ = hf.AutoModelForCausalLM, hf.AutoModelForSeq2SeqLM


def saved(model_type, auto_class, folder, edit=None):
    model, config = small_model(model_type, auto_class)
    model.save_pretrained(folder)
    if edit:
        state = load_file(folder / "model.safetensors")
        edit(state)
        save_file({name: it.clone() for name, it in state.items()}, folder / "model.safetensors")
    return config


def assert_refused(auto_class, config, checkpoint, message, error=ValueError, **options):
    eager, model = eager_and_deferred(
        lambda: auto_class.from_config(copy.deepcopy(config), **options)
    )
    with pytest.raises(error, match=message):
        materialize_module(model, checkpoint=checkpoint)
    assert model.all_tied_weights_keys == eager.all_tied_weights_keys
    assert differences(eager, materialize_module(model)) == []


# Renamed layers, stacked experts, moved towers, a fused matrix that is split, and a transposed one.
# packages/meta-init/benchmarks/sweep_checkpoints.py tries all the others.
@pytest.mark.parametrize("model_type", ["vit", "mixtral", "llava", "nomic_bert", "qwen3_vl_moe"])
def test_an_architecture_loads_with_and_without_its_head(model_type, tmp_path):
    assert problems_of(model_type, tmp_path) == []


def test_a_name_on_the_hub():
    name = "HuggingFaceTB/SmolLM2-135M"
    config = hf.AutoConfig.from_pretrained(name, num_hidden_layers=1)
    assert differences_from_pretrained(hf.AutoModel, config, name) == []


def test_a_sharded_model_on_the_hub_is_fetched_from_one_commit(tmp_path, monkeypatch):
    model, config = small_model("mixtral", LM)
    model.save_pretrained(tmp_path / "commit", max_shard_size="300KB")
    fetched = {}

    def download(name, file, revision=None):
        if name != "our/model" or not (tmp_path / "commit" / file).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError(file)
        fetched[file] = revision
        return str(tmp_path / "commit" / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_refused(LM, config, "our/typo", "no file or folder 'our/typo'", FileNotFoundError)
    with init_meta_context():
        loaded = LM.from_config(config)
    materialize_module(loaded, checkpoint="our/model")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    index = json.loads((tmp_path / "commit" / "model.safetensors.index.json").read_text())
    assert {fetched[shard] for shard in index["weight_map"].values()} == {"commit"}


def test_gpt2s_layout_without_a_prefix_and_with_stored_masks(tmp_path):
    def add_mask(state):
        state["h.0.attn.bias"] = torch.ones(1, 1, 8, 8)

    config = saved("gpt2", hf.AutoModel, tmp_path, add_mask)
    assert differences_from_pretrained(LM, config, tmp_path) == []


def test_berts_old_names_and_a_tensor_that_is_stored_under_both(tmp_path):
    def rename(state):
        for name in [name for name in state if name.endswith("LayerNorm.weight")]:
            state[name.removesuffix("weight") + "gamma"] = state.pop(name)

    config = saved("bert", hf.AutoModel, tmp_path, rename)
    assert differences_from_pretrained(hf.AutoModel, config, tmp_path) == []
    state = load_file(tmp_path / "model.safetensors")
    state["embeddings.LayerNorm.weight"] = state["embeddings.LayerNorm.gamma"] + 1
    save_file(state, tmp_path / "model.safetensors")
    assert_refused(hf.AutoModel, config, tmp_path, "LayerNorm.weight.* differ")


def separate_head(state):
    state["lm_head.weight"] = state["shared.weight"] + 1
    state["encoder.embed_tokens.weight"] = state["shared.weight"]


def test_flan_t5s_head_is_untied_and_its_sensitive_layers_stay_in_float32(tmp_path):
    config = saved("t5", SEQ2SEQ, tmp_path, separate_head)
    assert differences_from_pretrained(SEQ2SEQ, config, tmp_path, dtype=torch.float16) == []


def test_an_error_restores_ties_and_dtypes(tmp_path):
    def damage(state):
        separate_head(state)
        state["encoder.final_layer_norm.weight"][0] = 1e6

    config = saved("t5", SEQ2SEQ, tmp_path, damage)
    assert_refused(SEQ2SEQ, config, tmp_path, "too large", dtype=torch.float16)


EXPERT = "model.layers.1.block_sparse_moe.experts.3."


@pytest.mark.parametrize(
    ("dropped", "message"),
    [("w1", r"cannot make .*gate_up_proj' from 15 tensors"), ("w2", r"down_proj' has shape \(7,")],
)
def test_a_missing_expert_is_an_error(tmp_path, dropped, message):
    config = saved("mixtral", LM, tmp_path, lambda state: state.pop(f"{EXPERT}{dropped}.weight"))
    assert_refused(LM, config, tmp_path, message)


def test_an_expert_of_codes_is_not_promoted_by_its_neighbours(tmp_path):
    def quantize(state):
        state[f"{EXPERT}w2.weight"] = state[f"{EXPERT}w2.weight"].to(torch.int8)

    assert_refused(LM, saved("mixtral", LM, tmp_path, quantize), tmp_path, "is I8")


def test_another_architectures_checkpoint_is_an_error(tmp_path):
    saved("phi3", LM, tmp_path)  # the same embeddings and norms, but fused layers
    config = small_model("phi", LM)[1]
    assert_refused(LM, config, tmp_path, r"does not fit.*input_layernorm|does not fit.*_proj")


def test_a_bare_state_dict_is_not_converted(tmp_path, monkeypatch):
    from transformers import conversion_mapping, core_model_loading

    model, config = small_model("llama", LM)
    turn = core_model_loading.WeightConverter("o_proj", "o_proj", [core_model_loading.Transpose()])
    monkeypatch.setattr(conversion_mapping, "get_checkpoint_conversion_mapping", lambda _: [turn])
    save_file(model.state_dict(), tmp_path / "state.safetensors")
    with init_meta_context():
        loaded = LM.from_config(config)
    materialize_module(loaded, checkpoint=tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
