"""The calls of one microbatch that a later stage must not repeat, and their results."""

import functools
import itertools
import json
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stagegrad._partition.blanks import ANOTHER_PATH, Blank, CutError
from stagegrad._partition.calls import Carried
from stagegrad._partition.notes import leaves_of, name_in_torch
from stagegrad._partition.plan import Plan, Use
from stagegrad._torch.tensors import base_of

MARK = "_stagegrad_slot"  # on each tensor of a tape: the tape's serial number, and the slot
_CPU = torch.device("cpu")
_EMPTY = "[0,[],[],[],{}]"
_serials = itertools.count()


@functools.lru_cache(maxsize=32)
def _parsed(note: str, device: torch.device) -> tuple[Any, dict[int, Blank]]:
    """Return a note's contents, and room for its blanks. Notes repeat from step to step."""
    return json.loads(note), {}


def _as_sent(tensor: Tensor) -> Any:
    """Keep a gradient's way back open, even if the model has turned gradients off just here."""
    return torch.set_grad_enabled(tensor.requires_grad or torch.is_grad_enabled())


def _moved(tensor: Tensor, device: torch.device, copy: bool = False) -> Tensor:
    if not copy and tensor.device == device:
        return tensor
    with _as_sent(tensor):
        return tensor.to(device, copy=copy)


