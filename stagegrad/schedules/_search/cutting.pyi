from enum import IntEnum

from stagegrad.schedules._search.chain import Chain

class Aim(IntEnum):
    FAST = 0
    EVEN = 1
    LEAN = 2

def improve(chain: Chain, aim: int, steps: int, seed: int, tightness: int = 100) -> None: ...

__pyx_capi__: dict[str, object]
__test__: dict[str, str]
