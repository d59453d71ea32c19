"""Trains the GPT of notebooks/gpt.ipynb in PyTorch, in f32, and prints its held-out loss.

Usage: text_loss.py TEXT WEIGHTS. To compare, take `.shuffle(7)` out of the notebook, and have it save its initial
weights with `params.save`.
"""

import math
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from models import Gpt
from safetensors.torch import load_file

STEPS, WARM_UP, CONTEXT, BATCH, HELD_OUT = 400, 40, 64, 16, 512


def factor(done: int) -> float:
    return done / WARM_UP if done < WARM_UP else 0.55 + 0.45 * math.cos(math.pi * (done - WARM_UP) / (STEPS - WARM_UP))


if __name__ == "__main__":
    rows = torch.tensor(list(Path(sys.argv[1]).read_bytes())).unfold(0, CONTEXT + 1, CONTEXT)
    model = Gpt(256, CONTEXT, 128, 4, 2)
    model.load_state_dict(load_file(sys.argv[2]))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)

    def loss(rows: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())

    for batch in rows.split(BATCH)[:STEPS]:
        optimizer.zero_grad()
        loss(batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
    print(f"{loss(rows[-HELD_OUT:]).item():.4f}")
