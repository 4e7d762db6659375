"""What `porttool rewrite` makes of source text."""

import json
from pathlib import Path

import pytest

from porttool.rewrite.porting import port
from porttool.rewrite.project import Surroundings
from porttool.source.documents import SourceError

HOOK = "import mock_torch\nmock_torch.enable()  # libraries that import torch get flowcompat\n"
FLOW = "import flowcompat as flow\n"
PROJECT = Surroundings(own_packages=frozenset({"torch_tools"}), libraries=frozenset({"timm"}))


def ported(source, name="a.py", keep_name=False, reverse=False):
    data = source if isinstance(source, bytes) else source.encode()
    result = port(Path(name), data, PROJECT, keep_name=keep_name, reverse=reverse).data
    return result if isinstance(source, bytes) else result.decode()


# `@` stands for the name of the package in the code, and `&` for its name in an import.
BODIES = [
    "x = @.ones(1).torch + f(torch=@)  # torch.ones\n",
    "import &.nn.functional as F, os\nfrom &.nn import (\n  ReLU,  # torch\n)\n@.e\n",
    "import &.utils.data\n@.utils.data.Dataset\n",
    "def f(torch, y=@.e):\n    return lambda: torch\n",
    "def f():\n    torch = 1\n    def g():\n        global @\n        return @.e\n    return torch\n",
    "y = [torch for torch in @.ones(2)]\n",
    "def f(x):\n    with x as torch:\n        return torch\n@.e\n",
    "def f(x):\n    match x:\n        case {'k': torch}:\n            return torch\n@.e\n",
    "class A:\n    torch = 1\n    def f(self):\n        return @.e\n",
    "def f(x: '@.Tensor', y: Literal['torch.a'], z: Annotated[int, 'torch.a']) -> List['List[\"@.Size\"]']: ...\n",
    "T = Union['@.Tensor', int]\nU: TypeAlias = '@.Size'\ncast('@.Tensor', 'torch.a')\nd['torch.a']\n",
    "print(f'torch.e {@.e:{@.e}}')\n",
    "from importlib import import_module as load\nload('&.nn'), load(f'&.{@.e}'), load('os')\n",
    "import sys\nif '&' in sys.modules: sys.modules['&'] is @\n",
    "try:\n    @.e\nexcept (A) :\n    @ = None\n\f\nx = 1",
    "def f[T](x: T):\n    return @.e\n",
    "x = " + "1 + " * 100 + "@.e\n",
]


@pytest.mark.parametrize("body", BODIES)
def test_ports_and_ports_back(body):
    before = "import torch\n" + body.replace("@", "torch").replace("&", "torch")
    after = FLOW + body.replace("@", "flow").replace("&", "flowcompat")
    kept = "import flowcompat as torch\n" + body.replace("@", "torch").replace("&", "flowcompat")
    assert ported(before) == after
    assert ported(after) == after
    assert ported(before, keep_name=True) == kept
    assert ported(kept, reverse=True) == before
    shadows_torch = "torch = 1" in body or any(use in body for use in ("f(torch,", "for torch", "as torch", ": torch}"))
    assert ported(after, reverse=True) == (after.replace("flowcompat", "torch") if shadows_torch else before)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("import torch.nn\ntorch.e\n", f"import flowcompat.nn\n{FLOW}flow.e\n"),
        ("import torch.nn, os; torch.e\n", "import flowcompat.nn, os, flowcompat as flow; flow.e\n"),
        ("import torch.nn\nflowcompat = torch.e\n", f"import flowcompat.nn as flow\n{FLOW}flowcompat = flow.e\n"),
        ("import torch\nflow = torch.e\n", "import flowcompat as fc\nflow = fc.e\n"),
        ("import torch\nflow = fc = torch.e\n", "import flowcompat\nflow = fc = flowcompat.e\n"),
        ("import torch as th\nfrom torch import *\n", "import flowcompat as th\nfrom flowcompat import *\n"),
        ("import os\n\n# models\nimport timm\n", f"import os\n\n{HOOK}# models\nimport timm\n"),
        ("import os\n\n\ndef f():\n    import timm\n", f"import os\n{HOOK}\n\ndef f():\n    import timm\n"),
        ('"""Doc."""\nfrom safetensors.torch import a\n', f'"""Doc."""\n{HOOK}from safetensors.torch import a\n'),
        ("import torchvision, torch\ntorch.e\n", f"{HOOK}import torchvision, flowcompat as flow\nflow.e\n"),
    ],
)
def test_imports_and_hook(before, after):
    assert ported(before) == after
    assert ported(after) == after
    back = ported(after, reverse=True)
    assert back == before or before.startswith("import torch.nn")
    assert "mock_torch" not in back


