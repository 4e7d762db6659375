import textwrap

import pytest

import mock_torch

PRELUDE = """
import importlib, importlib.metadata, importlib.util, sys
from contextlib import contextmanager
import flowcompat as flow
from flowcompat import mock_torch

@contextmanager
def raises(kind, words=""):
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")
"""
LIBRARY = """
import torch

def ones():
    import torch
    return torch.ones(2)
"""


def check(python, source):
    return python.check(PRELUDE + textwrap.dedent(source))


def test_every_alias_is_the_very_module(without_torch):
    check(
        without_torch,
        """
        mock_torch.enable()
        import torch.nn.functional as F
        import torch
        from torch.utils.data import DataLoader
        assert torch is flow and F is flow.nn.functional and DataLoader is flow.utils.data.DataLoader
        assert F.__name__ == F.__spec__.name == "flowcompat.nn.functional"
        assert torch.optim is sys.modules["torch.optim"], "loaded as an attribute, found by name"
        for name, module in list(sys.modules.items()):
            if name.startswith("torch."):
                assert module is sys.modules["flowcompat" + name.removeprefix("torch")], name
        """,
    )


def test_patches_and_shadowing_functions_survive_imports(without_torch):
    check(
        without_torch,
        """
        import flowcompat.nn.utils
        flow.nn.init = patch = object()
        with mock_torch.enable():
            import torch.nn.init
            from torch.nn.utils.weight_norm import WeightNorm
            assert torch.nn.init is patch and callable(torch.nn.utils.weight_norm)
            torch.nn.Linear = patch
        with mock_torch.enable():
            from torch.nn import Linear
            assert Linear is patch
        """,
    )


def test_blocks_nest_and_clean_up(without_torch):
    check(
        without_torch,
        """
        finders = list(sys.meta_path)
        with raises(KeyError), mock_torch.enable():
            import torch.nn
            with mock_torch.disable():
                assert not mock_torch.is_enabled()
                with raises(ModuleNotFoundError):
                    import torch
                with mock_torch.enable():
                    import torch
                assert not mock_torch.is_enabled()
            with mock_torch.enable():
                pass
            assert mock_torch.is_enabled() and importlib.import_module("torch") is flow
            raise KeyError
        assert not mock_torch.is_enabled() and sys.meta_path == finders
        assert not [name for name in sys.modules if name.partition(".")[0] == "torch"]
        assert importlib.util.find_spec("torch") is None
        with raises(importlib.metadata.PackageNotFoundError):
            importlib.metadata.version("torch")
        """,
    )


@pytest.mark.parametrize("python", ["without_torch", "with_torch"])
def test_metadata_and_find_spec_agree(python, request):
    check(
        request.getfixturevalue(python),
        """
        mock_torch.enable()
        assert importlib.util.find_spec("torch").origin == flow.__file__
        assert importlib.util.find_spec("torch.fx") and importlib.util.find_spec("torch.nothing") is None
        assert importlib.metadata.version("torch") == flow.__version__
        assert importlib.metadata.distribution("Torch").files is None
        assert importlib.metadata.version("numpy") == sys.modules["numpy"].__version__
        assert not list(importlib.metadata.distributions(path=["."]))
        """,
    )


def test_missing_names_raise_the_ordinary_errors(without_torch):
    without_torch.write("torchfoo.py", "own = True")
    check(
        without_torch,
        """
        mock_torch.enable()
        import torch, torchfoo
        assert torchfoo.own
        for module in (torch, torch.nn, torch.nn.init, torch.optim.lr_scheduler, torch.fx.node, torch.cuda):
            with raises(AttributeError, "flowcompat lacks torch."):
                module.nothing
        with raises(ModuleNotFoundError, "flowcompat lacks"):
            import torch.nn.nothing
        with raises(ImportError, "flowcompat"):
            from torch.nn import nothing
        assert not hasattr(torch, "auto") and not hasattr(torch, "neuron")
        """,
    )


def test_alias_outlives_the_block_for_a_library(without_torch):
    without_torch.write("library.py", LIBRARY)
    check(
        without_torch,
        """
        with mock_torch.enable():
            import library
        assert mock_torch.is_enabled() and type(library.ones()) is flow.Tensor
        mock_torch.disable()
        assert "library" not in sys.modules
        with raises(ModuleNotFoundError):
            import torch
        with mock_torch.enable():
            assert importlib.import_module("library") is library
        """,
    )


