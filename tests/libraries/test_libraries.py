"""Each program in programs/ runs unchanged under real torch and, without it, under `porttool run`."""

from pathlib import Path

import numpy as np
import pytest

PROGRAMS = sorted(Path(__file__).with_name("programs").glob("*.py"))


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_program_gives_torchs_results(program, with_torch, without_torch, tmp_path):
    for done in (
        with_torch.call(program, "expected.npz"),
        without_torch.call("-m", "porttool", "run", program, "got.npz"),
    ):
        assert done.returncode == 0, done.stderr
    with np.load(tmp_path / "got.npz") as got, np.load(tmp_path / "expected.npz") as expected:
        assert got.files == expected.files
        for name, want in expected.items():
            limit = 1e-4 * np.abs(want).max(initial=0) if want.dtype.kind == "f" else 0
            np.testing.assert_allclose(got[name], want, rtol=0, atol=limit, err_msg=name, strict=True)
