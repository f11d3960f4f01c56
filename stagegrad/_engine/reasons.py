"""Why a node does a later stage's work early, and what the user can do about it."""

from typing import NamedTuple


class Reason(NamedTuple):
    """Why a node runs whole."""

    text: str
    cure: str


PLAIN_FUNCTION = Reason(
    "it is an autograd.Function that is not splittable",
    "add the line stagegrad.defer_matmuls({})",
)
FREES_STORAGE = Reason(
    "its backward resizes a storage, which a matmul that waits might still have to read",
    "drop the reference to the tensor instead, or free it outside the backward",
)
OVERRIDDEN = Reason(
    "it inherits @splittable but overrides backward",
    "declare the subclass @stagegrad.splittable too",
)
READS_ONCE = Reason(
    "it sets clear_saved_tensors_on_access, so it cannot run twice",
    "unset that, and declare it @stagegrad.splittable",
)
POST_HOOK = Reason(
    "it has a post-hook, which must see all of its gradients at once",
    "use a tensor hook or a pre-hook in place of Node.register_hook or "
    "Module.register_backward_hook",
)
OTHER_BACKEND = Reason(
    "it is a region compiled with another backend",
    'compile it with torch.compile(..., backend="stagegrad")',
)
REENTRANT = Reason(
    "it is a reentrant checkpoint, which computes the weight gradients inside it by itself",
    "pass use_reentrant=False",
)
NESTS = Reason(
    "its backward runs a backward pass of its own, as a reentrant checkpoint does",
    "use torch.utils.checkpoint with use_reentrant=False",
)
IN_ORDER = Reason(
    "it is declared @in_order, so it runs whole and no later than the timesteps before it",
    "move the matmuls out of the Function, or keep its state on ctx and drop @in_order",
)
ON_A_VIEW = Reason(
    "it was applied in place to a view, which hides it inside a CopySlices node",
    "compute it out of place, then copy the result into the view",
)
SPLIT_NONE = Reason('split="none" was given', 'use split="auto"')
CREATE_GRAPH = Reason(
    "a compiled region runs whole under create_graph=True", "leave the region uncompiled"
)
CREATE_GRAPH_OF_MATMULS = Reason(
    "its matmuls cannot wait under create_graph=True, which must record them",
    "make its backward honour ctx.needs_input_grad, and declare it @stagegrad.splittable",
)
ONE_KERNEL = Reason(
    "stagegrad has no way to compute the gradients of this operator apart",
    "write it with matmuls or linear layers, or wrap it in a @stagegrad.splittable Function",
)


def uncut_region(why: str) -> Reason:
    """Return the reason for a region that the "stagegrad" backend could not cut."""
    return Reason(
        f"it is a compiled region that runs whole: {why}",
        "remove that cause, or leave the region uncompiled",
    )


_SPLIT_BY_HAND = "make it honour ctx.needs_input_grad, and declare it @stagegrad.splittable"

# By the causes of csrc/tape/causes.h. The braces stand for the operator to blame.
_EARLY = {
    "used": Reason(
        "its backward passes a matmul's result to {}, so that matmul runs at once",
        f"return the result through views and casts alone, or {_SPLIT_BY_HAND}",
    ),
    "read": Reason(
        "its backward reads the memory of a matmul's result, so that matmul runs at once",
        f"look at the gradient in a hook instead, or {_SPLIT_BY_HAND}",
    ),
    "kept": Reason(
        "its backward keeps a reference to a matmul's result, so that matmul runs at once",
        "return the result without storing it anywhere else",
    ),
    "overwritten": Reason(
        "its backward lets {} write to a matmul's operand, so that matmul runs at once",
        "write to a new tensor instead",
    ),
    "exposed": Reason(
        "its backward takes a raw pointer to a matmul's operand, so that matmul runs at once",
        "use the pointer before the matmul, or give the kernel a copy",
    ),
    "in place": Reason(
        "its backward has {} write into an existing tensor, so that matmul runs at once",
        f"return the product as the gradient, or {_SPLIT_BY_HAND}",
    ),
    "operands": Reason(
        "its backward calls {} on a tensor subclass, a sparse tensor or other arguments "
        "for which the result cannot be foreseen, so that matmul runs at once",
        _SPLIT_BY_HAND,
    ),
    "context": Reason(
        "its backward changes the stream, the grad mode, a dispatch mode or the precision "
        "around a matmul, so that matmul runs at once",
        _SPLIT_BY_HAND,
    ),
    "unseen": Reason(
        "none of torch's matmuls made its later gradients, and a kernel of its own cannot wait",
        _SPLIT_BY_HAND,
    ),
}


def ran_early(cause: str, culprit: str) -> Reason:
    """Return the reason for a matmul that `defer_matmuls` could not put off."""
    text, cure = _EARLY[cause]
    return Reason(text.format(culprit), cure)


def for_class(reason: Reason, function: type) -> Reason:
    """Put into a cure the name under which a program can reach a Function."""
    is_importable = function.__module__ != "__main__" and "<locals>" not in function.__qualname__
    name = function.__qualname__.rpartition("<locals>.")[2]
    path = f"{function.__module__}.{name}" if is_importable else name
    return reason._replace(cure=reason.cure.replace("({})", f"({path})"))
