"""What passes between the members of an `nn.Sequential` in which nothing else does."""

import json
from typing import Any

from torch import Tensor

from stagegrad._partition.calls import Carried
from stagegrad._partition.plan import Plan


def packed(plan: Plan, value: Any) -> Carried:
    """Return a layer's result, for sending. A lone tensor needs no note."""
    if isinstance(value, Tensor):
        return Carried((value,))
    numbers: dict[Tensor, int] = {}

    def number(leaf: object) -> int:
        if not isinstance(leaf, Tensor):
            raise TypeError(
                f"A layer returns a {type(leaf).__name__}, which it did not for the example, and "
                "which cannot pass between stages. Use tensors, or tuples, lists and dicts of them."
            )
        return numbers.setdefault(leaf, len(numbers))

    note = json.dumps(plan.codec.encode(value, number), separators=(",", ":"))
    return Carried(tuple(numbers), note)


def unpacked(plan: Plan, received: Carried) -> Any:
    """Return the value that was packed."""
    if not received.note:
        return received.tensors[0]
    return plan.codec.decode(json.loads(received.note), received.tensors.__getitem__)
