"""Any transformers architecture with its default config, shrunk to a few megabytes."""

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tiny_models import tokenizer

WIDTH, LAYERS = 128, 2
_SIZES = {
    WIDTH: "hidden_size d_model n_embd embed_dim out_hidden_size moe_intermediate_size q_lora_rank "
    "kv_lora_rank projection_dim output_dim vision_output_dim projector_input_dim embedding_size "
    "projector_output_dim projector_hidden_size text_hidden_size word_embed_proj_dim "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size mamba_d_ssm dim",
    256: "intermediate_size intermediate_size_mlp ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff "
    "shared_expert_intermediate_size shared_intermediate_size ffn_hidden_size vocab_size "
    "vocab_size_per_layer_input max_position_embeddings dense_intermediate_size",
    64: "head_dim v_head_dim linear_key_head_dim linear_value_head_dim global_head_dim",
    32: "qk_rope_head_dim qk_nope_head_dim",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_attention_heads num_key_value_heads num_heads n_head n_heads encoder_attention_heads "
    "decoder_attention_heads linear_num_key_heads linear_num_value_heads num_experts_per_tok moe_k "
    "moe_topk",
    1: "n_group topk_group first_k_dense_replace",
}
SIZES = {key: size for size, keys in _SIZES.items() for key in keys.split()}
# Settings that vLLM reads and the default configs lack, and sizes that must agree.
_AS_ON_THE_HUB = {
    "deepseek_v3": {"topk_method": "noaux_tc"},
    "glm4_moe": {"head_dim": 64},
    "mamba2": {"num_heads": 8, "head_dim": 32},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "mlp"]},
    "lfm2": {"block_dim": WIDTH, "block_ff_dim": 256, "conv_dim": WIDTH}
    | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
}
_CLIP_TOWERS = "gemma3", "llava", "paligemma"
_DEPTHS = "num_hidden_layers", "num_layers", "n_layer", "depth", "encoder_layers", "decoder_layers"


def _shrunk(settings):
    depth = next((settings[key] for key in _DEPTHS if isinstance(settings.get(key), int)), None)
    result = {}
    for key, value in settings.items():
        if isinstance(value, dict) and key.endswith("config"):
            value = _shrunk(value)
        elif type(value) is int and key in _DEPTHS:
            value = LAYERS
        elif key in SIZES and (type(value) is int or (value is None and "expert" in key)):
            value = SIZES[key]
        elif type(value) is int and "token" in key and key.endswith(("_id", "_index")):
            value %= SIZES["vocab_size"]
        elif isinstance(value, list) and len(value) == depth:  # one layer of each kind
            value = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
        result[key] = value
    return result


def saved(architecture, folder, **changes):
    """Writes a random unquantized checkpoint in fp32."""
    kind = getattr(hf, architecture)
    settings = _shrunk(kind.config_class().to_dict())
    settings |= _AS_ON_THE_HUB.get(settings["model_type"], {}) | changes
    config = kind.config_class.from_dict(settings)
    with torch.device("meta"):
        assert sum(p.numel() for p in kind(config).parameters()) < 30e6, "It did not shrink."
    torch.manual_seed(0)
    model = kind(config)
    for parameter in model.parameters():  # unlike magnitudes, so that a wrong scale shows
        if parameter.ndim > 1:
            parameter.data.normal_(0, 0.02 * (1 + torch.rand(()).item()))
    model.save_pretrained(folder)
    # Like the hub's checkpoints, and unlike a model that transformers has just made.
    entries = load_file(folder / "model.safetensors")
    if kind.config_class.model_type in _CLIP_TOWERS:
        entries = {
            name.replace("_tower.", "_tower.vision_model."): t for name, t in entries.items()
        }
    save_file(entries, folder / "model.safetensors")
    tokenizer().save_pretrained(folder)
