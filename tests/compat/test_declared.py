import importlib
import re

import pytest

import flowcompat as flow
from flowcompat._compat.declared import DECLARED
from flowcompat._compat.modules import is_stand_in

MODULES = [(feature, path, names) for feature, modules in DECLARED.items() for path, names in modules.items()]


@pytest.mark.parametrize(("feature", "path", "names"), MODULES, ids=[path or "root" for _, path, _ in MODULES])
def test_declared_names_import_and_refuse(feature, path, names):
    module = importlib.import_module(f"flowcompat.{path}".rstrip("."))
    for name in names.split():
        assert is_stand_in(getattr(module, name)), f"{name} is real now: take it out of the table"
        with pytest.raises(NotImplementedError, match=f"{name} .* {re.escape(feature)}"):
            getattr(module, name)()
    with pytest.raises(AttributeError, match="flowcompat lacks"):
        _ = module.nothing_of_the_kind


def test_stand_in_classes_subclass_and_annotate():
    class Mine(flow.fx.Tracer):
        def __init__(self):
            pass

    assert not isinstance(flow.ones(1), flow.fx.Proxy | None)
    assert flow.fx.Proxy is flow.fx.Proxy and not is_stand_in(Mine)
    with pytest.raises(NotImplementedError, match="fx tracing"):
        Mine()
