from tests.interpreters import torchless_executable, with_torch, without_torch  # noqa: F401
