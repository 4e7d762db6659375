"""torch has a file for each optimizer and distribution. We group them by family, and publish those paths too."""

import sys
from collections.abc import Iterable, Mapping
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec


def publish_submodules(package: str, members: Mapping[str, Iterable[type]]) -> None:
    """Make each `package.name` importable, as the home of its classes, so that pickles name them as torch's do."""
    for name, classes in members.items():
        module = module_from_spec(ModuleSpec(f"{package}.{name}", None))
        for cls in classes:
            source = sys.modules[cls.__module__]
            vars(module).update({key: value for key, value in vars(source).items() if not key.startswith("__")})
            module.__file__ = source.__file__  # for `inspect.getsource`
            cls.__module__ = module.__name__
        sys.modules[module.__name__] = module
        setattr(sys.modules[package], name, module)
