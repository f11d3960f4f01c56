"""Finds the schedule that all ranks run, and keeps it within the limits as the steps change."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from stagegrad._partition.calls import Task
from stagegrad._partition.layers import Layers
from stagegrad._partition.spread.head import slices_for
from stagegrad._partition.trees import size_of, tensors_in
from stagegrad.pipelining._planning.arguments import Settings
from stagegrad.pipelining._planning.fitting import Limits, checked, fit_within, refit, with_advice
from stagegrad.pipelining._planning.link import Link, measure_link
from stagegrad.pipelining._planning.measuring import (
    free_memory,
    measure_everywhere,
    merged,
    resident_bytes,
    wrapper_bytes,
)
from stagegrad.pipelining._runtime.peers import Peers
from stagegrad.schedules import Cost, Schedule


class _Plan(NamedTuple):
    """An order, and what it is known to fit."""

    schedule: Schedule
    costs: list[Cost]
    forms: list[Any]  # of the microbatches that were measured
    reserved: int


class Planner:
    """Every method is a collective.

    `everyone` is the pipeline's ranks and those of its replicas, which must run the same order.
    """

    def __init__(self, layers: Layers, settings: Settings, peers: Peers, everyone: Peers) -> None:
        self._layers, self._settings = layers, settings
        self._peers, self._everyone = peers, everyone
        self._device_memory, self._link = settings.device_memory, Link()
        self._replicas = 1
        if settings.wrap is not None and dist.is_initialized():
            self._replicas = dist.get_world_size() // peers.size
        self._costs: list[Cost] = []
        self._plans: dict[object, _Plan] = {}  # by the ranks' modes
        self._modules: list[nn.Module] = []

    def cut(self, model: nn.Module, task: Task, reserved: int, has_labels: bool) -> Schedule:
        """Return the schedule whose cut the pipeline is to have.

        `has_labels` tells whether the loss is a cross-entropy, which could be spread.
        """
        settings, peers, everyone = self._settings, self._peers, self._everyone
        if self._device_memory is None and settings.schedule is None and peers.device.type != "cpu":
            free = everyone.gather(free_memory(model, peers.device))
            if None not in free:
                self._device_memory = [min(one or 0 for one in free)] * peers.size
        if settings.schedule is not None and not self._has_limit:
            return settings.schedule
        self._costs = self._measure(task, everyone)
        with torch.inference_mode(False), torch.enable_grad():
            link = measure_link(peers, max(cost.sent for cost in self._costs))
        self._link = everyone.gather(link)[0]
        # How much of the weights a wrapper keeps on each replica shows only once it has run.
        resident, tied = self._weight_bytes()
        limits = self._limits(reserved, [size // self._replicas for size in resident])
        if settings.schedule is not None:
            return checked(settings.schedule, self._costs, limits)
        found = fit_within(self._costs, peers.size, settings.microbatches, self._link, limits, tied)
        if has_labels and not settings.spread_output:
            found = with_advice(found, limits, slices_for(peers.size))
        if found.advice and everyone.rank == 0:
            print(found.advice, file=sys.stderr, flush=True)
        return found

    def settle(
        self, schedule: Schedule, modules: list[nn.Module], mode: object, form: Any, reserved: int
    ) -> Schedule:
        """Return the order for steps like the example, now that the stages are wrapped."""
        self._modules, self._first = modules, schedule
        if self._has_limit:
            if self._settings.wrap is not None and self._device_memory is not None:
                schedule = self._reordered(schedule, self._costs, reserved, self._everyone)
            self._plans[mode] = _Plan(schedule, self._costs, [form], reserved)
        return schedule

    def order_for(
        self, mode: object, tasks: Sequence[Task], forms: Sequence[Any], reserved: int
    ) -> Schedule | None:
        """Return an order in which a step keeps to the limits, or None if there are none."""
        if not self._has_limit:
            return None
        # Replicas change their mode together, but each has batches of its own sizes.
        peers = self._peers if mode in self._plans else self._everyone
        plan = self._plans.get(mode, _Plan(self._first, [], [], 0))
        costs, known = plan.costs, list(plan.forms)
        by_size = sorted(zip(tasks, forms, strict=True), key=lambda pair: -_size_of(pair[0]))
        for task, form in by_size:
            if not any(_covers(one, form) for one in known):
                among = self._peers if costs else peers
                found = self._measure(task, among)
                costs = merged([costs, found]) if costs else found
                known.append(form)
        if len(known) > len(plan.forms) or reserved > plan.reserved:
            reserved = max(reserved, plan.reserved)
            schedule = self._reordered(plan.schedule, costs, reserved, peers)
            self._plans[mode] = plan = _Plan(schedule, costs, known, reserved)
        return plan.schedule

    @property
    def _has_limit(self) -> bool:
        """Whether steps are checked. A schedule that recomputes is, since not every layer can."""
        memory, schedule = self._settings.memory, self._settings.schedule
        return bool(memory or self._device_memory or (schedule and schedule.recomputes))

    def _measure(self, task: Task, among: Peers) -> list[Cost]:
        recompute, fuse = self._settings.recompute and self._has_limit, self._settings.fuse
        return measure_everywhere(self._layers, task, among, fuse=fuse, recompute=recompute)

    def _limits(self, reserved: int, resident: list[int]) -> Limits:
        return Limits(self._settings.memory, self._device_memory, reserved, resident)

    def _reordered(
        self, schedule: Schedule, costs: list[Cost], reserved: int, among: Peers
    ) -> Schedule:
        tensors = {t for one in self._modules for t in (*one.parameters(), *one.buffers())}
        own = resident_bytes(tensors, self._settings.optimizer_copies)
        own += sum(map(wrapper_bytes, self._modules))
        first = schedule.stages[schedule.placement.index(self._peers.rank)][0]
        found = among.gather((first, own, reserved, costs))
        # The cut stays, so a rank's bytes may go with any of its layers.
        resident = [0] * len(costs)
        for layer, size, _, _ in found:
            resident[layer] = max(resident[layer], size)
        limits = self._limits(max(entry[2] for entry in found), resident)
        costs = merged([entry[3] for entry in found])
        if among.size < self._peers.size * self._replicas:  # the others would keep their order
            return checked(schedule, costs, limits)
        return refit(schedule, costs, self._link, limits)

    def _weight_bytes(self) -> tuple[list[int], int]:
        """Return each layer's resident bytes, and the trained ones that the two ends share."""
        users: dict[torch.Tensor, set[int]] = {}
        for name, tensor in self._layers.tensors().items():
            users.setdefault(tensor, set()).update(self._layers.users_of(name))
        resident, tied = [0] * self._layers.count, 0
        for tensor, layers in users.items():
            for layer in layers:
                resident[layer] += resident_bytes([tensor], self._settings.optimizer_copies)
            if tensor.requires_grad and {0, self._layers.count - 1} <= layers:
                tied += size_of(tensor)
        return resident, tied


def _size_of(task: Task) -> int:
    return size_of(tensors_in((task.args, task.kwargs, task.target)))


def _covers(measured: Any, form: Any) -> bool:
    """Whether each tensor of a microbatch is no larger than one that was measured."""
    largest = {(name, *rest): shape for name, shape, *rest in measured[0]}
    for name, shape, *rest in form[0]:
        if (most := largest.get((name, *rest), False)) != shape and not (
            most and shape and len(most) == len(shape) and all(map(int.__le__, shape, most))
        ):
            return False
    return True
