"""A `transformers` language model as a chain of layers: embedding, blocks and output layer.

Note [Every stage runs the whole forward]

Masks, positions and rotary embeddings differ from one architecture to the next, so nothing here
knows them. Each stage calls the model's own `forward`, on a copy of its structure in which other
stages' weights are blanks and their blocks do nothing. The stage's first block is handed the hidden
state that was received, and the call is left by an exception after its last. `tracing.py` makes
sure that this is exact.
"""

import functools
import sys
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from stagegrad._partition.blocks import find_blocks
from stagegrad._partition.calls import Carried, Task
from stagegrad._partition.copies import Blank, Place, pieces_of, rebuilt
from stagegrad._partition.gates import Call, Gate, Habits
from stagegrad._partition.sandbox import Sandbox, check_can_stand_in, random_state_kept
from stagegrad._partition.tracing import Tracer
from stagegrad._partition.trees import detached


def _pretrained_class() -> Any:
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())


def is_language_model(model: nn.Module) -> bool:
    """Whether this is a `transformers` model, or a wrapper that passes for one, as PEFT's do."""
    kind = _pretrained_class()
    return hasattr(model, "config") and any(isinstance(part, kind) for part in model.modules())


class _Left(Exception):
    """Carries the hidden state out of the model's forward."""


class _Passage:
    """One stage's way through the list of blocks."""

    def __init__(self, habits: list[Habits], layers: range) -> None:
        self._habits, self._layers = habits, layers
        self.received: Tensor | None = None  # until the stage's first block has taken it

    def has_gate(self, index: int) -> bool:
        """Whether a block's place needs more than the block. Block 0 is layer 1."""
        is_left_after = index + 2 == self._layers.stop == len(self._habits) + 1
        return index + 1 not in self._layers[1:] or is_left_after

    def run(self, index: int, block: nn.Module | None, call: Call) -> Any:
        """Do what the stage does in a block's place."""
        layer, is_final = index + 1, index == len(self._habits) - 1
        if layer >= self._layers.stop:
            raise _Left(call.hidden)
        if self.received is not None and (layer == self._layers.start or is_final):
            hidden, self.received = self.received, None
            may_write = block is None or self._habits[index].writes_input
            call = call.with_hidden(hidden.clone() if may_write else hidden)
        if block is None:
            return self._habits[index].result_of(call.hidden)
        result = block(*call.args, **call.kwargs)
        if is_final and layer + 1 == self._layers.stop:
            raise _Left(tree_leaves(result)[0])
        return result


class Part(nn.Module):
    """Consecutive layers of a language model. See Note [Every stage runs the whole forward]."""

    def __init__(self, model: nn.Module, passage: _Passage, place: Place, is_first: bool) -> None:
        super().__init__()
        self.model = model
        self._passage, self._place, self._is_first = passage, place, is_first
        self._dtype = self._weights_dtype()

    def _weights_dtype(self) -> torch.dtype | None:
        return next((p.dtype for p in self.parameters() if p.is_floating_point()), None)

    def forward(self, given: Tensor, **kwargs: Any) -> Any:
        """Return the hidden state after the layers, or the logits."""
        dtype = self._weights_dtype()  # FSDP2 may have cast them, and masks follow the embedding's
        self._place.casts = {self._dtype: dtype} if self._dtype and dtype else {}
        self._passage.received = None if self._is_first else given
        try:
            result = self.model(**kwargs)
        except _Left as left:
            result = left.args[0]
        finally:
            unused, self._passage.received = self._passage.received, None
        if unused is not None:
            raise RuntimeError("The model skipped a block, which it did not do for the example.")
        return result


class LanguagePart(NamedTuple):
    """A stage's module, and how it is called."""

    module: Part
    is_last: bool

    def run(self, module: nn.Module, received: Carried | None, task: Task) -> Any:
        """Return what crosses the next cut, or the task's result."""
        output = module(
            received.tensors[0] if received else task.kwargs["input_ids"], **task.kwargs
        )
        return task.finish(output, task.target) if self.is_last else Carried((output,))


