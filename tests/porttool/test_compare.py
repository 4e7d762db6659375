"""`porttool compare`, on a program with faults that only show on flowcompat."""

import sys

import numpy as np
import pytest

from porttool.compare.recording import sketch
from tests.interpreters import Python

PROGRAM = """
import sys
import torch
from torch import nn

fault = sys.argv[1] if torch.__name__ == "flowcompat" else None

class Suspect(nn.Module):
    def forward(self, x):
        if fault == "crash":
            raise RuntimeError("planted")
        if fault == "backward":
            return x + 0.01 * (x - x.detach())
        return x * (1.01 if fault == "forward" else 1.0)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.relu = nn.Linear(8, 8), nn.Linear(8, 2), nn.ReLU(inplace=True)
        self.add_module("<b>", Suspect())

    def forward(self, x):
        x = self.first(x)
        x.data[0, 0] = -1e-9 if fault == "kink" else 1e-9
        x = self.relu(x)
        return self.last(x + getattr(self, "<b>")(x))

print("from the program")
Net()(torch.randn(4, 8)).square().sum().backward()
nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))(torch.randn(4, 8)).square().sum().backward()  # gradients that cancel
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    python = Python(sys.executable, tmp_path_factory.mktemp("compare"))
    python.write("program.py", PROGRAM)
    done = python.call("-m", "porttool", "compare", "program.py", "--record", "torch.npz", "--seed", "3")
    assert done.returncode == 0, done.stderr
    return python.folder


@pytest.fixture
def compare(recorded, torchless_executable):
    return lambda *args: Python(torchless_executable, recorded).call("-m", "porttool", "compare", "program.py", *args)


@pytest.mark.parametrize(
    ("fault", "status", "verdict"),
    [
        ("kink", 0, "No differences."),
        ("backward", 1, "First difference: Net.<b> (Suspect), input gradient [0], call 1: error"),
        ("crash", 1, "failed on flowcompat: RuntimeError: planted"),
    ],
)
def test_against_a_recording(compare, fault, status, verdict):
    done = compare(fault, "--against", "torch.npz")
    assert done.returncode == status, done.stdout + done.stderr
    assert verdict in done.stdout


def test_both_runs_at_once_with_a_page(with_torch):
    with_torch.write("program.py", PROGRAM)
    done = with_torch.call("-m", "porttool", "compare", "program.py", "forward", "--html", "page.html")
    assert done.returncode == 1, done.stderr
    assert "First difference: Net.<b> (Suspect), output, call 1" in done.stdout
    assert "or 0.01 of the largest value" in done.stdout
    assert "from the program" not in done.stdout
    page = (with_torch.folder / "page.html").read_text()
    assert '<circle class="differs"' in page
    assert "Net.&lt;b&gt;" in page
    assert not any(text in page for text in ("<b>", "<script", "http"))


def test_says_why_it_cannot_compare(compare):
    for args, reason in [((), "real PyTorch is not installed"), (("--against", "program.py"), "is damaged")]:
        done = compare(*args)
        assert done.returncode == 2
        assert reason in done.stderr


def test_a_sketch_sees_every_value():
    values = np.zeros(100_000, np.float32)
    summaries = []
    for value in (0, 1, np.nan, np.inf, -np.inf):
        values[77_777] = value
        summary, checksum = sketch(values)
        summaries.append((summary.tobytes(), checksum))
    assert len(set(summaries)) == 5
