"""How a model is called on a microbatch, and how a loss is read from its output."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from stagegrad._partition.calls import Task
from stagegrad._partition.signatures import keywords_of
from stagegrad.pipelining._training.batches import Batch


class Loss(NamedTuple):
    """A microbatch's loss, and the scalars that are reported beside it."""

    value: Tensor
    metrics: Mapping[str, Any]


class Caller:
    """Knows a model's conventions. It keeps no layer alive."""

    def __init__(self, model: nn.Module, loss_fn: Callable[[Any, Any], Any] | None) -> None:
        self.loss_fn = loss_fn
        self._is_chain = isinstance(model, nn.Sequential)
        is_plain = self._is_chain and type(model).forward is nn.Sequential.forward
        taken = list(map(keywords_of, model.children())) if is_plain else [None]
        self._keywords = None if None in taken else {name for one in taken for name in one or ()}
        # A PEFT model passes for the one inside it.
        kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
        parts = model.modules() if hasattr(model, "config") and not self._is_chain else ()
        inner: Any = next((part for part in parts if isinstance(part, kind)), None)
        self.main_input: str | None = None
        self._settings: dict[str, Any] = {}
        if inner is not None:
            name = inner.main_input_name
            self.main_input = name if isinstance(name, str) else name[0]
            if not inner.config.return_dict:
                self._settings["return_dict"] = True
            takes = inspect.signature(inner.forward).parameters
            has_any = any(entry.kind == entry.VAR_KEYWORD for entry in takes.values())
            text = inner.config.get_text_config(decoder=True)
            if "use_cache" in takes or (has_any and hasattr(text, "use_cache")):
                self._settings["use_cache"] = False

    def check(self, batch: Batch) -> None:
        """Refuse a keyword that no layer of an `nn.Sequential` would be given."""
        if self._keywords is not None and (unused := batch.kwargs.keys() - self._keywords):
            raise TypeError(f"No layer of the model takes the keyword {min(unused)!r}")

    def task(self, microbatch: Batch, finish: Callable[[Any, Any], Any]) -> Task:
        """Return the call of the uncut model."""
        x, target, kwargs = microbatch
        if self._is_chain:
            return Task((x,), dict(kwargs), target, finish)
        args: tuple[Any, ...] = x if isinstance(x, tuple) else (x,)
        keywords: dict[str, Any] = {}
        if isinstance(x, Mapping):
            args, keywords = (), dict(x)
        elif self.main_input and len(args) == 1:
            keywords[self.main_input], args = args[0], ()
        if twice := keywords.keys() & kwargs.keys():
            raise TypeError(f"{min(twice)} is given twice: in x, and as a keyword")
        keywords |= kwargs
        for name in ("past_key_values", "cache_params", "use_cache") if self.main_input else ():
            if keywords.get(name) is not None and keywords[name] is not False:
                raise ValueError(f"A pipeline keeps no cache, so it does not take {name}=.")
        return Task(args, keywords | self._settings, target, finish)

    def result_of(self, output: Any) -> Any:
        """Return what `loss_fn` and `predict` get: a `transformers` model's logits."""
        logits = getattr(output, "logits", None) if self.main_input else None
        return output if logits is None else logits

    def loss_of(self, output: Any, target: Any) -> Loss:
        """Return a microbatch's loss, or say what is wrong with it."""
        if self.loss_fn is None:
            return Loss(_own_loss(output), {})
        if (result := self.result_of(output)) is not output:
            _refuse_auxiliary_loss(output)
        found = self.loss_fn(result, target)
        has_metrics = isinstance(found, tuple) and len(found) == 2 and isinstance(found[1], Mapping)
        loss = Loss(*found) if has_metrics else Loss(found, {})
        if not _is_scalar(loss.value):
            raise ValueError(f"loss_fn must return a scalar tensor, not {_described(loss.value)}")
        for name, value in loss.metrics.items():
            if not (_is_scalar(value) or isinstance(value, int | float)):
                raise ValueError(f"The metric {name!r} must be a scalar, not {_described(value)}")
        return loss


def _refuse_auxiliary_loss(output: Any) -> None:
    names = output if isinstance(output, Mapping) else ()
    if dropped := [name for name in names if name.endswith("_loss") and _is_scalar(output[name])]:
        raise ValueError(
            f"The model computes {dropped[0]}, an auxiliary loss that loss_fn would drop, since it "
            "is given only the logits. Put the labels in x and leave loss_fn out, or turn it off."
        )


def _own_loss(output: Any) -> Tensor:
    is_mapping = isinstance(output, Mapping)
    loss: Any = output.get("loss") if is_mapping else getattr(output, "loss", output)
    if not _is_scalar(loss):
        raise ValueError(
            f"The model's output, {_described(output)}, is no scalar and has no scalar loss. Give "
            "the model its labels in x, or give the pipeline a loss_fn."
        )
    return loss  # type: ignore[no-any-return]


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1


def _described(value: object) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
