"""Shrinks any of transformers' default configurations until its model builds in a moment."""

import copy
import itertools

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

MODEL_TYPES = list(MODEL_MAPPING_NAMES)

_DEPTHS = """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth
    num_decoder_layers num_encoder_layers"""
_WIDTHS = "hidden_size d_model n_embd embed_dim emb_dim dim embedding_size hidden_dim"
_INNER_WIDTHS = """intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner d_inner
    moe_intermediate_size shared_expert_intermediate_size mlp_dim ffn_hidden_size
    expert_ffn_hidden_size intermediate_size_mlp"""
_HEADS = """num_attention_heads num_key_value_heads n_head n_heads num_heads
    encoder_attention_heads decoder_attention_heads"""
_EXPERTS = "num_experts num_local_experts n_routed_experts moe_num_experts"
_VOCABULARIES = "vocab_size vocab_size_per_layer_input entity_vocab_size"


def _limits(*groups):
    return {name: limit for names, limit in groups for name in names.split()}


_NARROW = _limits((_WIDTHS, 64), (_INNER_WIDTHS, 48), (_HEADS, 4), ("head_dim d_kv", 16))
_FEW = _limits((_EXPERTS, 8), (_VOCABULARIES, 320), ("max_position_embeddings", 512))
_SHALLOW = _limits((_DEPTHS, 2))

# Not every configuration survives every cut, so these are tried in turn.
CUTS = [
    _NARROW | _FEW | _SHALLOW,
    _NARROW | _FEW,
    _limits((_INNER_WIDTHS, 48)) | _FEW | _SHALLOW,
    _limits((_INNER_WIDTHS, 48)) | _FEW,
    _SHALLOW,
    {},
]


# Some default configurations leave a size open that their model needs.
_OPEN_SIZES = {
    "head_dim": 16,
    "num_key_value_heads": 4,
    "vocab_size": 320,
    "prediction_length": 4,
    "context_length": 4,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
}


def _shrink(config, limits, open_sizes):
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value, limits, open_sizes)
        elif value is None and name in open_sizes:
            setattr(config, name, open_sizes[name])
        elif type(value) is int and value > limits.get(name, value):
            setattr(config, name, limits[name])
        elif (
            type(value) is int
            and name.endswith(("_token_id", "pad_index"))
            and "vocab_size" in limits
        ):
            setattr(config, name, min(value, 1))
    return config


def skeleton(model_type, auto_class=transformers.AutoModel, most_parameters=400_000_000):
    """The smallest working model of this type, on the meta device, and its configuration."""
    for open_sizes, limits in itertools.product([{}, _OPEN_SIZES], CUTS):
        try:
            config = _shrink(CONFIG_MAPPING[model_type](), limits, open_sizes)
            with torch.device("meta"):
                model = auto_class.from_config(copy.deepcopy(config))
        except ImportError:
            break
        except Exception:  # a default configuration can be incomplete in any way
            continue
        if model.num_parameters() <= most_parameters:
            return model, config
        if limits.keys() >= _SHALLOW.keys():  # the later cuts leave more
            break
    raise LookupError(f"{model_type} has no small configuration")


def builder(model_type):
    """A function that builds that model."""
    _, config = skeleton(model_type)
    return lambda: transformers.AutoModel.from_config(copy.deepcopy(config))
