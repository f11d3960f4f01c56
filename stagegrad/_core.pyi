from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Self, TypeAlias, final

from torch import Tensor
from torch.autograd.graph import Node

from stagegrad._native.planner import Planner

_Endpoint: TypeAlias = Tensor | tuple[Node, int]

LEAF: int
BUILTIN: int
HEAVY: int
PYTHON: int
WRAPS_PYTHON: int
REDUCED: int
SPLITTABLE: int
IN_ORDER: int
REENTRANT: int
TWO_PART: int
DEFERS: int
WRITES: int
POST_HOOKED_LEAF: int
NO_STAGE: int
DUTY_RUNS: int
ROLE_ACCUMULATE: int
WHOLE_NO_SPLITTER: int
WHOLE_POST_HOOKED: int
BYTE: Any
ENTRY: Any
__test__: dict[str, str]

def has_open_passes() -> bool: ...
def is_node(candidate: object) -> bool: ...

@final
class Backward(Planner):
    around: Callable[[int | None, bool], AbstractContextManager[Any]] | None
    make_room: Callable[[], int] | None
    on_nested_pass: Callable[[Backward, list[tuple[int, int]]], None] | None
    def __new__(
        cls,
        options: object,
        deferral: Callable[[], object],
        subclasses: object,
        hidden_tensors: object,
        plain_product: object,
    ) -> Self: ...
    def label(self, split_traits: int, rest: bool, accumulate: bool, stage_each: bool) -> None: ...
    def mark_input(self, tensor: Tensor | None) -> None: ...
    def seed(
        self,
        index: int,
        root: _Endpoint,
        seed: Tensor | None,
        around: Callable[[Tensor | None, int | None, bool], AbstractContextManager[Any]] | None,
    ) -> None: ...
    @property
    def running_node(self) -> int: ...
    def advance(
        self, stages: int, collect: bool, trace: Callable[[str, str], None] | None
    ) -> list[Tensor | None]: ...
    @property
    def held_bytes(self) -> int: ...
    @property
    def fused_count(self) -> int: ...
    def close(self) -> None: ...
    @property
    def arena_bytes(self) -> int: ...
