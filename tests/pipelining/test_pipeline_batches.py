"""Each input is divided as the model needs it, or refused by its name."""

import copy
import dataclasses
import types

import pytest
import torch
import torch.nn.functional as F
from support import each
from support.orders import one_layer_each
from support.ranks import on_ranks
from support.twins import assert_trains_alike
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, create_mask

from stagegrad.pipelining import Microbatches, Pipeline, Whole


class Using(nn.Linear):
    def __init__(self, use):
        super().__init__(4, 4)
        self.use = use

    def forward(self, x, extra=None):
        return super().forward(x) if extra is None else self.use(super().forward(x), extra)


class Case:
    """Two layers that each do `use(x, extra)`."""

    def __init__(self, use, x, extra, microbatches=4, ranks=1):
        model = nn.Sequential(Using(use), Using(use))
        self.uncut, plan = copy.deepcopy(model), one_layer_each(2, ranks, microbatches)
        kwargs = None if extra is None else {"extra": extra}
        self.pipeline = Pipeline(
            model, x, target=x, loss_fn=F.mse_loss, kwargs=kwargs, schedule=plan
        )

    def step(self, x, extra, plain=None):
        plain = extra if plain is None else plain
        want = F.mse_loss(self.uncut[1](self.uncut[0](x, plain), plain), x)
        assert_trains_alike(self.pipeline, self.uncut, self.pipeline.step(x, x, extra=extra), want)


def attend(x, mask):
    return F.scaled_dot_product_attention(x, x, x, mask)


def causal(length):
    return torch.ones(length, length, dtype=torch.bool).tril()


@each("microbatches", [2, 8])
@each("lengths", [(12, 8), (8, 12)])
def test_a_length_that_equals_the_batch_size(microbatches, lengths):
    case = Case(attend, torch.randn(8, lengths[0], 4), causal(lengths[0]), microbatches)
    for length in lengths:
        case.step(torch.randn(8, length, 4), causal(length))


@each("rows", [3, 8])
def test_an_input_whose_second_dimension_is_the_batch(rows):
    case = Case(lambda x, three: x * three.sum(0), torch.randn(rows, 4), torch.randn(3, rows, 4), 2)
    for size in rows, 5, 1:
        case.step(torch.randn(size, 4), torch.randn(3, size, 4))


def test_a_block_mask_is_divided():
    def documents(rows):
        ids = (torch.arange(6) > torch.arange(rows)[:, None]).long()
        return create_block_mask(lambda b, _, q, k: ids[b, q] == ids[b, k], rows, None, 6, 6, "cpu")

    def use(x, mask):
        return attend(x, create_mask(mask.mask_mod, len(x), 1, 6, 6, "cpu")[:, 0])

    case = Case(use, torch.randn(4, 6, 4), documents(4))
    case.step(torch.randn(5, 6, 4), documents(5))


@dataclasses.dataclass
class Box:
    scale: torch.Tensor


def test_a_dataclass_is_divided_and_other_objects_are_refused():
    x = torch.randn(8, 4)
    case = Case(lambda x, box: x * box.scale, x, Box(x.cos()))
    case.step(x, Box(x.sin()))
    for extra in types.SimpleNamespace(scale=x), [1] * 8, {"names": ("text",) * 8}:
        with pytest.raises(ValueError, match=r"extra.* is a .*Whole.*Microbatches"):
            case.pipeline.step(x, x, extra=extra)


def test_whole_and_microbatches_settle_what_the_example_does_not():
    x, table = torch.randn(4, 4), torch.randn(4, 4)
    case = Case(lambda x, table: x + table.mean(0), x, None, 2)
    with pytest.raises(ValueError, match=r"extra has shape \(4, 4\).*Whole"):
        case.pipeline.step(x, x, extra=table)
    case.step(x, Whole(table), table)
    case.step(x, Microbatches([table, table.repeat(2, 1)]), table)
    with pytest.raises(ValueError, match="extra has 3 microbatches"):
        case.pipeline.step(x, x, extra=Microbatches([table] * 3))


def test_a_flat_input_is_named_when_the_example_fails():
    with pytest.raises(ValueError, match=r"(?s)Not divided: extra.*Microbatches"):
        Case(lambda x, flat: x + flat.view(len(x), 4), torch.randn(8, 4), torch.randn(32))


def test_an_undivided_input_is_copied_to_the_device_once():
    seen, x = [], torch.randn(8, 4)
    model = nn.Sequential(Using(lambda x, table: seen.append(table) or x @ table))
    options = {"schedule": one_layer_each(1, 1, 4), "kwargs": {"extra": torch.eye(4)}}
    pipeline = Pipeline(model, x, target=x, loss_fn=F.mse_loss, device="cpu:0", **options)
    seen.clear()
    pipeline.step(x, x, **options["kwargs"])
    assert len(seen) == 4 and len({table.data_ptr() for table in seen}) == 1


@on_ranks(2)
def test_what_made_an_input_gets_the_gradient_from_every_rank():
    source = torch.randn(2, 8, 4, requires_grad=True)
    case, target = Case(torch.mul, *source.sin(), ranks=2), torch.ones(8, 4)
    x, extra = source.sin()
    case.pipeline.step(x, target, extra=extra)
    x, extra = source.sin()
    want = F.mse_loss(case.uncut[1](case.uncut[0](x, extra), extra), target)
    torch.testing.assert_close(source.grad, torch.autograd.grad(want, source)[0])