def test_a_library_that_only_looked_for_torch_is_bound_too(without_torch):
    without_torch.write("library.py", "import importlib.util\nHAS_TORCH = importlib.util.find_spec('torch')")
    check(
        without_torch,
        """
        with mock_torch.enable():
            import library
        import torch
        assert library.HAS_TORCH and torch is flow
        """,
    )


def test_a_library_that_looked_too_early_looks_again(without_torch):
    check(
        without_torch,
        """
        import huggingface_hub.utils
        assert not huggingface_hub.utils.is_torch_available()
        with mock_torch.enable():
            from huggingface_hub.utils import is_torch_available
            assert is_torch_available()
        """,
    )


def test_real_torch_is_displaced_and_comes_back(with_torch):
    with_torch.write("library/__init__.py", "from library.core import ones")
    with_torch.write("library/core.py", LIBRARY)
    with_torch.write("dependent.py", "from library import ones")
    with_torch.write("bystander.py", "")
    check(
        with_torch,
        """
        import torch as real, dependent as theirs, bystander
        with mock_torch.enable():
            import torch.nn, dependent as ours
            assert torch is flow and sys.modules["bystander"] is bystander
            assert type(ours.ones()) is flow.Tensor
            with mock_torch.disable():
                assert type(importlib.import_module("dependent").ones()) is real.Tensor
        import torch.nn, dependent
        assert torch is real and sys.modules["torch.nn"] is real.nn and dependent is theirs
        assert not mock_torch.is_enabled() and real.nn.Linear(2, 2)(theirs.ones()).shape == (2,)
        with mock_torch.enable():
            assert importlib.import_module("dependent") is ours

        mine, other = flow.ones(2), real.ones(2)
        for mix in (
            lambda: mine + other,
            lambda: other + mine,
            lambda: flow.cat([mine, other]),
            lambda: real.cat([other, mine]),
            lambda: flow.nn.Linear(2, 2)(other),
            lambda: real.nn.Linear(2, 2)(mine),
            lambda: flow.softmax(other, 0),
            lambda: real.softmax(mine, 0),
        ):
            with raises(TypeError, "PyTorch"):
                mix()
        """,
    )


def test_safetensors_serves_each_engine_in_turn(with_torch):
    check(
        with_torch,
        """
        def round_trip():
            import torch
            from safetensors.torch import load_file, save_file
            save_file({"x": torch.ones(2)}, "file")
            assert type(load_file("file")["x"]) is torch.Tensor

        for switch in (mock_torch.enable, mock_torch.disable) * 2:
            switch()
            round_trip()
        """,
    )


def test_installed_torch_is_not_loaded_until_the_hook_is_off(with_torch):
    check(
        with_torch,
        """
        with mock_torch.enable():
            import torch
            assert torch is flow
        import torch
        assert torch is not flow and torch.ones(1).item() == 1
        """,
    )


def test_extra_dict(without_torch):
    without_torch.write("new/__init__.py", "")
    without_torch.write("new/part.py", "")
    without_torch.write("old.py", "")
    check(
        without_torch,
        """
        import old as original
        with mock_torch.enable():
            with mock_torch.enable(extra_dict={"old": "new", "gone": "absent", "arrays": "numpy"}):
                import old.part, new.part
                assert old is new and sys.modules["old.part"] is new.part
                assert importlib.metadata.version("arrays") == importlib.metadata.version("numpy")
                with raises(ModuleNotFoundError, "absent"):
                    import gone
            assert importlib.import_module("old") is original and "old.part" not in sys.modules
        """,
    )


@pytest.mark.parametrize(
    ("extra", "error"),
    [
        (["old"], TypeError),
        ({"old": 1}, TypeError),
        ({"a b": "c"}, ValueError),
        ({"a": "b", "b": "a"}, ValueError),
        ({"torch": "numpy"}, ValueError),
        ({"flowcompat": "numpy"}, ValueError),
    ],
)
def test_bad_extra_dict_changes_nothing(extra, error):
    with pytest.raises(error, match="extra_dict"):
        mock_torch.enable(extra_dict=extra)
    assert not mock_torch.is_enabled()


def test_children_inherit_the_hook_only_while_it_is_on(without_torch):
    printed = check(
        without_torch,
        """
        import multiprocessing

        def report():
            print(getattr(importlib.util.find_spec("torch"), "origin", None) == flow.__file__, flush=True)

        def start(method):
            child = multiprocessing.get_context(method).Process(target=report)
            child.start()
            child.join()

        if __name__ == "__main__":
            with mock_torch.enable():
                start("spawn")
                start("forkserver")
            start("forkserver")
        """,
    )
    assert printed.split() == ["True", "True", "False"]
