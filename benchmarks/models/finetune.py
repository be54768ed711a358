"""Fine-tunes SmolLM2-135M under bfloat16 autocast, on the text of a standard module."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokens = AutoTokenizer.from_pretrained(NAME)(Path(argparse.__file__).read_text()[:20000], return_tensors="pt").input_ids
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(device).train()


def step(batch: int = 4, length: int = 128) -> None:
    ids = tokens[0, : batch * length].view(batch, length).to(device)
    with torch.autocast(device, torch.bfloat16):
        loss = model(input_ids=ids, labels=ids).loss
    loss.backward()


if __name__ == "__main__":
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for _ in range(100):
        step()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("tuned")
