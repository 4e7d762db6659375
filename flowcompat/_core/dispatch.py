"""The public face of an op: where it is exported, its derived forms, and who may intercept a call to it."""

from __future__ import annotations

import collections
import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from flowcompat._core.mutation import overwrite, snapshot_if_recorded, write_out
from flowcompat._core.state import interception, state
from flowcompat._core.tensor import Tensor, intercepts

Function = Callable[..., Any]

# By namespace ("" is the top level) and name. The public modules are filled from this.
EXPORTS: dict[str, dict[str, Any]] = collections.defaultdict(dict)
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input", "x2": "other"}
_holds = interception.holds


def export(value: Any, names: Sequence[str], namespaces: Sequence[str]) -> None:
    """Publish `value` under each name. The namespace "Tensor" is the class, and "torch" the top level."""
    if inspect.isfunction(value) and namespaces and not hasattr(value, "exported"):
        home = namespaces[0]  # where pickle will look for it
        value.__module__ = "flowcompat" if home in ("torch", "Tensor") else f"flowcompat.{home}"
        value.__name__, value.__qualname__ = names[0], f"Tensor.{names[0]}" if home == "Tensor" else names[0]
        value.exported = True  # type: ignore[attr-defined]
    for namespace in namespaces:
        for name in names:
            if namespace == "Tensor":
                setattr(Tensor, name, value)
            else:
                EXPORTS["" if namespace == "torch" else namespace][name] = value


def composite(
    *namespaces: str, name: str = "", aliases: Sequence[str] = (), inplace: bool | Sequence[str] = False
) -> Callable[[Function], Function]:
    """Export a function of other ops to `namespaces`, with `out=` and, if asked, an in-place method derived.

    `inplace` may also list the namespaces of the in-place form. A trailing underscore that only keeps the
    Python name clear of a builtin needs `name`.
    """

    def register(function: Function) -> Function:
        names = [name or function.__name__, *aliases]
        form = public(function, names[0])
        export(form, names, namespaces)
        if inplace:
            changing = public(inplace_form(function), f"{names[0]}_")
            export(changing, [f"{each}_" for each in names], ["Tensor"] if inplace is True else inplace)
        return form

    return register


def attribute(function: Function) -> Function:
    """Export a function of one tensor as a read-only property, such as `T`."""
    form = public(function, function.__name__)
    setattr(Tensor, function.__name__, property(form))
    return form


