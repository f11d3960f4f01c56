"""What takes a block's place in a stage's copy of a language model."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_unflatten


class Call(NamedTuple):
    """A block's arguments. The first tensor among them is the hidden state."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def hidden(self) -> Tensor:
        """The hidden state."""
        key = self._key()
        found: Tensor = self.args[key] if isinstance(key, int) else self.kwargs[key]
        return found

    def with_hidden(self, hidden: Tensor | None) -> "Call":
        """Return these arguments, with another hidden state."""
        key = self._key()
        if isinstance(key, int):
            return Call((*self.args[:key], hidden, *self.args[key + 1 :]), self.kwargs)
        return Call(self.args, self.kwargs | {key: hidden})

    def _key(self) -> int | str:
        given: list[tuple[int | str, Any]] = [*enumerate(self.args), *self.kwargs.items()]
        for key, value in given:
            if isinstance(value, Tensor):
                return key
        raise ValueError("its blocks are given no hidden state")


class Habits(NamedTuple):
    """What a block does with the hidden state, which is the first thing that it returns."""

    result: TreeSpec
    writes_input: bool

    def result_of(self, hidden: Tensor) -> Any:
        """Return what the block would, with None for all but the hidden state."""
        return tree_unflatten([hidden, *[None] * (self.result.num_leaves - 1)], self.result)


class Gate(nn.Module):
    """Calls `run(block, call)` for the model. It has a `block` only if that is the stage's own."""

    def __init__(
        self, run: Callable[[Any, Call], Any], likeness: nn.Module, block: nn.Module | None = None
    ) -> None:
        super().__init__()
        vars(self).update(_run=run, _likeness=likeness)
        self.add_module("block", block)

    def __getattr__(self, name: str) -> Any:
        """Answer a model that asks a block for its settings, such as its kind of mask."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            return getattr(vars(self)["_likeness"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Take the model's call."""
        return self._run(self.block, Call(args, kwargs))
