"""Fine-tunes SmolLM2 with LoRA on a 4-bit base, and shows the loss falling. A CPU is enough."""

from __future__ import annotations

import argparse
import tempfile
from typing import Any

import peft
import torch
import transformers

from fewbits.fp_quant.hf import FewbitsConfig, merge_adapters

CAPITALS = {
    **{"Spain": "Madrid", "Japan": "Tokyo", "Egypt": "Cairo", "Peru": "Lima", "Italy": "Rome"},
    **{"Kenya": "Nairobi", "Norway": "Oslo", "Cuba": "Havana", "Greece": "Athens"},
    **{"Poland": "Warsaw", "Ireland": "Dublin", "Austria": "Vienna"},
}
QUESTION = "Q: Where is the government of {}?\nA:"
UNSEEN = QUESTION.format("France")


def answer(model: Any, tokenizer: Any) -> str:
    prompt = tokenizer(UNSEEN, return_tensors="pt").to(model.device)
    tokens = model.eval().generate(**prompt, max_new_tokens=12, do_sample=False)
    return repr(tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    transformers.set_seed(0)

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    base = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, quantization_config=FewbitsConfig("nvfp4"), dtype=torch.float32
    )
    print("Before:", answer(base, tokenizer))

    texts = [f"{QUESTION.format(k)} Ahoy! Set sail for {v}, matey!" for k, v in CAPITALS.items()]
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, lora)
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=4,
            learning_rate=2e-3,
            logging_steps=max(options.steps // 5, 1),
            save_strategy="no",
            dataloader_pin_memory=False,
        )
        trainer = transformers.Trainer(
            model,
            settings,
            data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            train_dataset=[tokenizer(text) for text in texts],
        )
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print("Loss:", " ".join(f"{loss:.2f}" for loss in losses))
    print("After:", answer(model, tokenizer))
    print("Merged:", answer(merge_adapters(model), tokenizer))


if __name__ == "__main__":
    main()
