"""Builds a transformers causal language model on fake tensors, and costs its layers."""

import contextlib
import functools
import json
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from stagegrad._partition.calls import Task
from stagegrad._partition.layers import cut_model
from stagegrad._partition.recomputation import recomputing
from stagegrad._partition.trees import size_of
from stagegrad._torch.dispatch import FakeTensorMode
from stagegrad.schedules._cost import GRADES, Cost
from stagegrad.schedules._estimating.tally import Tally, Work
from stagegrad.schedules._measuring.likeness import description
from stagegrad.schedules._measuring.trial import Trial

_ATTENTION = "stagegrad_estimate"
_CPU = torch.device("cpu")
_LARGEST_CONFIG = 2**24


class Rates(NamedTuple):
    """What a rank sustains in a second."""

    flops: float
    traffic: float  # bytes to and from its memory


class Model(NamedTuple):
    """The costs of the embedding, of each block, and of the head with the loss."""

    layers: list[Cost]
    spread: list[Cost]  # the same with the head in slices, if that was asked for
    parameters: int  # their number, with tied ones counted once
    tied: int  # the bytes that the embedding and the head share
    fuses_attention: bool


def read_config(source: str) -> Any:
    """Return the config in a file or a folder, or the one of a model on the Hub."""
    path = Path(source).expanduser()
    if not path.exists() and (path.suffix == ".json" or source.startswith((".", "/", "~"))):
        raise ValueError(f"there is no file or folder {source}")
    try:
        if not path.exists():
            return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        path = path / "config.json" if path.is_dir() else path
        if path.stat().st_size > _LARGEST_CONFIG:
            raise ValueError("it is too large to be one")
        settings = json.loads(path.read_bytes())  # which also takes UTF-16 and a byte order mark
        if not isinstance(settings, dict) or "model_type" not in settings:
            raise ValueError('it has no "model_type"')
        if settings["model_type"] not in transformers.CONFIG_MAPPING:
            raise ValueError(
                f"transformers {transformers.__version__} has no model of type "
                f"{settings['model_type']!r}. Check the spelling, upgrade transformers, or use "
                "stagegrad.schedules.measure."
            )
        return transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    except Exception as error:  # transformers checks a config with errors of many types
        raise ValueError(f"cannot read a config from {source}: {error}") from error


def count_blocks(config: Any) -> int:
    """Return the number of transformer blocks, or refuse what is not a causal language model."""
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(
            f"a model of type {config.model_type!r} is not a causal language model. Use "
            "stagegrad.schedules.measure and fit for it."
        )
    count = getattr(config.get_text_config(decoder=True), "num_hidden_layers", None)
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"the config's number of layers is {count!r}")
    return count


def model_costs(
    config: Any,
    shape: tuple[int, int],
    dtype: torch.dtype,
    rates: Rates,
    *,
    checkpoints: bool = False,
    recompute: bool = False,
    slices: int = 0,
) -> Model:
    """Cost a microbatch of `shape`, sequences by tokens.

    With `checkpoints` every block is under one. With `recompute` each offers its grades.
    """
    tally = Tally()
    attended = []

    def attention(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
    ) -> tuple[Tensor, None]:
        attended.append(True)
        return tally.attention(query, key, value, options.get("sliding_window")), None

    transformers.AttentionInterface.register(_ATTENTION, attention)
    transformers.AttentionMaskInterface.register(_ATTENTION, _mask)
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    model = _build(config, dtype, fake)
    known: dict[Hashable, tuple[Cost, Any]] = {}

    def costs(task: Task, slices: int) -> list[Cost]:
        measured = cut_model(model, task, _CPU, slices=slices).for_measuring(task)
        modules, value, layers = measured["modules"], measured["x"], []
        for number, layer in enumerate(modules):
            is_block = 0 < number < len(modules) - max(1, slices)
            kind = description(getattr(layer, "costs_as", layer), value)
            kind = kind, 0 if is_block else slices
            if kind not in known:
                trial = Trial(_forward(layer, checkpoints and is_block), value, _CPU)
                output, work = trial.output(), tally.work(trial)
                sent = 0 if number == len(modules) - 1 else size_of(output)
                cost = _cost(work, rates, sent, size_of([*layer.parameters()]))
                if recompute and is_block and hasattr(layer, "costs_as"):
                    others = _graded_work(tally, layer, value)
                    cost = _with_alternatives(cost, work, others, rates)
                known[kind] = cost, output
            cost, value = known[kind]
            layers.append(cost)
        return layers

    with fake:
        tokens = torch.zeros(shape, dtype=torch.long)
        inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
        task = Task((), inputs, None, lambda output, _: output.loss)
        layers, spread = costs(task, 0), costs(task, slices) if slices else []
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = size_of([*{*table.parameters()} & {*head.parameters()}]) if head is not None else 0
    count = sum(weight.numel() for weight in model.parameters())
    return Model(layers, spread, count, tied, bool(attended))


