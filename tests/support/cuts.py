"""Runs a model's parts one after another in this process, and compares with the uncut model."""

import copy
import itertools
import random

import numpy as np
import torch

from stagegrad._partition.calls import Carried, Task
from stagegrad._partition.layers import cut_model

CPU = torch.device("cpu")


def seed_everything():
    torch.manual_seed(1)
    random.seed(1)
    np.random.seed(1)


def own_loss(output, _):
    return output if isinstance(output, torch.Tensor) else output.loss


def task_of(*args, finish=own_loss, target=None, **kwargs):
    return Task(args, kwargs, target, finish)


def parts_of(layers, cuts=None):
    """By default each layer is a part."""
    edges = range(layers.count + 1) if cuts is None else [0, *cuts, layers.count]
    return [layers.part(range(*pair)) for pair in itertools.pairwise(edges)]


def chained(parts, task, backward=True, modules=None):
    """Return the result and all that crossed the cuts. No graph and no object crosses one."""
    received, links = None, []
    for part, module in zip(parts, modules or [part.module for part in parts], strict=True):
        result = part.run(module, received, task)
        if isinstance(result, Carried):
            leaves = [t.detach().clone().requires_grad_(t.requires_grad) for t in result.tensors]
            received = Carried(tuple(leaves), result.note)
            links.append((result, received))
    if backward:
        result.backward()
        for sent, got in reversed(links):
            pairs = zip(sent.tensors, got.tensors, strict=True)
            if pairs := [(root, leaf.grad) for root, leaf in pairs if leaf.grad is not None]:
                torch.autograd.backward(*zip(*pairs, strict=True))
    return result, [sent for sent, _ in links]


def assert_same_gradients(model, twin, **limits):
    for (name, weight), other in zip(model.named_parameters(), twin.parameters(), strict=True):
        found, wanted = (torch.zeros_like(w) if w.grad is None else w.grad for w in (weight, other))
        torch.testing.assert_close(found, wanted, msg=lambda text, n=name: f"{n}: {text}", **limits)


class Cut:
    """A model in parts, beside its uncut twin. `make()` returns the model, or it and its loss."""

    def __init__(self, make, *args, cuts=None, cut_at=None, **kwargs):
        pairs = []
        for _ in range(2):
            torch.manual_seed(0)
            made = make()
            pairs.append(made if isinstance(made, tuple) else (made, own_loss))
        (self.model, self.finish), (self.twin, self.twin_finish) = pairs
        self.layers = cut_model(
            self.model, task_of(*args, finish=self.finish, **kwargs), CPU, cut_at
        )
        self.parts = parts_of(self.layers, cuts)
        self.modules = None

    def step(self, *args, target=None, **kwargs):
        """Compare one microbatch, with its random draws, and return what crossed the cuts."""
        trains = torch.is_grad_enabled()
        twin_args, twin_kwargs = copy.deepcopy((args, kwargs))
        task = task_of(*args, finish=self.finish, target=target, **kwargs)
        self.layers.refresh(task)
        seed_everything()
        found, sent = chained(self.parts, task, trains, self.modules)
        seed_everything()
        wanted = self.twin_finish(self.twin(*twin_args, **twin_kwargs), target)
        torch.testing.assert_close(found, wanted)
        if trains:
            wanted.backward()
            assert_same_gradients(self.model, self.twin)
        return sent
