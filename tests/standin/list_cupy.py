"""Writes listing.txt from the installed CuPy, which needs no GPU for this: `python tests/standin/list_cupy.py`.

A line is a name, then "ufunc" and the types that it has loops for, or "def" and its parameters ("=" if optional).
Only what numpy or scipy has too is listed, since only that can be stood in for.
"""

import importlib
import inspect
import re
from pathlib import Path

import cupy
import numpy as np

COUNTERPARTS = {
    "cupy": "numpy",
    "cupy.fft": "numpy.fft",
    "cupy.linalg": "numpy.linalg",
    "cupyx.scipy.linalg": "scipy.linalg",
    "cupyx.scipy.special": "scipy.special",
}


def parameters(function):
    try:
        signature = inspect.signature(function)
    except ValueError:  # a Cython method, whose docstring starts with its declaration
        declared = re.match(r"[\w.]+\((.*)\)", function.__doc__ or "")
        if declared is None:
            return None
        return [re.sub(r"=.*", "=", each).split()[-1] for each in declared[1].split(", ") if each]
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else 0)
        for each in signature.parameters.values()
    ]
    return str(inspect.Signature(bare))[1:-1].replace("=0", "=").replace(",", "").split()


def describe(value):
    if isinstance(value, cupy.ufunc):
        return ["ufunc", "".join(dict.fromkeys(loop[0] for loop in value.types))]
    found = parameters(value) if callable(value) and not isinstance(value, type) else None
    return None if found is None else ["def", *found]


def lines():
    yield f"# CuPy {cupy.__version__}, as list_cupy.py found it"
    pairs = {name: map(importlib.import_module, (name, other)) for name, other in COUNTERPARTS.items()}
    for prefix, (theirs, counterpart) in {**pairs, "cupy.ndarray": (cupy.ndarray, np.ndarray)}.items():
        for name in sorted(set(dir(theirs)) & set(dir(counterpart))):
            if not name.startswith("_") and (description := describe(getattr(theirs, name))):
                yield " ".join([f"{prefix}.{name}", *description])


if __name__ == "__main__":
    Path(__file__).with_name("listing.txt").write_text("\n".join(lines()) + "\n")
