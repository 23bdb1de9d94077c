"""The exceptions for invalid input, and argument validation."""

from collections.abc import Collection
from numbers import Integral


class InputError(ValueError):
    """A file or an argument is invalid. The message names it and the cause."""


class ConversionError(InputError, RuntimeError):
    """A model cannot be converted to another format, or the result has other outputs."""


def check_integer(name: str, value: object, minimum: int = 1) -> None:
    """Raise `InputError` unless the argument `name` is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(
            f"`{name}` must be an integer of at least {minimum}. Received: {name}={value!r}"
        )


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise `InputError` unless the argument `name` is one of `choices`."""
    if value not in choices:
        expected = ", ".join(map(repr, choices))
        raise InputError(f"`{name}` must be one of {expected}. Received: {name}={value!r}")
