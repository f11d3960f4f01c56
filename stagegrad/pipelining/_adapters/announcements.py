"""The message by which `dynamic_shapes` tells the next stage what sizes to receive.

It goes ahead of a step's first microbatch, and its receiver has to wait for it. Only where
the step's microbatches are uneven does it go ahead of each.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from stagegrad.pipelining._runtime.forms import Form


class Announcements:
    """What one stage has announced and heard in one step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sends: list[object] = []  # gloo drops a send whose handle is dropped
        self._promised: list[Form] | None = None  # for the rest of the step
        self._expected: list[Form] | None = None

    def announce(self, ops: Sequence[dist.P2POp], forms: list[Form], is_uneven: bool) -> None:
        """Tell the peer of each send its sizes, unless it knows them."""
        if self._promised is None:
            for op, form in zip(ops, forms, strict=True):
                header = torch.tensor([is_uneven, *form.sizes], dtype=torch.int64)
                header = header.to(self._device)
                self._sends.append((header, dist.isend(header, op.peer, op.group)))
            self._promised = None if is_uneven else forms
        elif forms != self._promised:
            raise RuntimeError(
                f"A stage returned shapes {[form.shape for form in forms]} for one microbatch and "
                f"{[form.shape for form in self._promised]} for another, though the step's inputs "
                "have the same shapes in both. dynamic_shapes cannot follow shapes that depend on "
                "values within a step. Pad the stage's outputs to one size."
            )

    def listen(self, ops: Sequence[dist.P2POp], forms: list[Form]) -> tuple[list[Form], bool]:
        """Return the form of each receive, and whether the step's microbatches are uneven."""
        if self._expected is not None:
            return self._expected, False
        heard, is_uneven = [], False
        for op, form in zip(ops, forms, strict=True):
            header = torch.empty(1 + len(form.sizes), dtype=torch.int64, device=self._device)
            dist.recv(header, op.peer, op.group)
            flag, *sizes = header.tolist()
            is_uneven |= bool(flag)
            heard.append(form.resized(sizes))
        self._expected = None if is_uneven else heard
        return heard, is_uneven
