"""`porttool shim`, in a virtual environment of its own that borrows our dependencies."""

import venv
from pathlib import Path

import pytest

from tests.interpreters import Python

WHERE = "import sysconfig; print(sysconfig.get_path('purelib'))"


@pytest.fixture
def python(without_torch, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    python = Python(str(tmp_path / "env" / Path(without_torch.executable).parent.name / "python"), tmp_path)
    (site(python) / "borrowed.pth").write_text(str(site(without_torch)))
    return python


def site(python):
    return Path(python.call("-c", WHERE).stdout.strip())


def shim(python, verb):
    return python.call("-m", "porttool", "shim", verb)


def test_install_use_and_uninstall(python):
    before = set(site(python).rglob("*"))
    assert [shim(python, verb).returncode for verb in ("status", "install", "install", "status")] == [1, 0, 0, 0]
    python.check("""
        from importlib import metadata
        version = metadata.version("torch")
        from torch.nn import Linear
        import flowcompat, torch
        assert torch is flowcompat and Linear is flowcompat.nn.Linear and torch.__version__ == version
    """)
    assert shim(python, "uninstall").returncode == 0
    assert set(site(python).rglob("*")) == before


def test_leaves_real_torch_alone(python):
    real = site(python) / "torch" / "__init__.py"
    real.parent.mkdir()
    real.write_text("real = True\n")
    done = shim(python, "install")
    assert done.returncode == 1
    assert "real PyTorch is installed" in done.stderr
    shim(python, "uninstall")
    assert real.read_text() == "real = True\n"
