"""What one layer costs."""

from dataclasses import KW_ONLY, dataclass, fields

from stagegrad._numbers import to_amount, to_bytes

_TIMES = ("forward", "input_pass", "weight_pass")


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

    def __post_init__(self) -> None:
        for field in fields(self):
            convert = to_amount if field.name in _TIMES else to_bytes
            value = convert(getattr(self, field.name), f"Cost.{field.name}")
            object.__setattr__(self, field.name, value)
