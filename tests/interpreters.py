"""Running programs in fresh interpreters: this one's, which has real torch, and one like it without."""

import os
import subprocess
import sys
import sysconfig
import textwrap
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@dataclass
class Python:
    executable: str
    folder: Path

    @property
    def environment(self):
        return {**os.environ, "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))

    def call(self, *args, **options):
        options = {"cwd": self.folder, "env": self.environment, "timeout": 600, **options}
        return subprocess.run([self.executable, *args], capture_output=True, text=True, **options)

    def check(self, source, *args):
        """Run a program that must succeed, and return what it printed."""
        self.write("program.py", source)
        done = self.call(*args, "program.py")
        assert done.returncode == 0, done.stderr
        return done.stdout


@pytest.fixture(scope="session")
def torchless_executable(tmp_path_factory):
    home = tmp_path_factory.mktemp("torchless")
    venv.create(home, symlinks=True)
    paths = sysconfig.get_paths("venv", vars={"base": home, "platbase": home})
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name.partition("-")[0] not in ("torch", "functorch", "torchgen"):
            Path(paths["purelib"], entry.name).symlink_to(entry)
    return str(Path(paths["scripts"], "python"))


@pytest.fixture
def without_torch(torchless_executable, tmp_path):
    return Python(torchless_executable, tmp_path)


@pytest.fixture
def with_torch(tmp_path):
    return Python(sys.executable, tmp_path)
