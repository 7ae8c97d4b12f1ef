"""Compares the ops with transformers' own code, in case a release or a patch has changed it.

It uses a tiny model with the real one's settings, in fp32, where the tolerance can be tight.
"""

from __future__ import annotations

import copy
import sys
from typing import Any

import torch
from transformers import DynamicCache

from .describe import UnsupportedError
from .program import CACHE, Program

_SIZES = {
    "vocab_size": 16,
    "pad_token_id": None,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 8,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "mlp_only_layers": [0],
    "decoder_sparse_step": 1,
}
_FUNCTIONS = "apply_rotary_pos_emb", "rotate_half", "create_causal_mask"
_passed: set[object] = set()


def _tiny(model: Any, generator: torch.Generator) -> Any:
    config = copy.deepcopy(model.config)
    config.head_dim = model.model.layers[0].self_attn.head_dim
    for name, size in _SIZES.items():
        if hasattr(config, name):
            setattr(config, name, size)
    if getattr(config, "sliding_window", None):
        config.sliding_window = 3
    if kinds := getattr(config, "layer_types", None):
        config.layer_types = [min(kinds), max(kinds)]
    with torch.device("meta"):  # which draws no random numbers
        tiny = type(model)(config)
    tiny.to_empty(device="cpu").float().eval()
    for tensor in *tiny.parameters(), *tiny.buffers():
        tensor.normal_(0, 1 if tensor.ndim == 1 else tensor.shape[-1] ** -0.5, generator=generator)
    return tiny


def _agrees(model: Any) -> bool:
    generator = torch.Generator().manual_seed(0)
    tiny = _tiny(model, generator)
    program = Program(tiny)
    tokens = torch.randint(16, (2, 6), generator=generator, device="cpu")
    mask = torch.ones_like(tokens)
    mask[1, 0] = 0
    ours, theirs = DynamicCache(config=tiny.config), DynamicCache(config=tiny.config)
    for start, end in (0, 5), (5, 6):
        options = {"attention_mask": mask[:, :end], "use_cache": True, "return_dict": True}
        actual = program((tokens[:, start:end],), options | {CACHE: ours}).logits
        expected = tiny(tokens[:, start:end], **options, **{CACHE: theirs}).logits
        if not torch.allclose(actual[:, -4:], expected[:, -4:], rtol=0, atol=1e-3):
            return False
    return True


def require_agreement(model: Any) -> None:
    """Runs once in a process for each config and state of transformers' code."""
    source = vars(sys.modules[type(model).__module__])
    code = frozenset(type(module).forward for module in model.modules())
    key = repr(vars(model.config)), code, *map(source.get, _FUNCTIONS)
    if key in _passed:
        return
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            agrees = _agrees(model)
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise UnsupportedError(f"a trial with a tiny model failed ({error})") from None
    if not agrees:
        raise UnsupportedError("transformers' code for this model gave other logits in a trial")
    _passed.add(key)
