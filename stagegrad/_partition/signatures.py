"""How to call a layer on the previous one's output."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


def arguments_for(
    module: nn.Module, given: Any, keywords: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return how to call a layer on the previous one's output, with the keywords that it takes.

    A tuple is spread over the arguments, as by a pipeline stage, unless the layer takes only one,
    as in an `nn.Sequential`.
    """
    signature, names = signature_of(module), keywords_of(module)
    taken = {name: value for name, value in keywords.items() if names is None or name in names}
    if isinstance(given, tuple | list):
        try:
            signature.bind(*given, **taken)
        except TypeError:
            return (given,), taken
        return tuple(given), taken
    return (given,), taken


def keywords_of(module: nn.Module) -> set[str] | None:
    """Return the names of a layer's arguments, or None if it takes any."""
    entries = signature_of(module).parameters
    takes_any = any(entry.kind == entry.VAR_KEYWORD for entry in entries.values())
    return None if takes_any else set(entries)


def signature_of(module: nn.Module) -> inspect.Signature:
    """Return the arguments that a layer takes."""
    # A wrapper, such as torch.compile's, takes anything and passes it on to its only child.
    signature, children = inspect.signature(module.forward), list(module.children())
    kinds = [entry.kind for entry in signature.parameters.values()]
    takes_anything = kinds == [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]
    return signature_of(children[0]) if takes_anything and len(children) == 1 else signature


def call_layer(layer: nn.Module, value: Any, kwargs: Mapping[str, Any]) -> Any:
    """Call a layer as `nn.Sequential` does, or else as `measure` does."""
    if isinstance(value, Tensor) and not kwargs:
        return layer(value)
    args, taken = arguments_for(layer, value, kwargs)
    try:
        signature_of(layer).bind(value, **taken)
    except TypeError:
        return layer(*args, **taken)
    return layer(value, **taken)
