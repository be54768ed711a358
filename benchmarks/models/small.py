"""Trains a two-layer model with random weights. Its architecture is the argument: gpt2, bert, vit, qwen3 and so on."""

import sys

import torch
import transformers

KIND = sys.argv[1]
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {"vocab_size": 1000, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TASKS = {"vit": transformers.AutoModelForImageClassification, "bert": transformers.AutoModelForMaskedLM}
config = transformers.AutoConfig.for_model(
    KIND, **SIZES, **({"image_size": 32, "patch_size": 8} if KIND == "vit" else TEXT)
)
model = TASKS.get(KIND, transformers.AutoModelForCausalLM).from_config(config).train()


def step(batch: int = 4, length: int = 32) -> None:
    ids = torch.randint(3, 1000, (batch, length))
    images = {"pixel_values": torch.randn(batch, 3, 32, 32), "labels": ids[:, 0] % 2}
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**(images if KIND == "vit" else {"input_ids": ids, "labels": ids})).loss
    loss.backward()


if __name__ == "__main__":
    step()
