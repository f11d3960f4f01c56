"""Keeps an accelerator busy. This can go with the first torch that has a public way to."""

import torch

_CYCLES_PER_SECOND = 2e9  # about a GPU's clock


def queue_delay(device: torch.device, seconds: float) -> None:
    """Queue a kernel that spins for about this long, if the device's backend has one."""
    if sleep := getattr(torch.get_device_module(device), "_sleep", None):
        sleep(int(seconds * _CYCLES_PER_SECOND))
