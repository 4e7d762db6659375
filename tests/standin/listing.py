"""The names, parameters and ufunc types that CuPy has."""

import functools
import inspect
from inspect import Parameter
from pathlib import Path

_LINES = Path(__file__).with_name("listing.txt").read_text().splitlines()[1:]
ENTRIES = {name: (kind, details) for name, kind, *details in map(str.split, _LINES)}


@functools.cache
def signature(name):
    parameters, kind = [], Parameter.POSITIONAL_OR_KEYWORD
    for word in ENTRIES[name][1]:
        if word == "/":
            parameters = [each.replace(kind=Parameter.POSITIONAL_ONLY) for each in parameters]
        elif word.startswith("**"):
            parameters.append(Parameter(word[2:], Parameter.VAR_KEYWORD))
        elif word.startswith("*"):
            parameters += [Parameter(word[1:], Parameter.VAR_POSITIONAL)] if word[1:] else []
            kind = Parameter.KEYWORD_ONLY
        else:
            default = None if word.endswith("=") else Parameter.empty
            parameters.append(Parameter(word.rstrip("="), kind, default=default))
    return inspect.Signature(parameters)


@functools.cache
def check_call(name, counterpart, count, keywords):
    """Raise unless CuPy takes such a call, and reads its positional arguments as numpy does."""
    signature(name).bind(*range(count), **dict.fromkeys(keywords))
    try:
        numpy_names = list(inspect.signature(counterpart).parameters)
    except ValueError:
        return
    positional = [key for key, each in signature(name).parameters.items() if each.kind < Parameter.VAR_POSITIONAL]
    for position, parameter in enumerate(positional[:count]):
        if parameter in numpy_names and numpy_names.index(parameter) != position:
            raise TypeError(f"{name}: argument {position} is '{parameter}' in CuPy, but not in numpy")
