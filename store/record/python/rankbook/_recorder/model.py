"""Finds the model that the optimizers train: its parameters' names, its replicas and its precision."""

from __future__ import annotations

import collections
import gc
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

# PyTorch's wrappers put these into the names of the parameters that they hold.
WRAPPER_PARTS = ("_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module.", "_forward_module.")
PRECISIONS = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64"}
MAX_GRAPH_NODES = 1000
PLAIN = (int, float, tuple)


def parameters_of(optimizers: Iterable[torch.optim.Optimizer]) -> list[torch.Tensor]:
    groups = (group for optimizer in optimizers for group in getattr(optimizer, "param_groups", []))
    return list({id(parameter): parameter for group in groups for parameter in group["params"]}.values())


def all_modules() -> list[torch.nn.Module]:
    """Hooks on modules would change what `torch.compile` does, so the modules are looked up in the heap."""
    return [it for it in gc.get_objects() if issubclass(type(it), torch.nn.Module) and "_modules" in vars(it)]


class Model:
    """It keeps no tensor alive, so that the job can free a model."""

    def __init__(self, parameters: list[torch.Tensor], modules: list[torch.nn.Module]) -> None:
        children = {id(child) for module in modules for child in module.children()}
        unnamed = {id(parameter) for parameter in parameters}
        roots = [(type(unwrapped(it)).__name__, names_in(it, unnamed)) for it in modules if id(it) not in children]
        models = []
        for title, names in sorted(roots, key=lambda root: -len(root[1])):
            if names := {key: name for key, name in names.items() if key in unnamed}:
                models.append((title, names))
                unnamed -= names.keys()
        self.titles = [title for title, _ in models]
        self.names = {id(parameter): f"parameter {index}" for index, parameter in enumerate(parameters)}
        for index, (title, names) in enumerate(models):
            number = f"[{self.titles[:index].count(title)}]" if self.titles.count(title) > 1 else ""
            prefix = f"{title}{number}." if len(models) > 1 else ""
            self.names.update((key, prefix + name) for key, name in names.items())
        # A module lists its parameters in the order in which they were made, which is usually that of their depth.
        ordered = dict.fromkeys([key for _, names in models for key in names] + list(self.names))
        self.depths = {key: depth for depth, key in enumerate(ordered)}
        self.replicated = {key for it in modules if isinstance(it, DistributedDataParallel) for key in replicated(it)}

    def has(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self.names

    def name(self, parameter: torch.Tensor) -> str:
        return self.names[id(parameter)]


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    inner = module.module if isinstance(module, DistributedDataParallel) else module._modules.get("_orig_mod")
    return module if inner is None else unwrapped(inner)


def names_in(module: torch.nn.Module, wanted: set[int]) -> dict[int, str]:
    names = {id(parameter): name for name, parameter in unwrapped(module).named_parameters() if id(parameter) in wanted}
    for part in WRAPPER_PARTS:
        names = {key: name.replace(part, "") for key, name in names.items()}
    return names


def replicated(ddp: DistributedDataParallel) -> list[int]:
    """Returns the ids of the parameters that must be equal on all ranks."""
    # Local SGD lets the replicas part between its averages.
    may_differ = any("localSGD" in getattr(hook, "__name__", "") for hook, _ in getattr(ddp, "_comm_hooks", []))
    # With uneven inputs the ranks take different numbers of steps, so their weights are not those of one moment.
    if may_differ or ddp._join_config.enable or ddp.process_group.size() != torch.distributed.get_world_size():
        return []
    return [id(it) for name, it in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore]


def precision_of(loss: torch.Tensor) -> str:
    """Names the narrowest type in the loss's graph, which is that of autocast where it is on."""
    found = {loss.dtype}
    seen: set[Any] = set()
    nodes: collections.deque[Any] = collections.deque([loss.grad_fn])
    while nodes and len(seen) < MAX_GRAPH_NODES:
        node = nodes.popleft()
        if node is not None and node not in seen:
            seen.add(node)
            found.update(output.dtype for output in node._input_metadata)
            nodes.extend(earlier for earlier, _ in node.next_functions)
    return next(name for dtype, name in PRECISIONS.items() if dtype in found)


def updates_of(optimizer: torch.optim.Optimizer) -> int:
    """Returns the count of updates that an optimizer has loaded from a checkpoint, if it keeps one."""
    counts = (state["step"] for state in optimizer.state.values() if isinstance(state, dict) and "step" in state)
    return int(next(counts, 0))


def describe_optimizer(optimizer: torch.optim.Optimizer) -> str:
    """Writes the main settings of the first group as a kernel's trainer does, as in `SGD { lr: 0.1 }`."""
    group = optimizer.param_groups[0]
    settings = {**group, "lr": group.get("initial_lr", group.get("lr"))}
    names = [it for it in ("lr", "momentum", "betas", "eps", "weight_decay") if isinstance(settings.get(it), PLAIN)]
    fields = ", ".join(f"{name}: {settings[name]}" for name in names)
    return f"{type(optimizer).__name__} {{ {fields} }}" if fields else type(optimizer).__name__
