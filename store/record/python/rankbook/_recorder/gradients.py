"""Measures gradients and weights. Nothing here changes them, or waits for a GPU."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import torch

from .readback import Readback, local, read

SMALLEST_NORMAL_F16 = 2.0**-14
# A tensor's share of underflows is taken from about this many elements.
SAMPLED_ELEMENTS = 4096
INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Survey:
    """A step's gradients, as they are before unscaling and clipping."""

    def __init__(self, named: list[tuple[str, torch.Tensor]], readback: Readback) -> None:
        self.names = [name for name, _ in named]
        self.replicas = [replicas_of_shard(gradient) for _, gradient in named]
        self.norms: list[tuple[list[int], Any]] = []
        self.ranges: list[tuple[str, Any]] = []
        alike = defaultdict(list)
        for index, (_, gradient) in enumerate(named):
            values = dense(gradient)
            if values.numel():
                alike[values.device, values.dtype].append((index, values))
        for (_, dtype), group in alike.items():
            # A norm in f16 would overflow where no element does.
            options = {"dtype": torch.float32} if dtype.itemsize == 2 else {}
            norms = torch._foreach_norm([values for _, values in group], 2, **options)
            self.norms.append(([index for index, _ in group], readback.copy(torch.stack(norms))))

    def add_ranges(self, named: list[tuple[str, torch.Tensor]], counts_underflow: bool, readback: Readback) -> None:
        for name, gradient in named:
            values = dense(gradient)
            if values.numel() and not values.is_complex():
                figures = list(torch.aminmax(values))
                if counts_underflow:
                    # An odd stride does not keep to one column of a matrix of even width.
                    sample = values.reshape(-1)[:: values.numel() // SAMPLED_ELEMENTS | 1].abs()
                    figures += [sample.count_nonzero(), (sample >= SMALLEST_NORMAL_F16).sum()]
                self.ranges.append((name, readback.copy(torch.stack([figure.float() for figure in figures]))))

    def norms_by_name(self) -> dict[str, float]:
        return {self.names[index]: it for indices, copied in self.norms for index, it in zip(indices, read(copied))}

    def message(self) -> dict[str, object]:
        norms = sorted(pair for indices, copied in self.norms for pair in zip(indices, read(copied)))
        return {
            "squares": str(sum(norm * norm for index, norm in norms if not self.replicas[index])),
            "shard_squares": str(sum(norm * norm / count for index, norm in norms if (count := self.replicas[index]))),
            "not_finite": [self.names[index] for index, norm in reversed(norms) if not math.isfinite(norm)],
            "ranges": [[name, *describe_range(*read(copied))] for name, copied in self.ranges],
        }


def describe_range(least: float, greatest: float, nonzero: float = 0, normal: float = 0) -> tuple[str, float]:
    magnitude = max(-least, greatest) if math.isfinite(least + greatest) else math.inf
    return str(magnitude), 1 - normal / nonzero if nonzero else 0


def dense(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else local(gradient)


def replicas_of_shard(tensor: Any) -> int | None:
    """Counts the ranks that hold this same part of a DTensor. For any other tensor it returns None."""
    if tensor is local(tensor):
        return None
    return math.prod(size for size, it in zip(tensor.device_mesh.shape, tensor.placements) if it.is_replicate())


def checksum(weight: torch.Tensor) -> torch.Tensor:
    """Adds up the bits as integers, so the result does not depend on the order of the additions."""
    return local(weight).detach().view(INTEGERS_BY_SIZE[weight.element_size()]).sum(dtype=torch.int32)
