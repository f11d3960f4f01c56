"""Finds a model's output layer, and makes what stands in for it. The model is not changed."""

import contextlib
import contextvars
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stagegrad._partition.blanks import Blank
from stagegrad._partition.blocks import find_lists
from stagegrad._partition.spread.logits import Logits, SpreadError
from stagegrad._partition.spread.slices import Slice
from stagegrad._torch.modules import has_call_hooks
from stagegrad._torch.tensor_hooks import has_hooks

_TILE = 128  # rows; an accelerator's matmuls are slow on other multiples
_wants_logits = contextvars.ContextVar("wants_logits", default=False)


def slices_for(ranks: int) -> int:
    """Return how many slices the output layer is cut into."""
    return max(2, ranks)


@contextlib.contextmanager
def giving_logits(is_wanted: bool) -> Iterator[None]:
    """Have a spread output layer return a tensor, as for a prediction."""
    token = _wants_logits.set(is_wanted)
    try:
        yield
    finally:
        _wants_logits.reset(token)


class Head(nn.Module):
    """Takes the place of the linear layer at `path`. Its children are the slices."""

    def __init__(self, path: str, whole: nn.Linear, count: int, device: torch.device) -> None:
        super().__init__()
        self.path, self.stands_for = path, weakref.ref(whole)
        self.out_features, self.in_features = width, _ = whole.weight.shape
        count = min(count, width)
        tile = _TILE if width >= 8 * _TILE * count else 1
        starts = [round(width * number / count / tile) * tile for number in range(count)]
        self.names = [f"slice_{number}" for number in range(count)]
        for name, ends in zip(self.names, itertools.pairwise([*starts, width]), strict=True):
            self.add_module(name, Slice(self.in_features, range(*ends)))
        self._forms = {}
        for key, tensor in whole.named_parameters():
            self._forms[key] = f"{path}.{key}", tensor.shape, tensor.dtype, device
            for one in self.slices():
                setattr(one, key, rows_of(tensor, one.rows))

    @property
    def weight(self) -> Tensor:
        """Has only the whole weight's form, since models ask for its dtype."""
        return _Whole.make(*self._forms["weight"])

    @property
    def bias(self) -> Tensor | None:
        """The same for the bias."""
        return _Whole.make(*self._forms["bias"]) if "bias" in self._forms else None

    def slices(self) -> list[Any]:
        """Return them, in order."""
        return [getattr(self, name) for name in self.names]

    def forward(self, input: Tensor) -> Any:
        """Return the logits."""
        if not _wants_logits.get():
            return Logits.of(self.path, self.slices(), self.out_features, input)
        parts: tuple[Tensor, ...] = ()
        for one in self.slices():
            input, parts = one(input, parts)
        return torch.cat(parts, -1)


class _Whole(Blank):
    """The weight that no rank has."""

    def refuse(self) -> Any:
        raise SpreadError(f"{self.origin} is read outside its layer's call, and no rank has it all")


def named_modules(
    model: nn.Module, head: Head | None, remove_duplicate: bool = True
) -> Iterator[tuple[str, nn.Module]]:
    """Yield a model's modules, with a head in the place of its output layer."""
    for name, module in model.named_modules(remove_duplicate=remove_duplicate):
        if head is not None and module is head.stands_for():
            yield from head.named_modules(prefix=name)
        else:
            yield name, module


def rows_of(whole: Tensor, rows: slice, to: torch.device | None = None) -> nn.Parameter:
    """Return a parameter that is a view of some rows, or their copy on a device."""
    values = whole.detach()[rows]
    made = nn.Parameter(values if to is None else values.to(to, copy=True), whole.requires_grad)
    if type(made) is nn.Parameter:  # a fake tensor's attributes are its own
        vars(made).update({k: v for k, v in vars(whole).items() if not isinstance(v, Tensor)})
        if whole.grad_dtype != whole.dtype:
            made.grad_dtype = whole.grad_dtype
    return made


def heads_of(model: nn.Module, count: int, device: torch.device) -> Iterator[Head]:
    """Yield one for each layer that may be the output layer, the likeliest first."""
    paths = {module: path for path, module in model.named_modules() if path}
    for module in dict.fromkeys(_candidates(model, list(paths))):
        check_head(paths[module], module)
        yield Head(paths[module], module, count, device)


def _candidates(model: Any, modules: list[nn.Module]) -> list[Any]:
    named = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if named in modules:
        return [named]
    blocks = [block for blocks in find_lists(model) for block in blocks]
    inner = {part for block in blocks for part in block.modules() if part is not block}
    linear = [module for module in reversed(modules) if isinstance(module, nn.Linear)]
    if not linear:
        raise SpreadError("the model has no nn.Linear to be its output layer")
    if isinstance(model, nn.Sequential):
        return linear[:1]
    outer = [module for module in linear if module not in inner] or linear[:1]
    return [max(outer, key=lambda module: module.out_features), outer[0]]


def check_head(path: str, module: nn.Module) -> None:
    """Refuse an output layer that does more than its slices would."""
    is_linear = type(module).forward is nn.Linear.forward and "forward" not in vars(module)
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    if not is_linear or "weight" not in tensors or tensors.keys() - {"weight", "bias"}:
        kind = f"{type(module).__module__}.{type(module).__name__}"
        raise SpreadError(
            f"the output layer {path} is a {kind}, and not a plain nn.Linear",
            "Keep adapters and other changes off that layer",
        )
    if has_call_hooks(module) or any(map(has_hooks, tensors.values())):
        raise SpreadError(
            f"the output layer {path} or its weight has a hook, which needs it whole",
            "Remove the hook",
        )
    if len(tensors["weight"]) < 2:
        raise SpreadError(f"the output layer {path} has only one class")