class Tape:
    """Each tensor that a call makes has a slot. A note is a tape as JSON, with the slots sent."""

    def __init__(self, plan: Plan, received: Carried | None) -> None:
        self._plan, self.serial = plan, next(_serials)
        contents, self._blanks = _parsed(received.note if received else _EMPTY, plan.device)
        layer, entries, forms, sent, states = contents
        self.random_states: dict[str, list[Any]] = dict(states)
        self.layer: int = layer  # at which the previous stage has left
        self._entries: list[Any] = list(entries)  # label, result, and the tensors taken over
        self._forms: list[Any] = list(forms)  # of each slot: shape, dtype, whether on the host
        self._played, self._recorded = 0, len(entries)
        self.is_replaying = bool(entries)
        self._tensors: dict[int, weakref.ref[Tensor]] = {}
        self._uses = {slot: Use(read, written, False) for slot, read, written in sent}
        self.received_slots = list(self._uses)
        self._received = dict(zip(self._uses, received.tensors if received else (), strict=True))
        self._has_taken_over = False

    @property
    def place(self) -> int:
        """How many calls have been replayed or recorded."""
        return self._played if self.is_replaying else len(self._entries)

    @property
    def next_label(self) -> str:
        """The call that is to be replayed next."""
        label: str = self._entries[self._played][0]
        return label

    def slot_of(self, tensor: Tensor) -> int | None:
        """Return a tensor's slot, if it has one here."""
        mark = getattr(tensor, MARK, None)
        return mark[1] if mark is not None and mark[0] == self.serial else None

    def knows(self, tensor: Tensor) -> bool:
        """Whether a tensor is on this tape. One that is on another is refused."""
        if (mark := getattr(tensor, MARK, None)) is None:
            return self._has_taken_over and self.slot_of(base_of(tensor)) is not None
        if mark[0] != self.serial:
            raise CutError(
                f"The code between the blocks reads a tensor of shape {tuple(tensor.shape)} that "
                "an earlier call of the model has left behind, and which only one rank has. Pass "
                "it as an argument or a result, or keep it within one block."
            )
        return True

    def assign(self, tensor: Tensor, slot: int, is_sent: bool = True) -> Tensor:
        """Let a tensor stand for a slot, and be what is sent for it."""
        setattr(tensor, MARK, (self.serial, slot))
        if is_sent:
            self._tensors[slot] = weakref.ref(tensor)
        return tensor

    def record(
        self,
        label: str,
        given: list[Any],
        result: Any,
        written: list[Tensor],
        use_of: Callable[[Tensor, int], Use],
    ) -> None:
        """Add a call. `use_of` is asked about each tensor of its result, with the place there."""
        places = itertools.count()

        def number(value: Any) -> int | None:
            if not isinstance(value, Tensor):
                return next((-1 - n for n, one in enumerate(given) if one is value), None)
            place, slot = next(places), self.slot_of(value)
            if slot is None:
                for n, one in enumerate(given):
                    if one is value:
                        return -1 - n
                slot = self._new_slot(value)
            new, old = use_of(value, place), self._uses.get(slot)
            self._uses[slot] = new if old is None else Use._make(map(max, old, new))
            return slot

        # Every stage has made these itself, and holds them until it is sent their new values.
        taken = []
        for tensor in written:
            if not self.knows(tensor) and not isinstance(tensor, nn.Parameter):
                slot, self._has_taken_over = self._new_slot(base_of(tensor)), True
                self._uses[slot] = Use(self._plan.count, -1, False)
                taken.append((next(n for n, one in enumerate(given) if one is tensor), slot))
        self._entries.append((label, self._plan.codec.encode(result, number), taken))

    def replay(self, label: str, arguments: Any) -> Any:
        """Return the next call's result, with blanks for the tensors that were not sent."""
        expected, code, taken = self._entries[self._played]
        if label != expected:
            raise CutError(
                f"The stages disagree: one calls {label} where an earlier one called {expected}. "
                "The code between the blocks must do the same on every rank, so it must not "
                "depend on the rank or the time."
            )
        self._played += 1
        self.is_replaying = self._played < self._recorded
        for place, slot in taken:
            tensor = self.assign(base_of(leaves_of(arguments)[place]), slot)
            self._has_taken_over = True
            if (value := self._received.pop(slot, None)) is not None:
                with _as_sent(value):
                    tensor.copy_(value)
        if type(code) is int and code >= 0:
            return self._tensor_in(code, label)

        def numbered(slot: int) -> Any:
            return leaves_of(arguments)[-1 - slot] if slot < 0 else self._tensor_in(slot, label)

        return self._plan.codec.decode(code, numbered)

    def carried(self, layer: int, cut: int, given: list[Any], outputs: bool) -> Carried:
        """Return what the layers from `cut` on need: what they read, and the next call's tensors.

        Args:
            layer: The layer that is about to begin, which is past `cut` if blocks were skipped.
            cut: The next stage's first layer.
            given: The arguments of the call that begins it.
            outputs: Whether the tensors that the model returns are wanted, read or not.
        """
        if self.is_replaying:
            raise CutError(f"A stage has ended before an earlier one did. {ANOTHER_PATH}")
        passed = {self.slot_of(one) for one in given if isinstance(one, Tensor)}
        tensors, sent = [], []
        for slot, use in self._uses.items():
            read = self._plan.count if outputs and use.is_output else use.read
            is_needed = (read >= cut or slot in passed) and slot in self._tensors
            if is_needed and (tensor := self._tensors[slot]()) is not None:
                tensors.append(_moved(tensor, self._plan.device))
                sent.append((slot, read, use.written))
        note = layer, self._entries, self._forms, sent, self.random_states
        return Carried(tuple(tensors), json.dumps(note, separators=(",", ":")))

    def _new_slot(self, tensor: Tensor) -> int:
        shape = () if tensor.is_nested else tuple(tensor.shape)
        self._forms.append((shape, name_in_torch(tensor.dtype), int(tensor.is_cpu)))
        self.assign(tensor, len(self._forms) - 1)
        return len(self._forms) - 1

    def _tensor_in(self, slot: int, label: str) -> Tensor:
        if slot in self._tensors and (known := self._tensors[slot]()) is not None:
            return known
        if (tensor := self._received.get(slot)) is not None:
            device = _CPU if self._forms[slot][2] else self._plan.device
            tensor = _moved(tensor, device, self._uses[slot].written >= self.layer)
            self._received[slot] = tensor  # which keeps it alive, to be passed on
            return self.assign(tensor, slot)
        if (blank := self._blanks.get(slot)) is None:
            shape, dtype, is_on_host = self._forms[slot]
            device = _CPU if is_on_host else self._plan.device
            blank = self._blanks[slot] = Blank.make(label, shape, getattr(torch, dtype), device)
        return self.assign(blank, slot, is_sent=False)
