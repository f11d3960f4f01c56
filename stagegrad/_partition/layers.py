"""A model as a chain of layers."""

from typing import TypeAlias

import torch
from torch import nn

from stagegrad._partition.calls import Task
from stagegrad._partition.language import LanguageLayers, LanguagePart, is_language_model
from stagegrad._partition.sequential import SequentialLayers, SequentialPart

Layers: TypeAlias = LanguageLayers | SequentialLayers
Part: TypeAlias = LanguagePart | SequentialPart


def cut_model(model: nn.Module, example: Task, device: torch.device, cut_at: None = None) -> Layers:
    """Return a model's layers, or refuse it."""
    if isinstance(model, nn.Sequential):
        return SequentialLayers(model, example, device)
    if is_language_model(model):
        return LanguageLayers(model, example, device)
    raise TypeError(
        f"Pipeline cuts an nn.Sequential or a transformers causal language model, and "
        f"{type(model).__name__} is neither. Put its layers in an nn.Sequential."
    )
