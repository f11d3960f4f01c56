from collections.abc import Sequence

from typing_extensions import disjoint_base

from stagegrad.schedules._search.cuts import Layer

@disjoint_base
class Chain:
    @property
    def shortfall(self) -> int: ...
    @property
    def bound(self) -> int: ...
    @property
    def cut(self) -> tuple[int, ...]: ...
    @property
    def levels(self) -> tuple[int, ...]: ...
    @property
    def taken(self) -> tuple[int, ...]: ...
    def __init__(
        self,
        layers: Sequence[Sequence[Layer]],
        savings: Sequence[int],
        owners: Sequence[int],
        links: Sequence[tuple[int, float]],
        counts: Sequence[int],
        levels: Sequence[int],
        limits: Sequence[int],
        device_limits: Sequence[int],
        microbatches: int,
        overhead: int,
        *,
        has_working_memory: bool,
        is_fixed: bool,
    ) -> None: ...

__test__: dict[str, str]
