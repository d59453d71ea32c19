"""Turns the calls that a training loop makes into steps.

A step ends with `optimizer.step()` or, if its loss was scaled, with `GradScaler.update()`.
"""

from __future__ import annotations

import os
import platform
import socket
import sys
import threading
import time
import weakref
from typing import Any

import torch
import torch.distributed as dist

import rankbook

from . import layers, link
from .collectives import Call, Collectives, tensors_in
from .gradients import Survey, checksum
from .guard import guarded
from .model import Model, all_modules, describe_optimizer, parameters_of, precision_of, updates_of
from .readback import Readback, read
from .reporter import Reporter
from .step import Step
from .timeline import BACKWARD, DATA, FORWARD, UPDATE, CoreWaits, Timeline

# Each tensor's range is taken, and the replicas are compared, once in this many steps.
SAMPLE_STEPS = 20
# A step is sent without the calls that have still not ended this long after it.
CALL_GRACE_SECONDS = 2
# A search for the parameters' names is slow, and some jobs make new parameters in every step.
MAX_HEAP_SEARCHES = 10


def place_in_job() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


class Recorder:
    def __init__(self, optimizers: weakref.WeakKeyDictionary[torch.optim.Optimizer, None]) -> None:
        self.optimizers = optimizers
        self.rank, self.ranks = place_in_job()
        self.core_waits = CoreWaits()
        self.origin = time.perf_counter()
        self.step = Step(1, Timeline(self.core_waits))
        self.last_step = self.step
        self.model: Model | None = None
        # For each optimizer, the last step at which its update was sampled, and its rate then.
        self.sampled: dict[int, tuple[int, float]] = {}
        self.last_due = 1
        self.update: layers.Update | None = None
        self.jumps = layers.Jumps()
        self.heap_searches = 0
        self.precision: str | None = None
        self.updates_before = 0
        self.backward_depth = self.loader_depth = 0
        self.is_in_optimizer = False
        # The optimizers that have stepped since the last step ended, or that ended it.
        self.stepped: set[int] = set()
        self.scaled_loss: tuple[weakref.ref[torch.Tensor], torch.Tensor] | None = None
        self.collectives = Collectives(self.rank)
        is_distributed = dist.is_available() and dist.is_initialized()
        hello = {
            "rank": self.rank,
            "ranks": self.ranks,
            "pid": os.getpid(),
            "host": socket.gethostname(),
            "backend": str(dist.get_backend()) if is_distributed else "no backend",
            "pytorch": str(torch.__version__),
            "torchrun": os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None,
        }
        is_on_one_host = self.ranks in (1, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        store = None if is_on_one_host else dist.distributed_c10d._get_default_store()
        self.reporter = Reporter(hello, store, self.collectives)

    def is_done_before(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether this new optimizer begins the training of another model, as in a loop over seeds or folds."""
        is_midway = self.step.has_backward or self.step.number <= SAMPLE_STEPS
        known = set(map(id, parameters_of(self.optimizers)))
        return not is_midway and known.isdisjoint(map(id, parameters_of([optimizer])))

    def on_new_optimizer(self) -> None:
        # What comes before the optimizer is the job's set-up, and no part of its first step.
        if self.step.number == 1 and not self.step.has_backward:
            self.step.timeline = Timeline(self.core_waits)

    def before_batch(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self.loader_depth += 1
            self.step.has_begun = True
            self.step.timeline.enter(DATA)

    def after_batch(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self.loader_depth = max(0, self.loader_depth - 1)
            if not self.loader_depth:
                self.step.timeline.enter(FORWARD)

    def after_scale(self, scaled: Any, scaler: Any, outputs: Any) -> None:
        if scaler.is_enabled() and scaled is not None:
            self.step.scale = self.step.readback.copy_number(scaler._scale)
            if isinstance(scaled, torch.Tensor):
                self.scaled_loss = (weakref.ref(scaled), outputs.detach())

    def before_backward(self, tensors: Any, grad_tensors: Any = None, *_: Any, **__: Any) -> None:
        self.backward_depth += 1
        # Activation checkpointing runs a backward pass inside the backward pass.
        if self.backward_depth > 1:
            return
        step = self.step
        if not step.has_backward and step.number % SAMPLE_STEPS == 1:
            self.add_checksums()
        step.has_begun = step.has_backward = True
        # Lightning runs the last backward pass inside `optimizer.step`, so what was measured before is incomplete.
        if self.is_in_optimizer:
            step.gradients = None
        step.timeline.enter(BACKWARD)
        roots = tensors if isinstance(tensors, (list, tuple)) else [tensors]
        for tensor in filter(torch.is_tensor, roots):
            self.precision = self.precision or self.find_precision(tensor)
            if grad_tensors is None:
                self.add_loss(tensor)
        self.scaled_loss = None

    def after_backward(self) -> None:
        self.backward_depth = max(0, self.backward_depth - 1)
        if not self.backward_depth:
            self.step.timeline.enter(UPDATE if self.is_in_optimizer else FORWARD)

    @guarded("the precision")
    def find_precision(self, loss: torch.Tensor) -> str:
        return precision_of(loss)

    def refuse_unknown_scale(self) -> None:
        """These libraries scale an f16 loss by themselves, so its value and its gradients would be wrong."""
        if self.precision == "f16" and self.step.scale is None:
            for library in filter(sys.modules.get, ("apex.amp", "deepspeed", "megatron")):
                raise NotImplementedError(f"the loss scale of {library} is not known")

    @guarded("the loss")
    def add_loss(self, loss: torch.Tensor) -> None:
        self.refuse_unknown_scale()
        step, scale = self.step, 1.0 if self.step.scale is None else self.step.scale
        # The scaled loss may have overflowed where the loss itself has not.
        if self.scaled_loss and self.scaled_loss[0]() is loss:
            loss, scale = self.scaled_loss[1], 1.0
        if loss.numel() == 1:
            step.losses.append((step.readback.copy_number(loss), scale))

    @guarded("whether the replicas agree")
    def add_checksums(self) -> None:
        """This runs in the step after the one that it checks, since a sharded optimizer sends out its weights late."""
        if (model := self.model) and self.ranks > 1:
            weights = (it for it in parameters_of(self.optimizers) if id(it) in model.replicated)
            self.step.checksums = [(model.name(it), self.step.readback.copy(checksum(it))) for it in weights]

    def before_gradients_change(self) -> None:
        if self.step.has_backward and not self.backward_depth:
            self.step.timeline.enter(UPDATE)
            self.survey_gradients()

    @guarded("gradients")
    def survey_gradients(self) -> None:
        step = self.step
        if step.gradients is None:
            self.refuse_unknown_scale()
            parameters = parameters_of(self.optimizers)
            if self.model is None or not all(map(self.model.has, parameters)):
                self.heap_searches += 1
                self.model = Model(parameters, all_modules() if self.heap_searches <= MAX_HEAP_SEARCHES else [])
            named = [(self.model.name(it), it.grad) for it in parameters if it.grad is not None]
            with torch.no_grad():
                step.gradients = Survey(named, step.readback)
                if step.number % SAMPLE_STEPS == 0 or step.number == 1:
                    step.gradients.add_ranges(named, self.precision == "f16", step.readback)

    def before_unscale(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizers[optimizer] = None
        self.note_optimizer(optimizer)
        self.before_gradients_change()

    def before_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        # `torch.distributed.checkpoint` makes a new optimizer's state by a step with a rate of 0 and no backward pass.
        is_first = self.step.number == 1 and not self.step.has_backward
        has_gradients = is_first and any(it.grad is not None for it in parameters_of([optimizer]))
        if has_gradients and optimizer.param_groups[0].get("lr") == 0:
            return
        self.is_in_optimizer = True
        self.before_unscale(optimizer)
        self.begin_update(optimizer)

    @guarded("the layers")
    def begin_update(self, optimizer: torch.optim.Optimizer) -> None:
        step = self.last_step if self.belongs_to_last_step(optimizer) else self.step
        self.last_due = step.number if layers.is_due(step.number) else self.last_due
        lr = optimizer.param_groups[0].get("lr")
        # Reading a rate that is a tensor would wait for the GPU.
        lr = lr if isinstance(lr, (int, float)) else 0.0
        last, last_lr = self.sampled.get(id(optimizer), (0, 0.0))
        self.update = None
        if last < self.last_due or lr > 2 * last_lr:
            self.sampled[id(optimizer)] = (step.number, lr)
            self.update = layers.Update(optimizer, step.readback)

    @guarded("the layers")
    def finish_update(self, optimizer: torch.optim.Optimizer) -> None:
        update, self.update = self.update, None
        step = self.last_step if self.belongs_to_last_step(optimizer) else self.step
        if update and step is self.step:
            self.survey_gradients()
        if update and self.model:
            step.layers += update.finish(self.model, self.ranks)

    @guarded("the learning rate")
    def note_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        step = self.step
        if step.lr is None and not self.belongs_to_last_step(optimizer) and "lr" in optimizer.param_groups[0]:
            lr = optimizer.param_groups[0]["lr"]
            step.lr = None if lr is None else step.readback.copy_number(lr)
            if step.number == 1:
                self.updates_before = updates_of(optimizer)

    def belongs_to_last_step(self, optimizer: torch.optim.Optimizer) -> bool:
        """A second optimizer that steps after the same backward pass takes no step of its own."""
        return bool(self.stepped) and not self.step.has_backward and id(optimizer) not in self.stepped

    def after_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        # An optimizer that calls another has already ended its step with that call.
        if not self.is_in_optimizer:
            return
        self.is_in_optimizer = False
        self.finish_update(optimizer)
        if self.belongs_to_last_step(optimizer) or self.step.scale is not None:
            self.stepped.add(id(optimizer))
        else:
            self.stepped = {id(optimizer)}
            self.end_step()

    def before_scaler_update(self, scaler: Any) -> None:
        if self.step.scale is not None:
            states = scaler._per_optimizer_states.values()
            flags = (flag for state in states for flag in state["found_inf_per_device"].values())
            self.step.infs_found = [self.step.readback.copy_number(flag) for flag in flags]

    def after_scaler_update(self, scaler: Any) -> None:
        if self.step.scale is not None and scaler.is_enabled():
            self.step.next_scale = self.step.readback.copy_number(scaler._scale)
            self.end_step()

    def end_step(self) -> None:
        self.survey_gradients()
        step = self.step
        step.timeline.enter(FORWARD)
        if step.number == 1:
            self.send_setup()
        self.last_step, self.step = step, Step(step.number + 1, Timeline(self.core_waits))
        # Another optimizer may yet add its layers to this step, until the next backward pass begins.
        following = self.step if step.layers and len(self.optimizers) > 1 else step

        def is_ready() -> bool:
            is_overdue = time.perf_counter() - step.timeline.last_change > CALL_GRACE_SECONDS
            is_whole = (following is step or following.has_backward) and all(call.work is None for call in step.calls)
            return step.readback.is_ready() and (is_overdue or is_whole)

        self.reporter.add(lambda: {"Step": step.message(self.rank, self.origin, self.jumps)}, is_ready)

    def send_setup(self) -> None:
        parameters = parameters_of(self.optimizers)
        self.reporter.device = parameters[0].device if parameters else None
        setup = {
            "device": str(self.reporter.device or "cpu"),
            "precision": self.precision or "unknown",
            "has_scaler": self.step.scale is not None,
            "optimizers": [describe_optimizer(optimizer) for optimizer in self.optimizers],
            "hyperparameters": list(rankbook._settings.items()),
            "versions": [("Python", platform.python_version()), *filter(all, [("CUDA", torch.version.cuda)])],
            "models": self.model.titles if self.model else [],
            "parameters": sum(parameter.numel() for parameter in parameters),
            "updates_before": self.updates_before,
        }
        self.reporter.add(lambda: {"Setup": setup})

    def before_collective(self, op: str, argument: Any, group: Any, peer: int) -> Call | None:
        array, step = tensors_in(argument), self.step
        # A call on meta or fake tensors is only being traced.
        if any(tensor.is_meta or type(tensor) not in (torch.Tensor, torch.nn.Parameter) for tensor in array):
            return None
        if self.backward_depth and op in ("all_reduce", "reduce_scatter"):
            self.check_before_reduction(array)
        group = dist.ProcessGroup.unbox(group)
        call = self.collectives.begin(op, array, group, peer, step.number, step.timeline.phase)
        step.calls.append(call)
        return call

    @guarded("the ranks where an overflow begins")
    def check_before_reduction(self, array: list[torch.Tensor]) -> None:
        """After the reduction every rank has the NaN, so each looks at its own gradients as they go in."""
        for tensor in array:
            if tensor.is_floating_point() and not tensor.is_sparse:
                total = tensor.detach().sum(dtype=torch.float32)
                self.step.sums_before_reduction.append(self.step.readback.copy(total))

    def log(self, name: str, value: Any) -> None:
        readback, step = Readback(), self.step
        number = step.number if step.has_begun else max(1, step.number - 1)
        try:
            copied = readback.copy_number(value)
        except (RuntimeError, TypeError, ValueError):
            return link.warn(f"the series {name!r} is not recorded, since its value is not one number")
        point = {"step": number, "name": str(name)}
        self.reporter.add(lambda: {"Log": {**point, "value": str(float(read(copied)))}}, readback.is_ready)

    def stop(self, is_exiting: bool) -> None:
        self.collectives.stop()
        error = getattr(sys, "last_value", None) if is_exiting else None
        goodbye = {
            "exception": None if error is None else f"{type(error).__name__}: {error}".splitlines()[0].rstrip(": "),
            "is_process_going_on": not is_exiting,
            "is_interrupted": isinstance(error, KeyboardInterrupt),
            "has_failed_collective": self.collectives.has_failed,
        }
        self.reporter.add(lambda: {"Goodbye": goodbye})
        self.reporter.stop()