def inplace_form(function: Function) -> Function:
    @functools.wraps(function)
    def form(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        before = snapshot_if_recorded(input, (*args, *kwargs.values()))
        return overwrite(input, function(before, *[before if arg is input else arg for arg in args], **kwargs))

    return form


def public(function: Function, name: str, front: Function | None = None) -> Function:
    """Wrap an op's implementation as the function that users call, or that a quicker `front` falls back on."""

    def run(*args: Any, **kwargs: Any) -> Any:
        out = kwargs.pop("out", None)
        if isinstance(out, Tensor) and hasattr(function, "follows_out"):  # a factory makes what `out` can hold
            kwargs = {"dtype": out.dtype, "device": out.device} | {k: v for k, v in kwargs.items() if v is not None}
        return function(*args, **kwargs) if out is None else write_out(name, out, function(*args, **kwargs))

    def form(*args: Any, **kwargs: Any) -> Any:
        try:
            if _holds:
                return intercept(front or form, run, args, kwargs)
            if kwargs and "out" in kwargs:
                return run(*args, **kwargs)
            return function(*args, **kwargs)
        except (TypeError, AttributeError):
            # Arguments are checked only once they have failed, so that good calls pay nothing.
            retry = _second_try(front or form, function, args, kwargs)
            if retry is None:
                raise
        return retry()

    functools.update_wrapper(form, function, updated=())
    form.__name__ = name
    return form


def _second_try(form: Function, function: Function, args: Any, kwargs: dict[str, Any]) -> Function | None:
    """After a call failed: another way to make it, or torch's error for a wrong argument, or None."""
    if (
        state.handlers
        and not _holds
        and any(not isinstance(each, Tensor) for each in overriders((*args, *kwargs.values())))
    ):
        return lambda: intercept(form, function, args, kwargs)
    signature = inspect.signature(function)
    renamed = {key if key in signature.parameters else _NUMPY_KEYWORDS.get(key, key): kwargs[key] for key in kwargs}
    if renamed.keys() != kwargs.keys() and len(renamed) == len(kwargs):
        return lambda: form(*args, **renamed)
    try:
        given = signature.bind(*args, **{key: kwargs[key] for key in kwargs if key != "out"}).arguments
    except TypeError as error:
        raise TypeError(f"{form.__name__}() received an invalid combination of arguments: {error}") from None
    for key, value in given.items():
        parameter = signature.parameters[key]
        accepted = {"Tensor": Tensor, "Tensor | None": Tensor | None}.get(str(parameter.annotation), object)
        if parameter.kind is not parameter.VAR_POSITIONAL and not isinstance(value, accepted):
            raise TypeError(f"{form.__name__}(): argument '{key}' must be Tensor, not {type(value).__name__}") from None
    return None


def _flattened(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, (tuple, list)):
            yield from value
        else:
            yield value


def refuse_pytorch(*classes_or_functions: Any) -> None:
    """Raise if any of these is real PyTorch's."""
    for each in classes_or_functions:
        owner = getattr(each, "__objclass__", each)
        if (getattr(owner, "__module__", None) or "").partition(".")[0] == "torch":
            raise TypeError(
                "real PyTorch and flowcompat met in one call, and their tensors cannot be mixed. "
                "Make everything that it uses on one of them, or pass the data through numpy."
            )


def overriders(values: Iterable[Any]) -> list[Any]:
    """One value of each class with a `__torch_function__` that applies, subclasses before their parents."""
    found: list[Any] = []
    if state.subclass_handlers:
        for value in _flattened(values):
            cls = type(value)
            if intercepts(cls) and all(cls is not type(other) for other in found):
                refuse_pytorch(*cls.__mro__)
                parents = (place for place, other in enumerate(found) if isinstance(value, type(other)))
                found.insert(next(parents, len(found)), value)
    return found


def call_handlers(form: Function, candidates: list[Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Offer a call to the innermost function mode, and then to the arguments that override it."""
    types, modes = tuple(map(type, candidates)), state.function_modes
    if modes:
        state.function_modes = modes[:-1]
        try:
            result = modes[-1].__torch_function__(form, types, args, kwargs)
        finally:
            state.function_modes = modes
        if result is not NotImplemented:
            return result
    for candidate in candidates:
        result = candidate.__torch_function__(form, types, args, kwargs)
        if result is not NotImplemented:
            return result
    raise TypeError(
        f"no implementation found for '{form.__name__}' on types that implement __torch_function__: {types}"
    )


def intercept(form: Function, run: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Make the public call `form`, whose work `run` does, under function modes, subclasses and autocast."""
    outermost = state.handlers
    if outermost:
        candidates = overriders((*args, *kwargs.values()))
        if candidates or state.function_modes:
            return call_handlers(form, candidates, args, kwargs)
    state.handlers = False
    try:
        if state.autocast is not None:
            return state.autocast(form, run, args, kwargs)
        return run(*args, **kwargs)
    finally:
        state.handlers = outermost


@functools.cache
def return_type(name: str, *fields: str) -> type:
    """A named tuple such as `torch.return_types.max`. It is made from one sequence, as torch's are."""

    def describe(self: tuple[Any, ...]) -> str:
        lines = ",\n".join(f"{field}={value!r}" for field, value in zip(fields, self))
        return f"torch.return_types.{name}(\n{lines})"

    def new(cls: type, sequence: Iterable[Any], dict: Any = None) -> Any:  # torch's pickles pass the second
        return tuple.__new__(cls, sequence)

    members = {field: property(operator.itemgetter(place)) for place, field in enumerate(fields)}
    shared = {"__slots__": (), "__module__": "flowcompat.return_types", "__repr__": describe, "n_fields": len(fields)}
    cls = EXPORTS["return_types"][name] = type(
        name, (tuple,), {**members, **shared, "__new__": new, "__match_args__": fields}
    )
    return cls
