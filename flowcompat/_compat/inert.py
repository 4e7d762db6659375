"""Behaviour for calls that only advise a tracer or compiler that we do not have, so that doing nothing is right."""

from typing import Any, TypeVar

T = TypeVar("T")


def unchanged(target: T, *args: object, **kwargs: object) -> T:
    """Return `target` as it is."""
    return target


def decorator(fn: Any = None, *args: object, **kwargs: object) -> Any:
    """Leave a function as it is, whether used bare or called with options."""
    return fn if callable(fn) or isinstance(fn, classmethod | property) else unchanged


def nothing(*args: object, **kwargs: object) -> None:
    """Do nothing."""


def never(*args: object, **kwargs: object) -> bool:
    """Answer False."""
    return False


class Scope:
    """A setting with no effect, usable as a call, a `with` block or a decorator."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass

    def __call__(self, fn: T) -> T:
        return fn
