"""measure: what each layer of a model costs."""

import contextlib
import dataclasses
import functools
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from stagegrad._engine.arguments import to_flag
from stagegrad._partition.recomputation import recomputing
from stagegrad._partition.sandbox import Sandbox, check_can_stand_in, random_state_kept
from stagegrad._partition.signatures import arguments_for
from stagegrad._partition.trees import detached, size_of, tensors_in
from stagegrad._plan.meter import Meter
from stagegrad._plan.text import printable
from stagegrad._torch import allocations
from stagegrad.schedules._cost import Cost
from stagegrad.schedules._measuring.gauges import Times, check_allocator, read_memory, time_passes
from stagegrad.schedules._measuring.grades import candidate_grades, safe_grades
from stagegrad.schedules._measuring.likeness import description
from stagegrad.schedules._measuring.trial import Sizes, Trial

_FLOP_TOLERANCE = 0.02  # between layers that are alike
_ROUNDS = 4


def measure(
    modules: Iterable[nn.Module],
    x: Any,
    *,
    target: Any = None,
    loss_fn: Callable[[Any, Any], Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    device: torch.device | str | int | None = None,
    fuse: bool = False,
    recompute: bool = True,
    progress: bool = True,
) -> list[Cost]:
    """Time each layer's passes over one microbatch, and count the bytes that they hold.

    One layer at a time is copied to the device, and only the copy runs. Parameters, gradients,
    buffers and random state are as they were afterwards. Layers that are alike get equal costs.

    Args:
        modules: The layers in order, such as an `nn.Sequential`. Each is given the output of the
            one before. Parameters on the meta device are given random values.
        x: One microbatch: a tensor, or a tuple of the first layer's arguments.
        target: The microbatch's target.
        loss_fn: Called as `loss_fn(output, target)`. Its cost is part of the last layer's.
        kwargs: Keyword arguments. Each layer is given those that it takes.
        device: Where to run. By default, the accelerator that `x` or a layer is on, or the CPU.
        fuse: As for `split_backward`.
        recompute: Whether each cost also lists the grades in which its layer can recompute.
        progress: Whether to report on stderr.

    Returns:
        One `Cost` for each module.
    """
    layers = _listed(modules)
    if loss_fn is None and target is not None:
        raise TypeError("target is given, but no loss_fn to pass it to")
    if loss_fn is not None and not callable(loss_fn):
        raise TypeError(f"loss_fn must be callable, not {type(loss_fn).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    kwargs = dict(kwargs or {})
    taken = {name for layer in layers for name in arguments_for(layer, None, kwargs)[1]}
    if unused := [name for name in kwargs if name not in taken]:
        raise TypeError(f"kwargs has {unused[0]!r}, which no layer takes")
    if not tensors_in(x) or any(tensor.is_meta for tensor in tensors_in((x, target, kwargs))):
        raise ValueError("x must hold a tensor, and x, target and kwargs must have real values")
    if allocations.is_profiling():
        raise RuntimeError("measure needs torch's profiler for itself. Call it outside yours.")

    recompute, place = to_flag(recompute, "recompute"), choose_device(device, layers, x)
    is_cpu = place.type == "cpu"
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        contextlib.nullcontext() if is_cpu else torch.accelerator.device_index(place.index),
        random_state_kept(place),
    ):
        check_allocator(place)
        x, target, kwargs = detached((x, target, kwargs), place)
        walk = _Walk(x, kwargs, place, fuse)
        uses = Counter(part for layer in layers for part in _subject(layer).modules())
        for index, layer in enumerate(layers):
            if progress:
                _report(index, layers)
            try:
                # A grade is given to a module, and so could not differ between its calls.
                is_free = getattr(layer, "may_recompute", True) and uses[_subject(layer)] == 1
                own_loss = loss_fn if index == len(layers) - 1 else None
                walk.take(layer, own_loss, target, recompute=recompute and is_free)
            except Exception as error:
                error.add_note(f"This happened while measuring modules[{index}].")
                raise
        return walk.costs()


def _subject(layer: nn.Module) -> nn.Module:
    """Return the model's own module, where a pipeline has wrapped it in order to call it."""
    return getattr(layer, "costs_as", layer)


def _report(index: int, layers: list[nn.Module]) -> None:
    # A terminal gets one line that changes, and a log gets about ten.
    name = printable(type(_subject(layers[index])).__name__, 40)
    line = f"Measuring layer {index + 1} of {len(layers)}: {name}"
    is_last = index == len(layers) - 1
    if sys.stderr.isatty():
        print(f"\r{line:<72}", end="\n" if is_last else "", file=sys.stderr, flush=True)
    elif is_last or index % (len(layers) // 10 + 1) == 0:
        print(line, file=sys.stderr, flush=True)


class _Grade(NamedTuple):
    """A way to run a layer, and what is known of it."""

    trial: Trial
    runs: list[Times]
    sizes: Sizes

    @classmethod
    def of(cls, trial: Trial) -> "_Grade":
        runs = time_passes(trial)  # first, so that compiling is over when bytes are counted
        list(trial.whole())
        readings = (read_memory(run(), trial.device) for run in (trial.split, trial.whole))
        return cls(trial, runs, Sizes.of(*readings))

    @property
    def times(self) -> list[float]:
        return [*map(statistics.median, zip(*self.runs, strict=True))]


class _Kind(NamedTuple):
    """The first of some layers that are alike."""

    modules: list[nn.Module]
    flops: int
    grades: dict[str, _Grade]  # from "none" on

    def cost(self, sent: int, parameters: int) -> Cost:
        costs, least = [], self.grades["none"].times
        for name, grade in self.grades.items():
            sizes: Any = {**grade.sizes._asdict(), "sent": sent, "parameters": parameters}
            # Only noise could make a recomputation faster.
            forward, input_pass, weight_pass = map(max, grade.times, least)
            costs.append(Cost(forward, input_pass, weight_pass, **sizes, recompute=name))
        return dataclasses.replace(costs[0], alternatives=tuple(costs[1:]))


class _Walk:
    """Carries a microbatch through the layers, and remembers the kinds that it has met."""

    def __init__(self, x: Any, kwargs: dict[str, Any], device: torch.device, fuse: bool) -> None:
        self._value, self._kwargs, self._device, self._fuse = x, kwargs, device, fuse
        self._known: dict[Hashable, list[_Kind]] = {}
        self._layers: list[tuple[_Kind, int, int]] = []

    def take(
        self,
        layer: nn.Module,
        loss_fn: Callable[[Any, Any], Any] | None,
        target: Any,
        *,
        recompute: bool,
    ) -> None:
        """Run the next layer, and measure it unless it is like an earlier one."""
        subject = _subject(layer)
        looks = description(subject, self._value), loss_fn is None
        parameters = size_of(list(layer.parameters()))
        spread, keywords = arguments_for(layer, self._value, self._kwargs)

        def forward(grade: str, inputs: tuple[Any, ...]) -> Any:
            with recomputing(subject, grade):
                output = layer(*inputs, **keywords)
            return output if loss_fn is None else loss_fn(output, target)

        def trial_in(grade: str) -> Trial:
            return Trial(functools.partial(forward, grade), spread, self._device, self._fuse)

        trial = trial_in("none")
        modules = [layer, loss_fn] if isinstance(loss_fn, nn.Module) else [layer]
        with self._standing_in(modules, trial) as flops:
            # Settings do not show everything, so the work and the habits are compared too.
            grades = candidate_grades(subject, (spread, keywords), trial) if recompute else ()
            alike = self._known.setdefault((looks, grades), [])
            kind = next((k for k in alike if abs(k.flops - flops) <= _FLOP_TOLERANCE * flops), None)
            if kind is None:
                alike.append(kind := _Kind(modules, flops, {"none": (plain := _Grade.of(trial))}))
                for name, other in safe_grades(subject, grades, trial_in).items():
                    grade = _Grade.of(other)
                    if grade.sizes.held_after_forward < plain.sizes.held_after_forward:
                        kind.grades[name] = grade
            self._value = trial.output()
        if not tensors_in(self._value):
            raise TypeError(
                f"The layer returned {type(self._value).__name__}, which holds no tensor. Return "
                "a tensor, or a tuple, list or dict of them."
            )
        sent = size_of(self._value) if loss_fn is None else 0
        self._layers.append((kind, sent, parameters))

    def costs(self) -> list[Cost]:
        """Time the kinds in rounds, so that a drift in speed affects them equally."""
        kinds = [kind for alike in self._known.values() for kind in alike]
        for kind in kinds * (_ROUNDS - 1):
            with self._standing_in(kind.modules, kind.grades["none"].trial):
                for grade in kind.grades.values():
                    grade.runs.extend(time_passes(grade.trial))
        return [kind.cost(sent, parameters) for kind, sent, parameters in self._layers]

    @contextlib.contextmanager
    def _standing_in(self, modules: list[nn.Module], trial: Trial) -> Iterator[int]:
        """Swap the modules' state for copies, and yield the FLOPs of a first run."""
        with Sandbox(self._device) as sandbox:
            sandbox.stand_in(*modules)
            with Meter(sandbox.set_aside) as counter:
                list(trial.split())
            yield counter.flops


def _listed(modules: Iterable[nn.Module]) -> list[nn.Module]:
    if not isinstance(modules, Iterable):
        raise TypeError(
            f"modules must be an nn.Sequential or a list of layers, not {type(modules).__name__}"
        )
    layers = list(modules)
    if not layers:
        raise ValueError("modules is empty")
    for index, layer in enumerate(layers):
        if not isinstance(layer, nn.Module):
            raise TypeError(f"modules[{index}] must be an nn.Module, not {type(layer).__name__}")
        check_can_stand_in(layer, f"modules[{index}]")
    return layers


def choose_device(
    given: torch.device | str | int | None, layers: list[nn.Module], x: Any
) -> torch.device:
    """Return the device that is given, or else the accelerator that anything is on, or the CPU."""
    if given is None:
        tensors = [*tensors_in(x), *(tensor for layer in layers for tensor in layer.parameters())]
        given = next((t.device for t in tensors if not (t.is_cpu or t.is_meta)), "cpu")
    device = torch.device(given)
    if device.type == "cpu":
        return device
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != device.type:
        raise ValueError(f"device is {device}, which is neither the CPU nor an accelerator here")
    if device.index is None:
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device
