"""The registry: from the class of an `autograd.Function` to the rule for its nodes."""

import importlib
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch.autograd import Function

from stagegrad._engine import core, reasons
from stagegrad._engine.code_reading import frees_storage, starts_backward
from stagegrad._engine.reasons import Reason
from stagegrad._torch.nodes import PASSING_FUNCTIONS, function_of, region_id

_Function = TypeVar("_Function", bound=type[Function])


class Rule(NamedTuple):
    """How the engine runs the nodes of a Function."""

    traits: int  # the Trait bits of csrc/bridge.h
    reason: Reason | None = None  # why they run whole, or None if they split
    writes: bool = True  # whether its kernels may write unseen: see csrc/held/write_guard.h
    veto: Callable[[Any], Reason | None] | None = None  # from a node's `ctx`, why it runs whole
    # The dtype of `mm` of two tensor subclasses, if that is known to give a plain tensor.
    plain_product: Callable[[torch.Tensor, torch.Tensor], torch.dtype | None] | None = None


PLAIN = Rule(0, reasons.PLAIN_FUNCTION)
PASSES_ON = PLAIN._replace(writes=False)
SPLITTABLE = Rule(core.SPLITTABLE)
IN_ORDER = Rule(core.IN_ORDER, reasons.IN_ORDER)
REENTRANT = Rule(core.REENTRANT, reasons.REENTRANT)
NESTS = Rule(core.REENTRANT, reasons.NESTS)  # not known by name, but found to act as one
TWO_PART = Rule(core.TWO_PART, writes=False)
DEFERS = Rule(core.TWO_PART | core.DEFERS)


class _Declaration(NamedTuple):
    rule: Rule
    backward: tuple[object, object]  # a promise to split holds for this code alone


# A class carries its own declarations, so that the registry keeps no class alive.
_DECLARATIONS = "_stagegrad_declarations"
_by_name: dict[tuple[str, str], Rule] = {}
_unloaded: dict[str, str] = {}  # the module that has a package's rules
_by_region: dict[int, Rule] = {}
_nests: weakref.WeakKeyDictionary[type[Function], bool] = weakref.WeakKeyDictionary()
_frees: weakref.WeakKeyDictionary[type[Function], bool] = weakref.WeakKeyDictionary()


def declare(function: type[Function], rule: Rule) -> None:
    """Give a rule to a Function, and to its subclasses."""
    declaration = _Declaration(rule, (function.backward, function.vjp))
    setattr(function, _DECLARATIONS, (declaration, *vars(function).get(_DECLARATIONS, ())))


def declare_by_name(module: str, name: str, rule: Rule) -> None:
    """Give a rule to the Function that a module defines, without importing the module."""
    _by_name[module, name] = rule


def declare_library(package: str, module: str) -> None:
    """Have `module` imported, to declare rules, when one of a package's Functions is first met."""
    _unloaded[package] = module


def declare_region(region: int, rule: Rule) -> None:
    """Give a rule to a compiled region, whose class torch makes only afterwards."""
    _by_region[region] = rule


def note_nested_pass(function: type[Function]) -> None:
    """Remember that a Function's backward has been seen to run a backward pass of its own."""
    _nests[function] = True


def region_rule(region: int) -> Rule:
    """Return the rule of the compiled region with this number."""
    return _by_region.get(region, Rule(0, reasons.OTHER_BACKEND, writes=False))


def _declarations(function: type[Function]) -> list[_Declaration]:
    """Return what has been said of a class and of its bases, nearest first."""
    found: list[_Declaration] = []
    for base in function.__mro__:
        if module := _unloaded.get(package := str(base.__module__).partition(".")[0]):
            importlib.import_module(module)
            _unloaded.pop(package, None)
        found += vars(base).get(_DECLARATIONS, ())
        rule = _by_name.get((base.__module__, base.__qualname__))
        if rule and getattr(sys.modules.get(base.__module__), base.__qualname__, None) is base:
            assert issubclass(base, Function)
            found.append(_Declaration(rule, (base.backward, base.vjp)))
    return found


