"""Each matmul and convolution node in csrc/nodes/formulas.h really splits.

A node whose class torch has renamed or given a new field would run whole, with no error.
"""

import functools
import itertools
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import Ops, assert_same, each, leaf, oracle
from torch.utils._python_dispatch import TorchDispatchMode

from stagegrad import GradientGenerator
from stagegrad._torch.operators import PRODUCTS

aten = torch.ops.aten


def dense(*shapes, dtype=torch.float64):
    return lambda: [leaf(*shape, dtype=dtype) for shape in shapes]


def nested(*shapes):
    return torch.nested.nested_tensor([leaf(*s).detach() for s in shapes], requires_grad=True)


def grouped_mm(x, w):
    return torch._grouped_mm(x, w, torch.tensor([8, 16], dtype=torch.int32))


def overrideable(x, w):
    return aten.convolution_overrideable(x, w, None, [2], [1], [1], False, [0], 1)


SCALED = {"alpha": 0.5, "beta": 3}
SETTINGS = {"stride": 2, "padding": 1, "dilation": 2, "groups": 2}
IMAGES = dense((2, 4, 7, 7), (4, 2, 2, 2), (4,))

# (node, forward, its inputs, calls of a heavy kernel per input)
CASES = [
    ("MmBackward0", torch.mm, dense((2, 3), (3, 4)), [1, 1]),
    ("MmBackward0", lambda x, w: x.t() @ w.t(), dense((3, 2), (4, 3)), [1, 1]),
    ("GroupedMmBackward0", grouped_mm, dense((16, 8), (2, 8, 16), dtype=torch.float32), [1, 1]),
    (
        "AddmmBackward0",
        functools.partial(torch.addmm, **SCALED),
        dense((4,), (2, 3), (3, 4)),
        [0, 1, 1],
    ),
    (
        "SparseAddmmBackward0",
        lambda b, x, w: torch.sparse.addmm(b, x.to_sparse(), w, **SCALED),
        dense((2, 4), (2, 3), (3, 4)),
        [0, 1, 1],
    ),
    ("BmmBackward0", torch.bmm, dense((5, 2, 3), (5, 3, 4)), [1, 1]),
    (
        "BaddbmmBackward0",
        functools.partial(torch.baddbmm, **SCALED),
        dense((4,), (5, 2, 3), (5, 3, 4)),
        [0, 1, 1],
    ),
    (
        "AddbmmBackward0",
        functools.partial(torch.addbmm, **SCALED),
        dense((4,), (5, 2, 3), (5, 3, 4)),
        [0, 1, 1],
    ),
    ("MvBackward0", torch.mv, dense((2, 3), (3,)), [1, 1]),
    (
        "AddmvBackward0",
        functools.partial(torch.addmv, **SCALED),
        dense((2,), (2, 3), (3,)),
        [0, 1, 1],
    ),
    ("LinearBackward0", F.linear, lambda: [nested((2, 3), (5, 3)), leaf(4, 3), leaf(4)], [1, 1, 0]),
    (
        "MatmulBackward0",
        torch.matmul,
        lambda: [nested((2, 3), (5, 3)), nested((3, 4), (3, 4))],
        [1, 1],
    ),
    ("TrilinearBackward0", F.bilinear, dense((2, 3), (2, 4), (5, 3, 4)), [1, 1, 1]),
    ("ConvolutionBackward0", functools.partial(F.conv2d, **SETTINGS), IMAGES, [1, 1, 0]),
    (
        "ConvolutionBackward0",
        functools.partial(F.conv_transpose2d, output_padding=1, **SETTINGS),
        IMAGES,
        [1, 1, 0],
    ),
    (
        "ConvolutionBackward0",
        F.conv3d,
        dense((1, 2, 3, 3, 3), (2, 2, 2, 2, 2), dtype=torch.float32),
        [1, 1],
    ),
    (
        "ConvolutionBackward1",
        lambda x, w, b: torch._convolution(
            x, w, b, [2, 2], [1, 1], [2, 2], False, [0, 0], 2, False, False, False, False
        ),
        IMAGES,
        [1, 1, 0],
    ),
    ("ConvolutionOverrideableBackward0", overrideable, dense((2, 2, 5), (3, 2, 2)), [1, 1]),
]


class Products(TorchDispatchMode):
    """Counts the products that are computed, and stands in for an out-of-tree convolution."""

    PLAIN = ("mm", "bmm", "mv", "_trilinear", "_grouped_mm")
    MASKED = ("convolution_backward", "linear_backward", "matmul_backward")

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._opname == "convolution_overrideable":
            func = aten.convolution.default
        elif func._opname == "convolution_backward_overrideable":
            func, args = aten.convolution_backward.default, (*args[:3], None, *args[3:])
        is_outer_product = func._opname == "mul" and getattr(args[1], "ndim", 0) > 0
        self.count += func._opname in self.PLAIN or is_outer_product
        self.count += sum(args[-1][:2]) if func._opname in self.MASKED else 0
        return func(*args, **(kwargs or {}))


def rows(gradients):
    return [g.unbind() if g.is_nested else g for g in gradients]


def run(case, order):
    node, forward, make_inputs, _ = case
    inputs = make_inputs()
    with Products():
        y = forward(*inputs)
        seed = y.detach() * 2
        want = oracle(y, [inputs[i] for i in order], seed, retain_graph=True)
    names = [y.grad_fn, *(child for child, _ in y.grad_fn.next_functions if child)]
    assert node in [function.name() for function in names]
    return inputs, GradientGenerator(y, [inputs[i] for i in order], seed), want


every_case = each("case", CASES, ids=lambda case: case[0])
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested")


@every_case
def test_each_product_waits_for_its_stage(case):
    costs = case[3]
    for order in itertools.permutations(range(len(costs))):
        _, stages, want = run(case, order)
        got, counts = [], []
        for _ in order:
            with Products() as products:
                got.append(next(stages))
            counts.append(products.count)
        assert_same(rows(got), rows(want))
        assert counts == [costs[i] for i in order]


@every_case
def test_operand_may_change_once_only_its_own_gradient_remains(case):
    count = len(case[3])
    for last in range(count):
        inputs, stages, want = run(case, [*(i for i in range(count) if i != last), last])
        with Products():
            list(itertools.islice(stages, count - 1))
            inputs[last].detach().mul_(2)
            assert_same(rows(stages), rows(want[-1:]))


def test_every_formula_has_a_case():
    header = Path(__file__).parents[2] / "stagegrad" / "csrc" / "nodes" / "formulas.h"
    split = set(re.findall(r"nodes::(\w+)", header.read_text()))
    assert split == {case[0] for case in CASES}
    assert split == {node for product in PRODUCTS for node in product.nodes}


@each("order", list(itertools.permutations(range(3))), ids=str)
def test_single_precision_convolution_never_repeats_a_kernel_for_its_bias(order):
    inputs = dense((2, 4, 7, 7), (4, 4, 2, 2), (4,), dtype=torch.float32)()
    y, targets = F.conv2d(*inputs), [inputs[i] for i in order]
    want = oracle(y.sum(), targets, retain_graph=True)
    with Ops() as ops:
        assert_same(GradientGenerator(y, targets), want)
    assert ops.seen.count("convolution_backward") == 2
