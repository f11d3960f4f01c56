"""What `transformers` and PEFT need of a model in order to load or save it, without its weights."""

import functools
import sys
import types
from typing import Any

import torch
from torch import Tensor, nn

from stagegrad.pipelining._training.storage.names import plain

_HOOKS = [name for name in vars(nn.Module()) if "hooks" in name]
_CODE = (types.FunctionType, types.MethodType, functools.partial)  # may refer to the model


class Skeleton:
    """A copy of a model on the meta device, which shares its configs and cannot be run.

    Attributes:
        root: The copy.
        base: The `transformers` model within it.
        prefix: What comes before the names of the base's tensors.
    """

    def __init__(self, model: nn.Module, path: str) -> None:
        self._path = path
        self.root: Any = _copied(model, {})
        self.base: Any = self.root.get_submodule(path)
        self.prefix = f"{plain(path)}.".lstrip(".")

    @staticmethod
    def of(model: nn.Module) -> "Skeleton | None":
        """Return one if the model is a `transformers` model, or has exactly one within it."""
        kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
        paths = [path for path, module in model.named_modules() if isinstance(module, kind)]
        if paths and (not paths[0] or all(f"{one}.".startswith(f"{paths[0]}.") for one in paths)):
            return Skeleton(model, paths[0])
        return None

    def follow(self, model: nn.Module) -> None:
        """Take the configs that the model has been given since."""
        attributes = vars(model.get_submodule(self._path))
        for name in attributes.keys() & {"config", "generation_config"}:
            vars(self.base)[name] = attributes[name]


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """A deep copy would fail on some attributes, and keep the model alive through others."""
    if id(value) in copies:
        return copies[id(value)]
    made: Any
    if isinstance(value, nn.Module):
        copies[id(value)] = made = object.__new__(type(value))
        for name, member in vars(value).items():
            if name in _HOOKS:
                vars(made)[name] = type(member)()
            elif not isinstance(member, _CODE):
                vars(made)[name] = _copied(member, copies)
    elif isinstance(value, Tensor):
        made = torch.empty(value.shape, dtype=value.dtype, device="meta")
        if isinstance(value, nn.Parameter):
            made = nn.Parameter(made, value.requires_grad)
        copies[id(value)] = made
    elif isinstance(value, dict):
        made = {key: _copied(member, copies) for key, member in value.items()}
    elif type(value) in (list, tuple, set):
        made = type(value)(_copied(member, copies) for member in value)
    else:
        made = None if isinstance(value, (*_CODE, torch.utils.hooks.RemovableHandle)) else value
    return made
