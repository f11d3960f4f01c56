"""What a `transformers` model keeps privately about its files.

Each of these can go with the first release that makes it public. None has, through 5.27.
"""

from typing import Any


def unsaved_names(model: Any) -> set[str]:
    """Return the names that `save_pretrained` leaves out."""
    return set(model._keys_to_ignore_on_save or ())


def optional_patterns(model: Any) -> list[str]:
    """Return patterns for the names that `from_pretrained` does not miss."""
    return list(model._keys_to_ignore_on_load_missing or ())


def conversions_used(model: Any) -> list[Any] | None:
    """Return the conversions that `from_pretrained` applied, if it made the model."""
    return getattr(model, "_weight_conversions", None)


def has_own_code(model: Any) -> bool:
    """Whether the model's source files are saved with it."""
    return model._auto_class is not None
