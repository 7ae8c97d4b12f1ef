"""DeepSpeed's Init on transformers' models whose layers are not named as Llama's."""

import pytest
import torch
from tiny_models import build, logits

from fewbits.fp_quant import Init, LoRAConfig, QuantizationConfig, QuantizedParameter


@pytest.mark.parametrize("lora", [None, LoRAConfig(lora_r=2)])
@pytest.mark.parametrize("kind", ["t5", "bert"])
def test_a_model_computes_with_its_rounded_weights(kind, lora):
    with Init(lora, QuantizationConfig(group_size=64)):
        model = build(kind)
    control = build(kind)
    packed = {name: p for name, p in model.named_parameters() if isinstance(p, QuantizedParameter)}
    assert len(packed) > 6
    control.load_state_dict({name: p.dequantized() for name, p in packed.items()}, strict=False)
    torch.testing.assert_close(logits(model).cpu(), logits(control), rtol=1e-4, atol=1e-4)
