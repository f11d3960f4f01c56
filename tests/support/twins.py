"""A `Pipeline` beside an uncut copy of its model."""

import copy
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F

from stagegrad.pipelining import Pipeline
from support.ranks import whole


def cross_entropy(logits, target):
    return F.cross_entropy(logits.flatten(0, 1).float(), target.flatten())


def _rows(value, rows):
    if isinstance(value, tuple):
        return tuple(_rows(member, rows) for member in value)
    return value[rows] if isinstance(value, torch.Tensor) and len(value) > 1 else value


class Twins:
    """`call(model, x, **kwargs)` gives what the uncut model passes to the loss."""

    def __init__(self, model, x, y, loss_fn=F.mse_loss, *, call=None, **options):
        self.uncut, self.loss_fn, self._call = copy.deepcopy(model), loss_fn, call
        self.pipeline = Pipeline(model, x, target=y, loss_fn=loss_fn, **options)

    def uncut_loss(self, x, y, weight=None, **kwargs):
        """Return the mean loss. With a `weight`, add that much of its gradient."""
        count, mean = self.pipeline.schedule.microbatches, 0
        for rows in torch.arange(len(y)).chunk(count):
            keywords = {name: _rows(value, rows) for name, value in kwargs.items()}
            output = (self._call or _call)(self.uncut, _rows(x, rows), **keywords)
            loss = self.loss_fn(output, y[rows]) / count
            if weight is not None:
                with torch.autocast("cpu", enabled=False):
                    (weight * loss).backward()
                torch.clear_autocast_cache()
            mean = mean + loss.detach()
        return mean

    def step(self, x, y, **kwargs):
        got = self.pipeline.step(x, target=y, **kwargs)
        torch.testing.assert_close(got, self.uncut_loss(x, y, 1, **kwargs))
        self.assert_same(lambda weight: weight.grad)

    def evaluate(self, x, y, **kwargs):
        got = self.pipeline.evaluate(x, target=y, **kwargs)
        torch.testing.assert_close(got, self.uncut_loss(x, y, **kwargs))
        self.assert_same(lambda weight: weight.grad)

    def assert_same(self, read, **tolerances):
        """Compare something of each of this rank's parameters."""
        uncut = dict(self.uncut.named_parameters())
        got = {name: whole(read(weight)) for name, weight in self.pipeline.named_parameters()}
        torch.testing.assert_close(got, {name: read(uncut[name]) for name in got}, **tolerances)

    def zero_grad(self):
        self.uncut.zero_grad()
        self.pipeline.zero_grad()


def assert_trains_alike(pipeline, uncut, loss, want):
    """Compare a step with the backward pass of the uncut model's loss on the whole batch."""
    want.backward()
    torch.testing.assert_close(loss, want.detach())
    for name, weight in pipeline.named_parameters():
        wanted = uncut.get_parameter(name).grad
        torch.testing.assert_close(
            whole(weight.grad), wanted, msg=lambda text, n=name: f"{n}: {text}"
        )


def _call(model, x, **kwargs):
    output = model(x, **kwargs)
    return getattr(output, "logits", output)


class SharedFolder(tempfile.TemporaryDirectory):
    """The first rank's temporary folder, on every rank."""

    def __enter__(self):
        names = [super().__enter__()]
        dist.broadcast_object_list(names)
        return names[0]

    def __exit__(self, kind, *details):
        if kind is None:
            dist.barrier()
        super().__exit__(kind, *details)
