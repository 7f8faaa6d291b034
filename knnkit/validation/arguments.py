"""Validates parameter values."""

from collections.abc import Collection
from numbers import Integral, Real


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an int. Raise ValueError unless it is an integer of at least `minimum`."""
    # The check against `int` is several times faster than the one against the abstract class.
    if isinstance(value, int | Integral) and not isinstance(value, bool) and int(value) >= minimum:
        return int(value)
    raise ValueError(f"{name} must be an integer of at least {minimum}, got {name}={value!r}.")


def check_fraction(name: str, value: object) -> float:
    """Return `value` as a float. Raise ValueError unless it is a number from 0 to 1."""
    if isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) <= 1:
        return float(value)
    raise ValueError(f"{name} must be a fraction from 0 to 1, such as 0.5 for 50%, got {name}={value!r}.")


def check_choice[Option](name: str, value: object, options: Collection[Option]) -> Option:
    """Return the element of `options` that equals `value`. Raise ValueError if there is none."""
    for option in options:
        if isinstance(value, type(option)) and value == option:
            return option
    raise ValueError(f"{name} must be one of {', '.join(map(str, options))}, got {name}={value!r}.")
