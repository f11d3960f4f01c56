"""Which nodes of a pass split, and the reason for each that does not."""

from torch.autograd import Function

from stagegrad._engine import core, reasons
from stagegrad._engine.core import Backward
from stagegrad._engine.functions import PASSES_ON, PLAIN, Rule, rule_for
from stagegrad._engine.options import Options
from stagegrad._engine.reasons import Reason
from stagegrad._torch import operators
from stagegrad._torch.nodes import function_of

_AUTO = core.HEAVY | core.SPLITTABLE | core.TWO_PART
SPLIT_TRAITS = {"auto": _AUTO, "all": _AUTO | core.BUILTIN, "none": 0}
_FUNCTIONS = core.PYTHON | core.WRAPS_PYTHON


def _narrow(rule: Rule, node: object, traits: int, options: Options) -> Rule:
    """Return what is left of a Function's rule for one node of one pass."""
    if rule.traits & core.REENTRANT and not options.allow_reentrant:
        return rule._replace(traits=rule.traits & ~core.REENTRANT)
    whole = rule.traits & ~(_AUTO | core.DEFERS)
    if rule.traits & core.TWO_PART and options.create_graph:  # a placeholder has no history
        defers = rule.traits & core.DEFERS
        reason = reasons.CREATE_GRAPH_OF_MATMULS if defers else reasons.CREATE_GRAPH
        return rule._replace(traits=whole, reason=reason)
    if rule.traits & _AUTO and traits & core.WRAPS_PYTHON:
        return rule._replace(traits=whole, reason=reasons.ON_A_VIEW)
    if rule.veto is not None and (objection := rule.veto(node)):
        return rule._replace(traits=whole, reason=objection)
    return rule


def apply_rules(backward: Backward, options: Options) -> set[type[Function]]:
    """Give each Python node the traits of its Function. Return the Functions."""
    if not backward.traits & _FUNCTIONS:
        return set()
    rules: dict[type[Function], Rule] = {}
    for index, traits in backward.nodes_with(_FUNCTIONS):
        if (function := function_of(node := backward.function(index))) is None:
            continue
        if function not in rules:
            rules[function] = rule_for(function)
        rule = _narrow(rules[function], node, traits, options)
        if rule.traits or not rule.writes:
            backward.set_traits(
                index, (traits | rule.traits) & ~(0 if rule.writes else core.WRITES)
            )
    return set(rules)


def reason_for(
    backward: Backward, options: Options, index: int, traits: int, whole: int, feeds_matrix: bool
) -> Reason | None:
    """Say why a node that may be heavy runs whole, or has run some of its matmuls early.

    `whole` is what the core recorded of it. `feeds_matrix` is whether it makes a later
    gradient that has two dimensions or more: a Function that makes none, such as a norm, is light.
    """
    node = backward.function(index)
    if (function := function_of(node)) is not None:
        # The backend finds out that it cannot cut a region when the region first runs.
        rule = _narrow(rule_for(function), node, traits, options)
        if rule is PASSES_ON or (rule is PLAIN and not feeds_matrix):
            return None
        if rule.reason:
            return reasons.for_class(rule.reason, function)
        if (deferral := backward.deferral(index)) is not None:
            cause, culprit, _ = deferral
            return None if cause is None else reasons.ran_early(cause, culprit)
    elif not (traits & core.WRAPS_PYTHON or operators.is_heavy(node.name())):
        return None
    if whole == core.WHOLE_POST_HOOKED:
        return reasons.POST_HOOK
    if whole != core.WHOLE_NO_SPLITTER:
        return None
    if backward.node(index).name().endswith("::CopySlices"):
        return reasons.ON_A_VIEW
    return reasons.SPLIT_NONE if traits & _AUTO else reasons.ONE_KERNEL
