"""What can be known of the CUDA path where there is no GPU."""

import re
import subprocess
import sys

import numpy as np
import pytest

import flowcompat as flow
from tests.interpreters import ROOT
from tests.standin import arrays, runtime


def run_pytest(*args):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *args]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)


def test_the_cuda_path_on_the_standin():
    tests = ["tests/cuda/test_devices.py", "tests/cuda/test_differences.py", "tests/operators"]
    done = run_pytest("--device", "standin", "-p", "tests.standin.sample", *tests)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 200


@pytest.mark.skipif(flow.cuda.is_available(), reason="there is a GPU")
def test_asking_for_a_gpu_stops_the_run():
    done = run_pytest("--device", "cuda", "tests/cuda/test_devices.py")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and "CUDA is not available" in done.stderr


@pytest.mark.parametrize(
    "misuse",
    [
        np.asarray,
        np.exp,
        lambda array: array + np.ones(3),
        lambda array: np.ones(3) + array,
        lambda array: array[np.arange(2)],
        lambda array: range(array.argmax()),
        lambda array: array.sum(where=True),
        lambda array: array.argmax(0, None, None, False, None),
        lambda array: array.flags.writeable,
    ],
)
def test_the_standin_refuses(misuse):
    with pytest.raises((TypeError, AttributeError)):
        misuse(arrays.upload(np.ones(3)))


def test_the_standin_differs_as_cupy_does():
    array = arrays.upload(np.arange(3))
    assert type(array.sum()) is type(array[0]) is arrays.ndarray
    assert array[array + 2].tolist() == array.take(array + 2).tolist() == [2, 0, 1]
    with runtime.Device(1), pytest.raises(ValueError, match="another was current"):
        array + 1
