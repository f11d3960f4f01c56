"""Builds a transformers causal language model on fake tensors, and costs its layers."""

import contextlib
import json
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from stagegrad._partition.blocks import find_blocks
from stagegrad._partition.trees import size_of, tensors_in
from stagegrad._torch.dispatch import FakeTensorMode
from stagegrad._torch.tensors import tree_map_only
from stagegrad.schedules._cost import Cost
from stagegrad.schedules._estimating.tally import Tally
from stagegrad.schedules._measuring.likeness import description
from stagegrad.schedules._measuring.trial import Trial

_ATTENTION = "stagegrad_estimate"
_CPU = torch.device("cpu")
_LARGEST_CONFIG = 2**24


class Model(NamedTuple):
    """The costs of the embedding, of each block, and of the head with the loss."""

    layers: list[Cost]
    parameters: int  # their number, with tied ones counted once
    fuses_attention: bool


class _Call(NamedTuple):
    """How the model called a block."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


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
    config: Any, shape: tuple[int, int], dtype: torch.dtype, checkpoints: bool, flop_rate: float
) -> Model:
    """Cost a microbatch of `shape`, sequences by tokens."""
    tally = Tally()
    attended = []

    def attention(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
    ) -> tuple[Tensor, None]:
        attended.append(True)
        return tally.attention(query, key, value, options.get("sliding_window")), None

    transformers.AttentionInterface.register(_ATTENTION, attention)
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    model = _build(config, dtype, fake)
    with fake:
        tokens = torch.zeros(shape, dtype=torch.long)
        blocks = list(model.get_submodule(find_blocks(model, count_blocks(config))))
        calls = _record_calls(model, blocks, tokens)
        embedding = model.get_input_embeddings()
        before, after = _outer_parameters(model, blocks)
        hidden = torch.empty_like(calls[0].args[0], requires_grad=True)
        sent = size_of(hidden)
        layers = [tally.cost(Trial(embedding, tokens, _CPU), flop_rate, sent, before)]
        known: dict[Hashable, Cost] = {}
        for block, call in zip(blocks, calls, strict=True):
            kind = description(block, (call.args, call.kwargs))
            if kind not in known:
                trial = Trial(_block_forward(block, call, checkpoints), hidden, _CPU)
                known[kind] = tally.cost(trial, flop_rate, sent, size_of([*block.parameters()]))
            layers.append(known[kind])
        with _bypassed(blocks, calls) as head_input:

            def head(value: Tensor) -> Any:
                head_input.append(value)
                return model(input_ids=tokens, labels=tokens, use_cache=False).loss

            layers.append(tally.cost(Trial(head, hidden, _CPU), flop_rate, 0, after))
    return Model(layers, sum(weight.numel() for weight in model.parameters()), bool(attended))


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


def _outer_parameters(model: Any, blocks: list[nn.Module]) -> tuple[int, int]:
    """Return the bytes of the parameters that go with the embedding, and with the head."""
    inner = {weight for block in blocks for weight in block.parameters()}
    tables = (part for part in model.modules() if isinstance(part, nn.Embedding))
    before = {weight for table in tables for weight in table.parameters()} - inner
    after = set(model.parameters()) - inner - before
    if (head := model.get_output_embeddings()) is not None:
        after |= set(head.parameters())  # a tied weight is on both ranks
    return size_of(list(before)), size_of(list(after))


def _record_calls(model: Any, blocks: list[nn.Module], tokens: Tensor) -> list[_Call]:
    calls: dict[nn.Module, _Call] = {}

    def record(block: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        calls[block] = _Call(args, kwargs, output)

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for block in blocks:
            hooks.callback(block.register_forward_hook(record, with_kwargs=True).remove)
        model(input_ids=tokens, use_cache=False)
    if len(calls) < len(blocks) or not all(call.args for call in calls.values()):
        raise ValueError("it does not pass its hidden states through every block in turn")
    return [calls[block] for block in blocks]


def _block_forward(block: nn.Module, call: _Call, checkpoints: bool) -> Callable[[Tensor], Tensor]:
    def forward(hidden: Tensor) -> Tensor:
        return tensors_in(block(hidden, *call.args[1:], **call.kwargs))[0]

    def checkpointed(hidden: Tensor) -> Any:
        return checkpoint(forward, hidden, use_reentrant=False)

    return checkpointed if checkpoints else forward


@contextlib.contextmanager
def _bypassed(blocks: list[nn.Module], calls: list[_Call]) -> Iterator[list[Tensor]]:
    """Make the blocks do nothing, and the last return what is put in the list.

    So the model's own code runs its last norm, its head and its loss, whatever they are called.
    """
    waiting: list[Tensor] = []

    def bypass(output: Any, is_last: bool) -> Callable[..., Any]:
        def forward(*_: Any, **__: Any) -> Any:
            if not is_last:
                return output
            first, value = tensors_in(output)[0], waiting.pop()
            return tree_map_only(Tensor, lambda old: value if old is first else old, output)

        return forward

    for block, call in zip(blocks, calls, strict=True):
        vars(block)["forward"] = bypass(call.output, block is blocks[-1])
    try:
        yield waiting
    finally:
        for block in blocks:
            del vars(block)["forward"]
