"""The random numbers of a step: a stream for each layer and microbatch, whatever the cut."""

import contextlib
import random
from collections.abc import Callable, Iterator

import numpy as np
import torch

from stagegrad._partition.sandbox import random_state_kept, seed_torch

_ODD = 0x9E3779B1  # so that seeds differ in their low 32 bits, which are all that a CPU uses


def draw() -> int:
    """Return the one number that a step takes from torch's default generator."""
    return int(torch.randint(2**48, (), device="cpu"))


@contextlib.contextmanager
def streams(
    seed: int, device: torch.device, layers: int, rank: int
) -> Iterator[Callable[[int, int], None]]:
    """Yield a function that starts the stream of a microbatch in a layer, and then put all back."""

    def start(microbatch: int, layer: int) -> None:
        # Slices of the output layer come on top, and their number must not change any mask.
        number = microbatch * layers + layer if layer < layers else -1 - microbatch
        seed_torch(device, (seed + _ODD * number) % 2**63)

    with random_state_kept(device):
        # Seeding these takes too long to be done for each layer.
        random.seed(seed + _ODD * rank)
        np.random.seed((seed + _ODD * rank) % 2**32)
        yield start
