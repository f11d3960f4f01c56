"""One rank's sends and receives in one step.

A receiver learns what to expect from a header, which goes ahead of a value. Waiting for one keeps
it from posting the receive early, so microbatches that are alike share the header of the first.
A gradient needs none: it has the form of its tensor.
"""

import json
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from stagegrad._partition.calls import Carried
from stagegrad.pipelining._runtime.forms import Form, Meshes
from stagegrad.pipelining._runtime.peers import Peers
from stagegrad.schedules.program import Value

_HEADER_BYTES, _LENGTH_BYTES = 512, 8  # a longer header takes a second message


class Header(NamedTuple):
    """All that crosses a cut, but for the tensors' values."""

    forms: tuple[Form, ...]
    note: str
    gradients: tuple[Form | None, ...]

    @classmethod
    def of(cls, forms: Iterable[Form], note: str) -> "Header":
        """Return the header of tensors of these forms."""
        forms = tuple(forms)
        return cls(forms, note, tuple(map(Form.of_gradient, forms)))


Headers: TypeAlias = dict[tuple[int, Hashable], Header | None]  # None if the sender had failed
Packed: TypeAlias = tuple[Header, list[Tensor | None]]


class ShapeError(RuntimeError):
    """A value is not as its header has promised."""


class SenderError(RuntimeError):
    """A value did not come, because of another rank's error."""


class Messages:
    """Posts transfers in the order in which it is asked to.

    Microbatches with equal `keys` are alike. `on_error` is told of a failed allocation, and frees
    what it can.
    """

    def __init__(
        self,
        peers: Peers,
        headers: Headers,
        keys: Sequence[Hashable],
        on_error: Callable[[Exception], None],
    ) -> None:
        self._peers, self._headers, self._keys, self._on_error = peers, headers, keys, on_error
        self._unposted: deque[tuple[Value, int]] = deque()
        self._works: dict[Value, list[Any]] = {}
        self._buffers: dict[Value, list[Tensor | None]] = {}

    def receive(self, value: Value, rank: int) -> None:
        """Post a receive, or put that off while it would mean waiting for a header."""
        self._unposted.append((value, rank))
        while self._unposted and self._key(self._unposted[0][0]) in self._headers:
            self._post_next()

    def wait(self, value: Value) -> None:
        """Wait until a value has been sent or received."""
        while value not in self._works:
            self._post_next()
        for work in self._works.pop(value):
            work.wait()

    def take(self, value: Value, meshes: Meshes) -> Carried:
        """Return a value that has arrived."""
        header, buffers = self._headers[self._key(value)], self._buffers.pop(value)
        if header is None:
            raise SenderError
        tensors: Any = tuple(
            form and form.tensor_of(buffer, meshes)  # type: ignore[arg-type]
            for form, buffer in zip(_forms(header, value), buffers, strict=True)
        )
        return Carried(tensors, header.note)

    def free(self, value: Value) -> None:
        """Let go of a value's buffers."""
        self._buffers.pop(value, None)

    def pack(self, value: Value, carried: Carried) -> Packed:
        """Return a value's header, and what is sent for each tensor."""
        header = self._headers.get(self._key(value))
        if header is None:
            header = Header.of(map(Form.of, carried.tensors), carried.note)
        elif not value.is_gradient:
            _check(header, carried, value.cut)
        return header, [
            form.message(form.placed(tensor)) if form and tensor is not None else None
            for form, tensor in zip(_forms(header, value), carried.tensors, strict=True)
        ]

    def send(self, value: Value, rank: int, packed: Packed | None) -> None:
        """Send what `pack` gave, with zeros for anything that is missing."""
        while self._unposted:
            self._post_next()
        header, tensors = packed or (None, [])
        buffers: list[Any] = []
        if (key := self._key(value)) not in self._headers:
            self._headers[key] = header
            buffers += self._encoded(header)
        for position, form in enumerate(_forms(self._headers[key], value)):
            if form is not None:
                tensor = tensors[position] if tensors else None
                buffers.append(
                    form.message(self._buffer(form).zero_()) if tensor is None else tensor
                )
        works = [work for buffer in buffers for work in self._peers.send(buffer, rank)]
        self._works[value], self._buffers[value] = works, buffers

    def _key(self, value: Value) -> tuple[int, Hashable]:
        return value.cut, self._keys[value.microbatch]

    def _post_next(self) -> None:
        value, rank = self._unposted.popleft()
        if (key := self._key(value)) not in self._headers:
            self._headers[key] = self._read_header(rank)
        works: list[Any] = []
        buffers: list[Tensor | None] = []
        for form in _forms(self._headers[key], value):
            buffers.append(buffer := form and self._buffer(form))
            if form and buffer is not None:
                works += self._peers.receive(form.in_sent_order(buffer), rank)
        self._works[value], self._buffers[value] = works, buffers

    def _buffer(self, form: Form) -> Tensor:
        try:
            return form.buffer(self._peers.device)
        except RuntimeError as error:  # out of memory; the peer still needs its appointment kept
            self._on_error(error)
        return form.buffer(self._peers.device)

    def _encoded(self, header: Header | None) -> list[Tensor]:
        text = json.dumps(header and [[form.as_json() for form in header.forms], header.note])
        data = len(text).to_bytes(_LENGTH_BYTES) + text.encode()
        whole = torch.frombuffer(bytearray(data.ljust(_HEADER_BYTES)), dtype=torch.uint8)
        whole = whole.to(self._peers.device, non_blocking=True)
        return [whole[:_HEADER_BYTES], whole[_HEADER_BYTES:]]

    def _read_header(self, rank: int) -> Header | None:
        start = self._read(_HEADER_BYTES, rank)
        length = int.from_bytes(start[:_LENGTH_BYTES])
        rest = self._read(max(0, _LENGTH_BYTES + length - _HEADER_BYTES), rank)
        found = json.loads(start[_LENGTH_BYTES:] + rest)
        return found and Header.of(map(Form.from_json, found[0]), found[1])

    def _read(self, size: int, rank: int) -> bytes:
        buffer = torch.empty(size, dtype=torch.uint8, device=self._peers.device)
        for work in self._peers.receive(buffer, rank):
            work.wait()
        return buffer.cpu().numpy().tobytes() if size else b""


def _forms(header: Header | None, value: Value) -> Sequence[Form | None]:
    return () if header is None else header.gradients if value.is_gradient else header.forms


def _check(header: Header, carried: Carried, stage: int) -> None:
    forms, tensors = header.forms, carried.tensors
    if (len(forms), header.note) != (len(tensors), carried.note) or not all(
        map(Form.describes, forms, tensors)
    ):
        found, promised = (
            [(form.global_shape or form.shape, form.dtype) for form in each]
            for each in (map(Form.of, tensors), forms)
        )
        raise ShapeError(
            f"Stage {stage} gave {found} for one microbatch and {promised} for an earlier one, or "
            "other Python values or requires_grad, though their inputs have the same shapes. Zero "
            "the gradients and run the step again: from now on each message is described first, "
            "which is slower than padding the stage's outputs to one size."
        )
