"""The hooks that have been registered on a leaf tensor.

This can go with the first torch that lists them. None does, through 2.16.
"""

from torch import Tensor


def copy_hooks(source: Tensor, target: Tensor) -> None:
    """Give a new leaf the hooks of the one that it replaces. Their handles still remove them."""
    if source._backward_hooks:
        target._backward_hooks = source._backward_hooks
    if source._post_accumulate_grad_hooks:
        target._post_accumulate_grad_hooks = source._post_accumulate_grad_hooks


def has_hooks(tensor: Tensor) -> bool:
    """Whether a leaf has hooks on its gradient."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
