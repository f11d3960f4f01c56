"""Plans a backward pass, and gives it the guards that its graph calls for.

Every public entry point is a thin layer over `plan`.
"""

from stagegrad._engine import core, data_parallel, optimizers, splitting
from stagegrad._engine.arguments import Roots, Targets
from stagegrad._engine.data_parallel import Driver
from stagegrad._engine.deferral import Deferral
from stagegrad._engine.functions import plain_product
from stagegrad._engine.options import Options
from stagegrad._engine.passes import Pass
from stagegrad._engine.reentrant import NestedPassGuard
from stagegrad._torch import checkpoints, dispatch, grad_buffers, subclasses


def plan(roots: Roots, targets: Targets, options: Options, driver: Driver | None = None) -> Pass:
    """Return the pass, not yet seeded. A `driver` takes charge of its data parallelism."""
    backward = core.Backward(
        options, Deferral, subclasses, checkpoints.hidden_tensors, plain_product
    )
    try:
        planned = _label(backward, roots, targets, options)
        if planned.functions:
            grad_buffers.answer_in_stages()
            if backward.traits & core.DEFERS:
                dispatch.let_higher_order_operators_pass_tapes()
        if not options.mimics_torch:
            optimizers.watch_steps()
            planned.mark_inputs(targets.possible_inputs())
            backward.on_nested_pass = NestedPassGuard(planned.observers)
            if options.fills_grads:
                planned.observers.extend(data_parallel.synchronizers(planned, driver))
    except BaseException:
        backward.close()  # a traceback would keep the graph alive
        raise
    return planned


def _label(backward: core.Backward, roots: Roots, targets: Targets, options: Options) -> Pass:
    backward.add_roots(roots.endpoints, roots.name)
    backward.add_stages(
        targets.endpoints, targets.ends, targets.name, options.accumulate, options.weight_pass
    )
    rest = targets.has_rest or options.weight_pass
    backward.discover(rest)
    functions = splitting.apply_rules(backward, options)
    # In-order nodes below the targets run too, so the walk must not stop short.
    if backward.traits & core.IN_ORDER and not rest:
        backward.discover(True)
        functions = splitting.apply_rules(backward, options)
    split_traits = splitting.SPLIT_TRAITS[options.split]
    backward.label(split_traits, rest, options.fills_grads, options.weight_pass)
    return Pass(backward, options, functions)
