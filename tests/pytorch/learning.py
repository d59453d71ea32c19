"""Trains a new model for each fault that is named on the command line, none of which raises an error.

Rank 0 prints `norms FAULT STEP TENSOR WEIGHTS GRADIENT RATIO` at each tenth step.
"""

import os
import sys
import time

import rankbook
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank = dist.get_rank()
STEPS = {"vanishing": 100, "overfitting": 300, "leak+slowdown": 750}


def rows(count, seed):
    x = torch.randn(count, 16, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :4].argmax(1)


def train(fault):
    torch.manual_seed(0)
    depth, activation = (9, nn.Sigmoid) if fault == "vanishing" else (1, nn.ReLU)
    hidden = [part for _ in range(depth) for part in (activation(), nn.Linear(32, 32))]
    net = nn.Sequential(nn.Linear(16, 32), *hidden, activation(), nn.Linear(32, 4))
    net[0].requires_grad_(fault != "frozen")
    model = DistributedDataParallel(net)
    first = {"params": net[0].parameters(), **({"lr": 0.0} if fault == "no-rate" else {})}
    kind, lr = {"vanishing": (torch.optim.SGD, 0.05), "high-rate": (torch.optim.AdamW, 0.5)}.get(
        fault, (torch.optim.AdamW, 3e-3)
    )
    optimizer = kind([first, {"params": net[1:].parameters()}], lr=lr)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 1e6 if fault == "warm-up" else 1)
    kept = []
    for step in range(1, STEPS.get(fault, 60) + 1):
        seed = {"same-data": step, "overfitting": rank}.get(fault, 2 * step + rank)
        x, y = rows(16, seed)
        logits = model(x)
        if fault == "leak+slowdown":
            kept.append(torch.ones(rank << 17))
            time.sleep(0.045 if step > 600 else 0.015)
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, y).backward()
        before = {name: it.detach().clone() for name, it in net.named_parameters() if it.requires_grad}
        optimizer.step()
        warm_up.step()
        for name, old in before.items() if rank == 0 and step % 10 == 0 else []:
            new = net.get_parameter(name)
            norms = [old.norm(), new.grad.norm(), (new - old).norm() / old.norm()]
            os.write(1, f"norms {fault} {step} {name} {' '.join(str(it.item()) for it in norms)}\n".encode())
        if step % 10 == 0:
            with torch.no_grad():
                x, y = rows(500, 10**6)
                rankbook.log("val_loss", nn.functional.cross_entropy(net(x), y))


for name in sys.argv[1:]:
    train(name)
dist.destroy_process_group()
# Even with no recorder, a thread of gloo's aborts the process if Python ends before it has freed its last call.
time.sleep(0.2)
