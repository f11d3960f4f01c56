"""What one layer costs."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from itertools import islice

from stagegrad._numbers import to_amount, to_bytes

# What a backward pass computes again, from the least to the most.
GRADES = ("none", "cheap", "matmuls", "all")
TIMES = ("forward", "input_pass", "weight_pass")
SIZES = ("held_after_forward", "held_after_input", "sent", "transient", "parameters")


@dataclass(frozen=True, slots=True)
class Cost:
    """One layer on one microbatch, in seconds and bytes.

    Attributes:
        forward: The time of the forward pass (F).
        input_pass: The time of the inputs' gradients (B, or I in torch's notation).
        weight_pass: The time of the weights' gradients (W).
        held_after_forward: What stays allocated from F until B, the layer's output included.
        held_after_input: What stays allocated from B until W.
        sent: The size of the output, which crosses the link if the cut follows this layer.
        transient: The most that a pass needs while it runs, beyond what is held around it.
        parameters: The size of the layer's parameters.
        recompute: What the backward pass computes again at this cost: "none", "cheap" (norms and
            activations), "matmuls" (all but attention's kernel) or "all".
        alternatives: The same layer's costs at other grades, among which `fit` may choose.
    """

    forward: float
    input_pass: float
    weight_pass: float
    held_after_forward: int
    held_after_input: int
    _: KW_ONLY
    sent: int = 0
    transient: int = 0
    parameters: int = 0
    recompute: str = "none"
    alternatives: tuple["Cost", ...] = ()

    def __post_init__(self) -> None:
        for name in (*TIMES, *SIZES):
            convert = to_amount if name in TIMES else to_bytes
            object.__setattr__(self, name, convert(getattr(self, name), f"Cost.{name}"))
        if not isinstance(self.recompute, str) or self.recompute not in GRADES:
            choices = ", ".join(map(repr, GRADES))
            raise ValueError(f"Cost.recompute must be one of {choices}, not {self.recompute!r}")
        object.__setattr__(self, "alternatives", self._checked(self.alternatives))

    @property
    def time(self) -> float:
        """The three passes together."""
        return self.forward + self.input_pass + self.weight_pass

    @property
    def by_grade(self) -> dict[str, "Cost"]:
        """This cost, and then its alternatives."""
        return {cost.recompute: cost for cost in (self, *self.alternatives)}

    def _checked(self, given: object) -> tuple["Cost", ...]:
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise TypeError(
                f"Cost.alternatives must be a sequence of Cost, not {type(given).__name__}"
            )
        alternatives, grades = tuple(islice(given, len(GRADES))), {self.recompute}
        for index, other in enumerate(alternatives):
            name = f"Cost.alternatives[{index}]"
            if not isinstance(other, Cost):
                raise TypeError(f"{name} must be a Cost, not {type(other).__name__}")
            if other.recompute in grades:
                raise ValueError(
                    f"{name} repeats recompute={other.recompute!r}. Give each of a layer's costs "
                    "another grade."
                )
            if other.alternatives:
                raise ValueError(f"{name} has alternatives of its own. List them all in one Cost.")
            for size in ("sent", "parameters"):
                if getattr(other, size) != getattr(self, size):
                    raise ValueError(
                        f"{name} has {size}={getattr(other, size)}, but the layer has "
                        f"{getattr(self, size)}. Recomputing does not change it: give the same."
                    )
            grades.add(other.recompute)
        return alternatives