class LanguageLayers:
    """All that comes before the blocks, each block, and all that comes after. See `Layers`."""

    varies = False

    def __init__(self, model: Any, example: Task, device: torch.device) -> None:
        self._model, self._place = model, Place(device)
        self._kwargs = {name: value for name, value in example.kwargs.items() if name != "labels"}
        check_can_stand_in(model, "The model")
        try:
            config = model.config.get_text_config(decoder=True)
            _refuse_by_settings(model, config)
            self._path = find_blocks(model, getattr(config, "num_hidden_layers", None))
            with torch.inference_mode(False), torch.enable_grad(), random_state_kept(device):
                given = detached(self._kwargs, device)
                self._trace = Tracer(model, self._path, lambda copy: copy(**given), device).trace()
        except Exception as error:
            cause = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
            raise ValueError(
                f"{_name_of(model)} cannot be cut exactly: {str(cause).rstrip('.')}. To run it, "
                "write its stages yourself, for FittedSchedule."
            ) from error
        self._blocks = list(model.get_submodule(self._path).children())
        self._likenesses = [
            rebuilt(block, lambda _, tensor: Blank(tensor, self._place)) for block in self._blocks
        ]
        self._buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
        self.count = len(self._blocks) + 2

    def users_of(self, name: str) -> Collection[int]:
        """Return the layers that need a tensor. One that none does goes with the first."""
        if name.startswith(f"{self._path}."):
            return [1 + int(name.removeprefix(f"{self._path}.").partition(".")[0])]
        if name in self._buffers:
            return range(self.count)
        if name not in self._trace.after:
            return [0]
        return [0, self.count - 1] if name in self._trace.before else [self.count - 1]

    def refresh(self) -> None:
        """Do nothing."""

    def trial(self, task: Task) -> Any:
        """Run the uncut model, and leave no trace."""
        with Sandbox(self._place.device) as sandbox:
            sandbox.stand_in(self._model)
            return task.finish(self._model.requires_grad_(False)(**task.kwargs), task.target)

    def for_measuring(self, task: Task) -> dict[str, Any]:
        """Return the arguments of `measure`."""
        modules = [self._part(range(layer, layer + 1)) for layer in range(self.count)]
        for module, block in zip(modules[1:], self._blocks, strict=False):
            vars(module)["costs_as"] = block
        given = {"x": task.kwargs["input_ids"], "kwargs": task.kwargs, "target": task.target}
        return {"modules": modules, "loss_fn": task.finish, **given}

    def part(self, layers: range) -> LanguagePart:
        """Return a stage's part."""
        return LanguagePart(self._part(layers), layers.stop == self.count)

    def _part(self, layers: range) -> Part:
        def own(name: str, tensor: Tensor) -> Any:
            is_own = any(layer in layers for layer in self.users_of(name))
            return tensor if is_own else Blank(tensor, self._place)

        passage, blocks = _Passage(self._trace.habits, layers), nn.ModuleList()
        vars(blocks)["_stagegrad_copy"] = True
        for index, (block, likeness) in enumerate(zip(self._blocks, self._likenesses, strict=True)):
            if passage.has_gate(index):
                run = functools.partial(passage.run, index)
                block = Gate(run, likeness, block if index + 1 in layers else None)
            blocks.append(block)
        copy = rebuilt(self._model, own, {self._path: blocks})
        return Part(copy, passage, self._place, 0 in layers)

    def pieces(self, part: Any) -> Iterator[tuple[str, nn.Module]]:
        """Yield the modules of a part's copy of the model."""
        return pieces_of(part.model, "", lambda one: one.block if isinstance(one, Gate) else one)

    def initialise(self, name: str, module: Any) -> None:
        """Do what `transformers` and PEFT do for a new model."""
        names = name.split(".")
        around = (self._model.get_submodule(".".join(names[:n])) for n in range(len(names), -1, -1))
        if owner := next((one for one in around if isinstance(one, _pretrained_class())), None):
            owner._init_weights(module)
        if hasattr(type(module), "reset_lora_parameters"):
            for adapter in module.r:
                module.reset_lora_parameters(adapter, True)


def _name_of(model: nn.Module) -> str:
    return type(
        next(one for one in model.modules() if isinstance(one, _pretrained_class()))
    ).__name__


def _refuse_by_settings(model: Any, config: Any) -> None:
    """Refuse what one run need not show."""
    if getattr(config, "output_router_logits", False):
        raise ValueError(
            "with output_router_logits it computes aux_loss, an auxiliary loss that would be "
            "dropped. Set that to False if you can do without the loss"
        )
    if any(vars(part).get("layerdrop") for part in model.modules()):
        raise ValueError("with layerdrop it skips blocks at random. Set that to 0")
