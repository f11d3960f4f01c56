"""Python's and numpy's random numbers, in the code that every stage runs again."""

import random
from typing import Any

import numpy as np


def host_state() -> list[Any]:
    """Return the states of Python's generator and of numpy's, as JSON can hold them."""
    version, words, normal = random.getstate()
    state: Any = np.random.get_state()
    packed = np.array(words, np.uint32).tobytes().hex()
    return [version, packed, normal, state[0], state[1].tobytes().hex(), *state[2:]]


def _set_host_state(state: list[Any]) -> None:
    version, words, normal, name, key, *rest = state
    words, key = (np.frombuffer(bytes.fromhex(one), np.uint32) for one in (words, key))
    random.setstate((version, tuple(words.tolist()), normal))
    np.random.set_state((name, key, *rest))  # type: ignore[arg-type]


class Draws:
    """Gives a replay the numbers that the first run drew.

    No mode sees such a draw. So the generators' states are noted between the taped calls, and
    those that were drawn from go on the tape.
    """

    def __init__(self, states: dict[str, list[Any]]) -> None:
        self._states = states  # by the place on the tape
        self._last: tuple[str, list[Any]] | None = None
        self._own: list[Any] | None = host_state()

    def begin(self, place: str) -> None:
        """Start a stretch of the model's Python."""
        if place in self._states:
            _set_host_state(self._states[place])
        self._last = place, host_state()

    def end(self) -> None:
        """Finish a stretch. After the replay, the stage goes on with its own numbers."""
        if self._last is not None and self._last[1] != host_state():
            self._states[self._last[0]] = self._last[1]
        if self._own is not None:
            _set_host_state(self._own)
        self._last = self._own = None
