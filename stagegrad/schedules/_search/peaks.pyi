from collections.abc import Iterable

from typing_extensions import disjoint_base

from stagegrad.schedules._search.chain import Chain

@disjoint_base
class Peaks:
    def __init__(self, chain: Chain) -> None: ...
    def time_of(self, passes: Iterable[int]) -> int: ...

__test__: dict[str, str]
