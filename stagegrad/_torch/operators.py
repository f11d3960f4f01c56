"""Which of torch's operators multiply matrices: the one list of heavy work.

It can go with the first torch that tags such operators. None does, through 2.16. The nodes of
`PRODUCTS` are those that csrc/nodes/formulas.h splits, which a test checks.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Product(NamedTuple):
    """An operator with a separate kernel for each operand's gradient."""

    operators: tuple[str, ...]  # in the aten namespace
    nodes: tuple[str, ...] = ()
    left_edge: int | None = None  # of a dense product's left operand; the right one has the next


PRODUCTS = (
    Product(("mm",), ("MmBackward0",), 0),
    Product(("bmm",), ("BmmBackward0",), 0),
    Product(("addmm",), ("AddmmBackward0",), 1),
    Product(("baddbmm",), ("BaddbmmBackward0",), 1),
    Product(("addbmm",), ("AddbmmBackward0",), 1),
    Product(("mv",), ("MvBackward0",)),
    Product(("addmv",), ("AddmvBackward0",)),
    Product(("_sparse_addmm",), ("SparseAddmmBackward0",)),
    Product(("_grouped_mm",), ("GroupedMmBackward0",)),
    Product(("linear",), ("LinearBackward0",)),
    Product(("matmul",), ("MatmulBackward0",)),
    Product(("_trilinear",), ("TrilinearBackward0",)),
    Product(
        ("convolution", "convolution_backward"),
        ("ConvolutionBackward0", "ConvolutionBackward1", "ConvolutionOverrideableBackward0"),
    ),
    # These have no derivative, so they have no node.
    Product(("_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")),
)

_SCHEMAS = {f"aten::{name}" for product in PRODUCTS for name in product.operators}
_BY_NODE = {node: product for product in PRODUCTS for node in product.nodes}

# Nodes that may multiply matrices, but make all their gradients in one kernel.
_FUSED_NODE = re.compile(
    "[Mm]m(Reduce.*)?Backward|Matmul|MkldnnLinear|Conv(?!ert)|Attention|Rnn|Lstm"
    "|Linalg(?!Vector|Cross)|Cholesky|Solve|Ormqr|LuUnpack|EuclideanDist"
)


_ATTENTION = re.compile("attention|attn|flash")


def schema_name(operator: Any) -> str:
    """Return an operator's name without its overload, such as "aten::mm"."""
    schema = getattr(operator, "_schema", None)
    return str(getattr(operator, "__name__", "") if schema is None else schema.name)


def is_attention(operator: Any) -> bool:
    """Whether an operator is a fused attention kernel, torch's or a library's."""
    return _ATTENTION.search(schema_name(operator)) is not None


def writes(operator: Any) -> bool:
    """Whether an operator writes to an argument, such as `out=`."""
    return bool(getattr(getattr(operator, "_schema", None), "is_mutable", False))


def written_by(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the arguments that an operator writes to."""
    if not writes(operator):
        return []
    return [
        args[place] if place < len(args) else kwargs.get(one.name)
        for place, one in enumerate(operator._schema.arguments)
        if one.is_write
    ]


def drops_out(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether an attention kernel is given a rate of dropout."""
    names = (one.name for one in getattr(getattr(operator, "_schema", None), "arguments", ()))
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    return any("dropout" in name and value for name, value in given.items() if type(value) is float)


def is_product(schema_name: str) -> bool:
    """Whether the operator of this name, such as "aten::mm", is one of `PRODUCTS`."""
    return schema_name in _SCHEMAS


def left_edge(node_name: str) -> int | None:
    """Return the edge of a dense product's left operand, or None for any other node."""
    return _BY_NODE[node_name].left_edge if node_name in _BY_NODE else None


def is_heavy(node_name: str) -> bool:
    """Whether the built-in node of this name may multiply matrices."""
    return node_name in _BY_NODE or _FUSED_NODE.search(node_name) is not None