def _cost(work: Work, rates: Rates, sent: int, parameters: int) -> Cost:
    forward, input_pass, weight_pass = (flops / rates.flops for flops in work.flops)
    sizes: Any = {**work.sizes._asdict(), "sent": sent, "parameters": parameters}
    return Cost(forward, input_pass, weight_pass, **sizes)


def _graded_work(tally: Tally, block: Any, value: Any) -> dict[str, Work]:
    def forward(grade: str, box: Any) -> Any:
        with recomputing(block.costs_as, grade):
            return block(box)

    found = {}
    for grade in GRADES[1:]:
        with contextlib.suppress(RuntimeError):  # it writes to a result that would be kept
            found[grade] = tally.work(Trial(functools.partial(forward, grade), value, _CPU))
    return found


def _with_alternatives(cost: Cost, plain: Work, others: dict[str, Work], rates: Rates) -> Cost:
    """Add the grades that hold less than the one before.

    The sustained rate of FLOPs allows for the norms and activations between matmuls. So what is
    recomputed takes the longer of its FLOPs and its memory traffic.
    """
    alternatives, held = [], cost.held_after_forward
    for grade, work in others.items():
        other = _cost(work, rates, cost.sent, cost.parameters)
        least = cost.input_pass + (work.traffic - plain.traffic) / rates.traffic
        if other.held_after_forward < held:
            held = other.held_after_forward
            input_pass = max(other.input_pass, least)
            alternatives.append(replace(other, input_pass=input_pass, recompute=grade))
    return replace(cost, alternatives=tuple(alternatives))


def _mask(batch_size: int, q_length: int, kv_length: int, dtype: torch.dtype, **_: Any) -> Tensor:
    """Return a mask that takes no memory. A fused kernel needs none, but a model may read it."""
    return torch.zeros((), dtype=dtype).expand(batch_size, 1, q_length, kv_length)


def _build(config: Any, dtype: torch.dtype, fake: FakeTensorMode) -> Any:
    # On the meta device first, because initialisers may look at values.
    with torch.device("meta"):
        build: Any = transformers.AutoModelForCausalLM.from_config
        model = build(config, dtype=dtype, trust_remote_code=False)
    model.set_attn_implementation(_ATTENTION)  # one that has no such choice keeps its own
    made: dict[Tensor, Tensor] = {}
    with fake:
        for module in model.modules():
            weights = module.named_parameters(recurse=False, remove_duplicate=False)
            for name, old in [*weights, *module.named_buffers(recurse=False)]:
                if old not in made:
                    new = torch.empty(old.shape, dtype=old.dtype)
                    is_weight = isinstance(old, nn.Parameter)
                    made[old] = nn.Parameter(new, old.requires_grad) if is_weight else new
                setattr(module, name, made[old])
    return model.train()


def _forward(layer: nn.Module, checkpoints: bool) -> Callable[[Any], Any]:
    def forward(*tensors: Tensor) -> Any:
        return layer({"value": tensors})

    def checkpointed(box: Any) -> Any:
        return checkpoint(forward, *box["value"], use_reentrant=False)

    return checkpointed if checkpoints else layer
