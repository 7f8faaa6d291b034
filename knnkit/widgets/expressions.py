"""Python expressions for parameter values, whose `repr` may be abbreviated or may not evaluate."""

import inspect
import math
from collections.abc import Callable, Iterable

import numpy as np
from sklearn.base import BaseEstimator

type Imports = list[tuple[str, str]]  # (module, name)


def format_expression(value: object, out_imports: Imports) -> str:
    """Return an expression that evaluates to `value`, and append the names that it needs to `out_imports`.

    >>> format_expression({"p": np.inf, "columns": np.arange(2)}, [])
    "{'p': float('inf'), 'columns': [0, 1]}"
    """
    if isinstance(value, BaseEstimator):
        return _format_estimator(value, out_imports)
    if inspect.isfunction(value) and value.__qualname__.isidentifier():
        return _add_import(value, out_imports)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if isinstance(value, dict):
        items = (
            f"{format_expression(key, out_imports)}: {format_expression(item, out_imports)}"
            for key, item in value.items()
        )
        return f"{{{', '.join(items)}}}"
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        elements = ", ".join(format_expression(item, out_imports) for item in value)
        return f"({elements},)" if isinstance(value, tuple) and value else f"[{elements}]"
    return repr(value)


def _format_estimator(estimator: BaseEstimator, out_imports: Imports) -> str:
    """Return a constructor call with the parameters that differ from their defaults."""
    parameters = inspect.signature(type(estimator)).parameters
    arguments = [
        f"{name}={format_expression(value, out_imports)}"
        for name, value in estimator.get_params(deep=False).items()
        if repr(value) != repr(parameters[name].default)
    ]
    return f"{_add_import(type(estimator), out_imports)}({', '.join(arguments)})"


def _add_import(definition: Callable[..., object], out_imports: Imports) -> str:
    """Append a class or function under its public module, and return its name."""
    package, _, _ = definition.__module__.partition(".")
    public_module, _, _ = definition.__module__.partition("._")
    out_imports.append(("knnkit" if package == "knnkit" else public_module, definition.__name__))
    return definition.__name__
