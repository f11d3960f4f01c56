"""One training loop for a language model, cut or uncut."""

import torch

from stagegrad.pipelining import Pipeline
from support.language_models import tokens
from support.twins import cross_entropy


def train(model, optimizer, steps):
    for step in steps:
        x, y, _ = tokens(step)
        if isinstance(model, Pipeline):
            model.step(x, target=y)
        else:
            cross_entropy(model(x).logits, y).backward()
        optimizer.step()
        optimizer.zero_grad()


def adam(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
