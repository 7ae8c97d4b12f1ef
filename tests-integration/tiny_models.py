"""Small random transformers models of every kind, and inputs for them."""

import tokenizers
import torch
import transformers as hf

from fewbits.fp_quant import QuantizedTensor

TOKENS = torch.tensor([[5, 17, 3, 42, 8], [9, 9, 61, 2, 30]])
_ENCODER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
_ENCODER |= {"num_attention_heads": 2}
_DECODER = _ENCODER | {"vocab_size": 99, "num_key_value_heads": 1, "max_position_embeddings": 48}
_SEQUENCES = {"vocab_size": 99, "d_model": 64, "decoder_start_token_id": 0}
_SEQUENCES |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
for _side in "encoder", "decoder":
    _SEQUENCES |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 96}
_WHISPER = _SEQUENCES | {"num_mel_bins": 8, "max_source_positions": 6}
_WHISPER |= {"begin_suppress_tokens": None}
_KINDS = {
    "llama": ("LlamaForCausalLM", _DECODER | {"tie_word_embeddings": True}),
    "untied": ("LlamaForCausalLM", _DECODER),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 99, "n_embd": 64, "n_layer": 1, "n_head": 2}),
    "mixtral": ("MixtralForCausalLM", _DECODER | {"num_local_experts": 3}),
    "gpt-oss": ("GptOssForCausalLM", _DECODER | {"head_dim": 32, "num_local_experts": 4}),
    "bert": ("BertForMaskedLM", _ENCODER | {"vocab_size": 99}),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 99, "d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 1}
        | {"decoder_start_token_id": 0},
    ),
    "marian": ("MarianMTModel", _SEQUENCES | {"max_position_embeddings": 48}),
    "vit": ("ViTForImageClassification", _ENCODER | {"image_size": 8, "patch_size": 4}),
    "whisper": ("WhisperForConditionalGeneration", _WHISPER),
}
KINDS = list(_KINDS)
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}assistant:"


def build(kind, **changes):
    name, settings = _KINDS[kind]
    architecture = getattr(hf, name)
    torch.manual_seed(0)
    return architecture(architecture.config_class(**settings | changes)).eval()


def tokenizer():
    """One token for each printable ASCII character, and one for the escape character."""
    letters = ["<end>", "<unknown>", "\n", "\x1b", *map(chr, range(32, 127))]
    vocabulary = {letter: index for index, letter in enumerate(letters)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unknown>"))
    inner.decoder = tokenizers.decoders.Fuse()
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>")


def saved(kind, folder, dtype=torch.float32, **changes):
    """Writes a plain checkpoint, and returns its class."""
    model = build(kind, **changes).to(dtype)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return type(model)


@torch.no_grad()
def logits(model):
    shapes = {"pixel_values": (2, 3, 8, 8), "input_features": (2, 8, 12)}
    name, data = model.main_input_name, TOKENS
    if name in shapes:
        data = torch.randn(shapes[name], generator=torch.Generator().manual_seed(0)).to(model.dtype)
    inputs = {name: data} | (
        {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    )
    return model(**{name: value.to(model.device) for name, value in inputs.items()}).logits


def quantized(model):
    return {n: t for n, t in model.state_dict().items() if isinstance(t, QuantizedTensor)}


def assert_same_bits(model, other):
    mine, theirs = model.state_dict(), other.state_dict()
    assert mine.keys() == theirs.keys()
    assert quantized(model).keys() == quantized(other).keys()
    for name, tensor in mine.items():
        assert (tensor.dtype, tensor.shape) == (theirs[name].dtype, theirs[name].shape), name
        assert torch.equal(tensor, theirs[name]), name
        if isinstance(tensor, QuantizedTensor):
            assert tensor._packing() == theirs[name]._packing(), name
            assert all(map(torch.equal, tensor._parts(), theirs[name]._parts())), name
    assert torch.equal(logits(model), logits(other))
