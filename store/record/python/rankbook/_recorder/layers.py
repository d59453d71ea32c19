"""Samples each parameter's weights and update, and finds the gradients that jump.

The rules are those of `layers.rs` in the crate `rankbook-events`.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from .gradients import dense, replicas_of_shard
from .model import Model
from .readback import Readback, local, read

# A copy of all the weights might not fit on the GPU, so a larger tensor's update is estimated from this many elements.
SAMPLED_ELEMENTS = 16_384
JUMP_FACTOR = 5
MAX_JUMPS = 3


def is_due(step: int) -> bool:
    return step % (10 if step <= 200 else 50) == 0


def spread(values: torch.Tensor) -> torch.Tensor:
    # An odd stride does not keep to one column of a matrix of even width.
    return values.reshape(-1)[:: values.numel() // SAMPLED_ELEMENTS | 1]


class Update:
    """One optimizer's update. It is made before the optimizer steps, and `finish` is called after."""

    def __init__(self, optimizer: torch.optim.Optimizer, readback: Readback) -> None:
        self.readback = readback
        self.before = []
        for group in optimizer.param_groups:
            lr = readback.copy_number(math.nan if group.get("lr") is None else group["lr"])
            for parameter in group["params"]:
                weights = local(parameter).detach()
                if parameter.requires_grad and weights.numel() and weights.is_floating_point():
                    norm = torch.linalg.vector_norm(weights, dtype=torch.float32 if weights.itemsize < 4 else None)
                    self.before.append((parameter, lr, norm, spread(weights).to(norm.dtype, copy=True)))

    def finish(self, model: Model, ranks: int) -> list[Sample]:
        samples = []
        for parameter, lr, norm, old in self.before:
            weights = local(parameter).detach()
            figures = torch.stack([norm, old.norm(), (spread(weights) - old).norm()])
            # The few rows of a large table that a step changes may all have been missed.
            is_estimate = old.numel() < weights.numel() and parameter.grad is not None
            has_missed = is_estimate and (parameter.grad.is_sparse or ~spread(dense(parameter.grad)).any())
            missed = self.readback.copy_number(has_missed)
            replicas = ranks if id(parameter) in model.replicated else replicas_of_shard(parameter)
            depth = model.depths[id(parameter)]
            samples.append(Sample(model.name(parameter), depth, replicas, lr, self.readback.copy(figures), missed))
        return samples


class Sample:
    def __init__(self, name: str, depth: int, replicas: int | None, lr: Any, figures: Any, missed: Any) -> None:
        self.name, self.depth, self.replicas = name, depth, replicas
        self.lr, self.figures, self.missed = lr, figures, missed

    def message(self, gradient_norms: dict[str, float]) -> dict[str, object]:
        norm, sampled_norm, sampled_update = read(self.figures)
        update = sampled_update * (norm / sampled_norm if sampled_norm else 1)
        return {
            "tensor": self.name,
            "depth": self.depth,
            "replicas": self.replicas,
            "lr": str(read(self.lr)),
            "gradient_norm": str(gradient_norms.get(self.name, 0.0)),
            "weight_and_update_norms": None if read(self.missed) else [str(norm), str(update)],
        }


class Jumps:
    """Keeps a moving average of each gradient's norm."""

    def __init__(self) -> None:
        self.averages: dict[str, float] = {}

    def find(self, norms: dict[str, float], scale: float) -> list[tuple[str, float]]:
        if not all(map(math.isfinite, norms.values())):
            return []
        jumps = []
        for name, scaled in norms.items():
            norm, average = scaled / scale, self.averages.get(name)
            if average and norm > JUMP_FACTOR * average:
                jumps.append((name, min(norm / average, 1e30)))
            self.averages[name] = average + (norm - average) * 0.1 if average else norm
        return sorted(jumps, key=lambda jump: -jump[1])[:MAX_JUMPS]