@pytest.mark.parametrize(
    "body",
    [
        "",
        "eval('torch.' + name)\ntorch.e\n",
        "globals()[name], torch.e\n",
        "import sys\ngetattr(sys.modules[__name__], name), torch.e\n",
        "__all__ = ['torch']\ntorch.e\n",
        "__all__ = []\n__all__.append('torch')\ntorch.e\n",
        "from helpers import *\ntorch.e\n",
        "print(f'{torch.e=}')\n",
        "class A:\n    torch = torch\n",
        "def f():\n    '''\n    >>> torch.e\n    '''\ntorch.e\n",
        "x = torch.e  # type: torch.Tensor\n",
        "if old:\n    import numpy as torch\ntorch.e\n",
        "flow = fc = flowcompat = torch.e\n",
    ],
)
def test_keeps_the_name_where_renaming_could_show(body):
    assert ported("import torch\n" + body) == "import flowcompat as torch\n" + body


@pytest.mark.parametrize(
    "source",
    [
        "from . import torch\nfrom .torch import a\ntorch.e\n",
        "import torch_tools\nfrom files import load_torch\n",
        "'''import torch'''\n# import torch\nx = 'torch.nn'\n",
        "def import_module(name): ...\nimport_module('torch')\n",
        "if TYPE_CHECKING:\n    import timm\n",
        "import flowcompat as flow\nwith flow.mock_torch.enable():\n    import timm\n",
        "this is not Python, and has nothing to port",
    ],
)
def test_must_not_change(source):
    assert ported(source) == source


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("encoding", "head"), [("utf-8-sig", ""), ("cp1252", "# coding: cp1252\n")])
def test_encoding_and_line_ends(newline, encoding, head):
    def saved(text):
        return (head + text).replace("\n", newline).encode(encoding)

    if (newline, encoding) != ("\r", "cp1252"):  # Python itself reads the declaration up to a line feed
        after = saved(f"import flowcompat.nn\n{FLOW}flow.f('é€')\n")
        assert ported(saved("import torch.nn\ntorch.f('é€')\n")) == after
    assert ported(saved("import torch\ntorch.e\n")) == saved(f"{FLOW}flow.e\n")


def notebook(*cells, **style):
    cells = [{"cell_type": "code", "metadata": {"source": "x"}, "source": cell.splitlines(True)} for cell in cells]
    markdown = {"cell_type": "markdown", "source": ["import torch"]}
    return json.dumps({"cells": [markdown, *cells], "nbformat": 4}, **style)


@pytest.mark.parametrize("style", [{}, {"indent": 1, "ensure_ascii": False}, {"separators": (",", ":")}])
def test_notebook(style):
    cells = [
        "!pip install torch (it's big\nfiles = !ls\n%cd é",
        "%%sh\necho torch",
        "",
        "%%capture out\n%timeit -n 3 @.ones(1)\ny = %time @.e\nz = (1\n% @.e)\ns = '''\n%s torch.e'''",
        "half a cell (",
    ]
    before = notebook("import torch", *(cell.replace("@", "torch") for cell in cells), **style)
    after = notebook(FLOW.strip(), *(cell.replace("@", "flow") for cell in cells), **style)
    assert ported(before, "a.ipynb") == after
    assert ported(after, "a.ipynb", reverse=True) == before


@pytest.mark.parametrize("magic", ["!echo {torch.e}", "torch.ones?", "%pdoc torch.ones"])
def test_a_magic_that_uses_the_name_keeps_it(magic):
    after = notebook("import flowcompat as torch", "torch.e", magic)
    assert ported(notebook("import torch", "torch.e", magic), "a.ipynb") == after


@pytest.mark.parametrize(
    ("name", "data", "place"),
    [
        ("a.py", b"import torch\n\nx = 'open\n", ":3: "),
        ("a.py", b"import torch\n\n\n# \xe9\n", ":4: "),
        ("a.ipynb", notebook("import torch\nx = = 1").encode(), ":cell 2:2: "),
        ("a.ipynb", b'{\n"torch"', ":2: "),
        ("a.ipynb", b'["torch"]', ": "),
    ],
)
def test_says_where_it_cannot_parse(name, data, place):
    with pytest.raises(SourceError, match=f"^{place}cannot parse"):
        ported(data, name)