def rule_for(function: type[Function]) -> Rule:
    """Return the rule of a Function. One that keeps nodes whole wins over one that splits."""
    if (region := region_id(function)) is not None:
        return region_rule(region)
    declarations = _declarations(function)
    for rule, _ in declarations:
        if rule.reason is not None and (rule.traits or rule is declarations[0].rule):
            return rule
    rule, backward = declarations[0] if declarations else (PLAIN, None)
    defers = bool(rule.traits & core.DEFERS)
    if rule is DEFERS or not declarations:  # a library's own rule needs no forecast
        if function not in _nests:
            _nests[function] = starts_backward(function)
        if _nests[function]:
            return NESTS
    if not declarations or (defers and backward != (function.backward, function.vjp)):
        return PLAIN
    if rule is DEFERS:
        if function not in _frees:
            _frees[function] = frees_storage(function)
        if _frees[function]:
            return Rule(0, reasons.FREES_STORAGE)
    if defers:
        return rule
    if getattr(function, "clear_saved_tensors_on_access", False):
        return Rule(0, reasons.READS_ONCE)
    return rule if backward == (function.backward, function.vjp) else Rule(0, reasons.OVERRIDDEN)


def plain_product(node: object, left: torch.Tensor, right: torch.Tensor) -> torch.dtype | None:
    """Ask a node's rule about a matmul of subclasses in its backward. The bridge calls this."""
    function = function_of(node)
    forecast = None if function is None else rule_for(function).plain_product
    return None if forecast is None else forecast(left, right)


for _module in (
    "torch.utils.checkpoint",
    "megatron.core.tensor_parallel.random",
    "deepspeed.runtime.activation_checkpointing.checkpointing",
):
    declare_by_name(_module, "CheckpointFunction", REENTRANT)
for _module, _name in PASSING_FUNCTIONS:
    declare_by_name(_module, _name, PASSES_ON)


def _require_function(function: object, decorator: str) -> None:
    if not (isinstance(function, type) and issubclass(function, Function)):
        raise TypeError(f"@{decorator} takes a subclass of torch.autograd.Function: {function!r}")


def splittable(function: _Function) -> _Function:
    """Declare that a Function's backward may be called once per stage.

    Each call sees in `ctx.needs_input_grad` only the gradients that are due, and
    should compute no others. `ctx` carries state from one call to the next. A
    call other than the last must not modify its incoming gradients.

    A subclass that overrides `backward` must be declared again.
    """
    _require_function(function, "splittable")
    declare(function, SPLITTABLE)
    return function


def defer_matmuls(function: _Function) -> _Function:
    """Let the matmuls in a Function's backward wait for the stage that needs them.

    The backward runs once, whole and unedited, so it may be somebody else's. A matmul
    whose result only leads, through views and casts, to a gradient that is due later
    is put off until then. Any other runs at once, and the plan says why. An ordinary
    `loss.backward()` is not affected.

    A kernel in the backward must not write to a matmul's operand through a pointer
    that nothing can see. `check` finds one that does. A subclass that overrides
    `backward` must be declared again.
    """
    _require_function(function, "defer_matmuls")
    # A library's own rule knows more, as long as the code is the library's.
    rule, backward = next(iter(_declarations(function)), (PLAIN, None))
    if not (rule.traits & core.DEFERS and backward == (function.backward, function.vjp)):
        declare(function, DEFERS)
    return function


def in_order(function: _Function) -> _Function:
    """Declare that a Function keeps per-timestep state on a stack.

    The nodes of all such Functions run in reverse forward order, whatever the
    stages, and each runs whole. A node runs early if an earlier timestep is due.
    """
    _require_function(function, "in_order")
    declare(function, IN_ORDER)
    return function
