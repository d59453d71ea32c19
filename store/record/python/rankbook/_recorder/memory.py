"""Reads how much memory a rank uses, and how much is left."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import torch

MIB = 2**20
# Each is a file with a limit and the name of the use in memory.stat, for version 2 and version 1 of cgroups.
CGROUP_FILES = [("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")]


def gauges(device: torch.device | None) -> dict[str, float]:
    pages = Path("/proc/self/statm").read_text().split()
    resident, shared = (int(count) * os.sysconf("SC_PAGESIZE") for count in pages[1:3])
    found = {"memory_mib": resident, "private_memory_mib": resident - shared, "free_memory_mib": free_bytes()}
    if device is not None and device.type == "cuda":
        found["gpu_memory_mib"] = torch.cuda.memory_reserved(device)
        found["gpu_free_memory_mib"] = torch.cuda.mem_get_info(device)[0]
    return {name: size / MIB for name, size in found.items()}


def free_bytes() -> int:
    """Returns the least of what the host has free and what each enclosing cgroup, such as a Slurm job's, allows."""
    room = [field(Path("/proc/meminfo"), "MemAvailable:") * 1024]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        for folder in [Path(group), *Path(group).parents] if controller in ("", "memory") else []:
            files = Path("/sys/fs/cgroup", controller, *folder.parts[1:])
            for limit, use in CGROUP_FILES:
                # A cgroup may have no such file, or "max" for its limit.
                with contextlib.suppress(OSError, ValueError):
                    room.append(int((files / limit).read_text()) - field(files / "memory.stat", use))
    return max(0, min(room))


def field(file: Path, name: str) -> int:
    words = file.read_text().split()
    return int(words[words.index(name) + 1])
