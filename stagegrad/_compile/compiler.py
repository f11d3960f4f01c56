"""The "stagegrad" backend of `torch.compile`, whose backward pass comes in two parts."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
import torch._dynamo
import torch._functorch.config
from torch import Tensor
from torch._dynamo.backends.debugging import aot_eager, boxed_nop
from torch._functorch._aot_autograd.logging_utils import get_aot_compilation_context
from torch._guards import TracingContext
from torch._inductor import list_mode_options
from torch._inductor.compile_fx import compile_fx, compile_fx_inner, fake_tensor_prop
from torch.fx import GraphModule
from torch.fx.passes.regional_inductor import regional_inductor

from stagegrad._compile.aliases import Aliases
from stagegrad._compile.cut import Parts, Uncuttable, cut
from stagegrad._compile.weights import find_weights, static_inputs
from stagegrad._engine import functions, reasons
from stagegrad._engine.deferral import Deferral
from stagegrad._torch.dispatch import without_dispatch_modes

# Takes a list of arguments and empties it, so that each is freed after its last use.
_Boxed: TypeAlias = Callable[[list[Any]], Sequence[Any]]
# Compiles a backward graph; the flag says whether it takes the region's own arguments.
_Compiler: TypeAlias = Callable[[GraphModule, Sequence[Any], bool], _Boxed]


class _TwoPartBackward:
    """Stands where torch expects one compiled backward graph."""

    def __init__(self, parts: Parts, first: _Boxed, second: _Boxed) -> None:
        self._boxed_call = True  # on the instance, from where torch's wrappers copy it
        self._first = first
        self._second = torch._dynamo.disable(second)
        # Values are numbered: the arguments, the first part's results, the second's, None.
        numbered = [*parts.arguments, *parts.made, *parts.deferred, None]
        number = {node: index for index, node in enumerate(numbered)}
        self._reads = [number[node] for node in parts.reads]
        self._outputs = [number[output] for output in parts.outputs]
        kept = {*self._reads, *self._outputs}
        self._is_kept = [index in kept for index in range(len(parts.arguments))]
        self._deferred = [
            ([s if isinstance(s, int) else 1 for s in value.shape], value.dtype, value.device)
            for value in (node.meta["val"] for node in parts.deferred)
        ]

    def __call__(self, arguments: list[Any]) -> list[Any]:
        deferral = Deferral.claim()
        values = [v if kept else None for v, kept in zip(arguments, self._is_kept, strict=True)]
        values += self._first(arguments)
        reads = [values[index] for index in self._reads]
        for index in set(self._reads).difference(self._outputs):
            values[index] = None
        if deferral is None:
            values += self._second(reads)
        else:
            placeholders = [_placeholder(*description) for description in self._deferred]
            deferral.defer(self._second, reads, placeholders)
            values += placeholders
        values.append(None)
        return [values[index] for index in self._outputs]


def _placeholder(shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)


def _region_id() -> int:
    """Return the number that torch will put on the nodes of the region being compiled."""
    return int(get_aot_compilation_context()[0][0].partition("_")[0])


def _declare_two_part() -> None:
    """Expect the region to be cut, unless its backward graph has been refused already."""
    region = _region_id()
    if functions.region_rule(region).reason == reasons.OTHER_BACKEND:
        functions.declare_region(region, functions.TWO_PART)


def _compile_backward(
    whole: GraphModule,
    examples: Sequence[Any],
    static: set[int],
    compiler: _Compiler,
    obstacle: str | None = None,
) -> _Boxed:
    metadata: Any = TracingContext.get().fw_metadata
    region = _region_id()
    weights = find_weights(whole, static)
    _declare_two_part()
    try:
        if obstacle:
            raise Uncuttable(obstacle)
        if metadata.tokens:
            raise Uncuttable("it has operators with side effects, whose order must be kept")
        parts = cut(whole, weights)
    except Uncuttable as reason:
        if functions.region_rule(region) == functions.TWO_PART:
            functions.declare_region(
                region, functions.Rule(0, reasons.uncut_region(str(reason)), writes=False)
            )
            if weights.outputs:  # without parameters, nothing is lost
                warnings.warn(
                    "stagegrad runs the backward pass of a compiled region whole, because "
                    f"{reason}.",
                    stacklevel=1,
                )
        whole.recompile()
        return compiler(whole, examples, True)

    # A donated buffer may be overwritten by one part while the other still needs it. The
    # disk cache does not tell code that was compiled with donation from code without.
    metadata.bw_donated_idxs = []
    tag = f"{torch.compiler.config.cache_key_tag}+stagegrad"
    later_examples = _examples_for_second(parts, examples)
    with torch.compiler.config.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
        first = compiler(parts.first, examples, True) if parts.made else _drop_arguments
        second = compiler(parts.second, later_examples, False)
    return _TwoPartBackward(parts, first, second)


def _examples_for_second(parts: Parts, examples: Sequence[Any]) -> list[Any]:
    # The forward pass may have saved other strides than were traced, such as channels-last,
    # and those carry over to what the first part makes.
    # This runs in the first backward pass, where the user's dispatch modes would take it for work.
    with torch.no_grad(), without_dispatch_modes():
        fake_tensor_prop(parts.first, examples)
    made = (node.meta["val"] for node in parts.first.graph.find_nodes(op="output")[0].args[0])
    values = dict(zip([*parts.arguments, *parts.made], [*examples, *made], strict=True))
    return [values[node] for node in parts.reads]


def _drop_arguments(arguments: list[Any]) -> tuple[()]:
    arguments.clear()
    return ()


def _interpret(graph: GraphModule, examples: Sequence[Any]) -> Any:
    """Run the graph as traced, but for the regions that ask for Inductor.

    FlexAttention has no kernel without Inductor, so trainers mark it so.
    """
    parts = (part for part in graph.modules() if isinstance(part, GraphModule))
    marks = (node.meta.get("custom") or () for part in parts for node in part.graph.nodes)
    if any("compile_with_inductor" in mark for mark in marks):
        graph = regional_inductor(graph, *examples)
    return boxed_nop(graph, [*examples])


def _with_aot_eager(graph: GraphModule, examples: list[Any], options: dict[str, Any]) -> Any:
    if options:
        raise ValueError(f"inner='aot_eager' takes no mode or other options: {sorted(options)}")
    static = static_inputs(graph)

    def forward(graph: GraphModule, examples: list[Any]) -> Any:
        _declare_two_part()
        return _interpret(graph, examples)

    def backward(graph: GraphModule, examples: list[Any]) -> Any:
        return _compile_backward(
            graph, examples, static, lambda part, inputs, _: _interpret(part, inputs)
        )

    return aot_eager(graph, examples, fw_compiler=forward, bw_compiler=backward)


def _with_inductor(graph: GraphModule, examples: list[Any], options: dict[str, Any]) -> Any:
    static = static_inputs(graph)

    def compile_inner(graph: GraphModule, examples: Sequence[Any], **settings: Any) -> Any:
        if not settings.get("is_backward"):
            if settings.get("is_inference") or not get_aot_compilation_context()[0]:
                return compile_fx_inner(graph, examples, **settings)
            _declare_two_part()
            # Inductor rewrites the graph as it compiles it, so look first.
            return Aliases(graph).tie(compile_fx_inner(graph, examples, **settings))

        def compile_part(part: GraphModule, inputs: Sequence[Any], same_arguments: bool) -> Any:
            if part is not graph:
                # Otherwise Inductor may pick strides that the other part does not expect.
                output = part.graph.find_nodes(op="output")[0]
                output.meta["user_visible_output_idxs"] = list(range(len(output.args[0])))
            own = settings if same_arguments else {**settings, "static_input_idxs": []}
            return compile_fx_inner(part, inputs, **own)

        obstacle = "CUDA graphs would reuse the memory that its second part reads"
        replayed = bool(settings.get("cudagraphs")) and any(
            isinstance(example, Tensor) and not example.is_cpu for example in examples
        )
        return _compile_backward(
            graph, examples, static, compile_part, obstacle if replayed else None
        )

    return compile_fx(graph, examples, inner_compile=compile_inner, config_patches=options)


_INNER = {"inductor": _with_inductor, "aot_eager": _with_aot_eager}


def backend(
    graph: GraphModule,
    example_inputs: list[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """Compile a region so that its weight gradients can wait for a later stage.

    `options["inner"]` is "inductor" or "aot_eager". The other options, and `mode`,
    go on to Inductor.
    """
    options = {name.replace("-", "_"): value for name, value in (options or {}).items()}
    inner = options.pop("inner", "inductor")
    if not isinstance(inner, str) or inner not in _INNER:
        raise ValueError(f"options['inner'] must be 'inductor' or 'aot_eager', not {inner!r}")
    if mode not in (None, "default"):
        options = {**list_mode_options(mode), **options}
    # That cache stores one backward graph per region. Inductor's still serves each part.
    with torch._functorch.config.patch(
        enable_autograd_cache=False, enable_remote_autograd_cache=False
    ):
        return _INNER[inner](graph, example_inputs, options)


def aot_eager_backend(graph: GraphModule, example_inputs: list[Any], **settings: Any) -> Any:
    """`backend` with `inner="aot_eager"`, for callers that can pass only a backend's name."""
    if settings:
        raise ValueError(f"stagegrad_aot_eager takes no mode or options: {settings}")
    return backend(graph, example_inputs, options={"inner": "aot_eager"})
