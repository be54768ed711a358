"""Answers a question with SmolLM2-135M, in bfloat16."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).to(device)


def step(batch: int = 1, length: int = 40, new_tokens: int = 2) -> str:
    chat = [[{"role": "user", "content": "Why is the sky blue?"}]] * batch
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    inputs = {name: each[:, -length:].to(device) for name, each in prompt.items()}
    return tokenizer.decode(model.generate(**inputs, max_new_tokens=new_tokens)[0])


if __name__ == "__main__":
    print(step(new_tokens=50))
