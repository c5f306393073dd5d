"""A variable where paths meet needs the types of all that it may be given, before any thread runs."""

from collections.abc import Callable
from typing import Any


def giving(sample: Callable[..., Any]) -> Callable[[Any], Any]:
    """Says, with no effect on the threads, what type a function gives."""

    def mark(function: Any) -> Any:
        function.sample_result = sample
        return function

    return mark


def pure(function: Any) -> Any:
    """It has no effect, and so gives its own samples."""
    return giving(function)(function)
