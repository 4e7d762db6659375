"""`porttool rewrite` and `porttool check` on trees of files."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from porttool.__main__ import main

BEFORE, AFTER = "import torch\ntorch.ones(1)\n", "import flowcompat as flow\nflow.ones(1)\n"


@pytest.fixture(autouse=True)
def in_project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def porttool(*args):
    return CliRunner().invoke(main, args, catch_exceptions=False)


def holding(text):
    return {path.as_posix() for path in Path().rglob("*") if path.is_file() and path.read_text() == text}


def test_skips_what_is_not_the_projects():
    ported = ["a.py", "src/b.pyi", "C.PY", "src/gen_keep.py"]
    skipped = ["build/c.py", "src/gen_x.py", "env/lib/d.py", "old/e.py", "../outside/f.py"]
    write(dict.fromkeys(ported + skipped, BEFORE))
    write(
        {
            ".gitignore": "build/\n!\nodd\\\ngen_*\n",
            "src/.gitignore": "!gen_keep.py\n",
            "env/pyvenv.cfg": "",
            ".git/HEAD": "",
        }
    )
    Path("folder_link").symlink_to("../outside")
    Path("file_link.py").symlink_to("../outside/f.py")
    Path("a.py").chmod(0o751)
    assert porttool("rewrite", "src").exit_code == porttool("rewrite", ".", "--exclude", "old").exit_code == 0
    assert holding(AFTER) == set(ported)
    assert Path("a.py").stat().st_mode & 0o777 == 0o751


def test_a_broken_file_does_not_stop_the_others():
    many = [f"m{number}.py" for number in range(20)]
    write({"broken.py": "import torch\ndef f(:\n", **dict.fromkeys(many, BEFORE)})
    result = porttool("rewrite", ".")
    assert (result.exit_code, holding(AFTER)) == (2, set(many))
    assert "broken.py:2: cannot parse" in result.stderr
    assert len(list(Path().iterdir())) == 21


def test_check_diff_and_out_leave_the_source_alone():
    write({"a.py": BEFORE, "data/x.txt": "x", "requirements.txt": "# torch\ntorchvision\ntorch>=2\n"})
    assert porttool("rewrite", "--check", ".").exit_code == 1
    result = porttool("rewrite", "--diff", ".")
    assert result.stdout.startswith("--- a.py\n+++ a.py\n")
    assert "+flow.ones(1)\n" in result.stdout
    assert [line.split(": ")[0] for line in result.stderr.splitlines() if "requires" in line] == ["requirements.txt:3"]
    assert porttool("rewrite", ".", "--out", "new").exit_code == 0
    assert (holding(BEFORE), holding(AFTER), Path("new/data/x.txt").read_text()) == ({"a.py"}, {"new/a.py"}, "x")
    assert porttool("rewrite", "--check", "new").exit_code == 0
    assert porttool("rewrite", "a.py", "--out", "new").exit_code == 2


@pytest.mark.parametrize(
    "user",
    [
        "from common import torch",
        "from .common import (\n    a,\n    torch as t,\n)",
        "from common import *",
        "import common as c\nc.torch.e",
        "patch('common.torch.cuda')",
        "patch.object(common, 'torch')",
    ],
)
def test_a_name_that_another_module_uses_is_kept(user):
    write({"common.py": BEFORE, "other.py": BEFORE, "user.py": user})
    porttool("rewrite", "common.py", "other.py")
    assert Path("common.py").read_text() == "import flowcompat as torch\ntorch.ones(1)\n"
    assert holding(AFTER) == {"other.py"}


def test_ported_code_and_its_library_share_an_engine(with_torch):
    with_torch.write("torchlayers.py", "import torch\nkind = torch.Tensor")
    with_torch.write("app/main.py", "import torch, torchlayers\nassert torchlayers.kind is torch.Tensor")
    result = porttool("rewrite", str(with_torch.folder / "app"))
    assert "mock_torch.enable(), for torchlayers" in result.stderr
    assert with_torch.check("import app.main, torchlayers; print(torchlayers.kind.__module__)").startswith("flowcompat")


LACKING = """\
import torch as th
from torch.nn import Linear, Imagined
import torch.nowhere
def f(x: th.Tensor, y: th.fx.Graph, other):
    th.imagined.more(Imagined())
    Linear(1, 2, colour=3, bias=False)
    x = x.clone()
    x.imagined(), other.imagined()
    th.fx.symbolic_trace(f)
    th.cumsum(x, axis=0, out=x, speed=1)
    th.mine = th.nn.utils.weight_norm
def g(th):
    th.imagined
"""


def test_check_lists_what_is_lacking():
    write({"a.py": LACKING, "fine.py": AFTER})
    result = porttool("check", ".")
    assert result.exit_code == 1
    assert result.stdout.splitlines()[:-1] == [
        "a.py:2:30: torch.nn.Imagined is missing",
        "a.py:3:8: torch.nowhere is missing",
        "a.py:5:5: torch.imagined is missing",
        "a.py:6:18: torch.nn.Linear has no keyword argument 'colour'",
        "a.py:8:7: torch.Tensor.imagined is missing",
        "a.py:9:5: torch.fx.symbolic_trace can be imported, but not used",
        "a.py:10:33: torch.cumsum has no keyword argument 'speed'",
    ]
    assert Path("a.py").read_text() == LACKING
    assert porttool("check", "fine.py").exit_code == 0


def test_check_as_json_places_findings_in_cells():
    cells = [{"cell_type": "code", "source": text} for text in ("import torch", "!ls\n%time torch.imagined()")]
    write({"a.ipynb": json.dumps({"cells": cells}), "broken.py": "torch ("})
    result = porttool("check", "--json", ".")
    report = json.loads(result.stdout)
    place = {"file": "a.ipynb", "cell": 2, "line": 2, "column": 7}
    assert report["findings"] == [{**place, "name": "torch.imagined", "kind": "missing", "keyword": None}]
    assert (result.exit_code, len(report["errors"])) == (2, 1)
