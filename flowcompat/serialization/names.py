"""The names that torch's pickles use, and our objects for them, in both directions."""

from __future__ import annotations

import functools
import importlib
import os
import pathlib
from dataclasses import dataclass
from typing import Any

import flowcompat as flow
from flowcompat.serialization import rebuild
from flowcompat.version import TorchVersion

Name = tuple[str, str]  # module, then qualified name


@dataclass(frozen=True)
class StorageKind:
    """A storage class as a file names it, which says only how wide the elements are."""

    name: Name
    dtype_name: str


_STORAGE_DTYPES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
STORAGE_KINDS = {dtype: StorageKind(("torch", f"{word}Storage"), dtype) for word, dtype in _STORAGE_DTYPES.items()}
UNTYPED = StorageKind(("torch.storage", "UntypedStorage"), "uint8")
# Quantized storages are read as integers, so that the refusal can come from the tensor and `inspect` can go on.
_QUANTIZED = {"QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32", "QUInt4x2": "uint8", "QUInt2x4": "uint8"}
STORAGE_NAMES: dict[Name, StorageKind] = {
    UNTYPED.name: UNTYPED,
    ("torch.storage", "_UntypedStorage"): UNTYPED,
    **{
        (module, f"{word}Storage"): STORAGE_KINDS[dtype]
        for word, dtype in (_STORAGE_DTYPES | _QUANTIZED).items()
        for module in ("torch", "torch.cuda")
    },
}

REBUILDERS: dict[Name, Any] = {
    ("torch._utils", "_rebuild_tensor"): rebuild.tensor_v1,
    ("torch._utils", "_rebuild_tensor_v2"): rebuild.tensor_v2,
    ("torch._utils", "_rebuild_tensor_v3"): rebuild.tensor_v3,
    ("torch._utils", "_rebuild_meta_tensor_no_storage"): rebuild.meta_tensor,
    ("torch._utils", "_rebuild_parameter"): rebuild.parameter,
    ("torch._utils", "_rebuild_parameter_with_state"): rebuild.parameter_with_state,
    ("torch._tensor", "_rebuild_from_type_v2"): rebuild.tensor_of_type,
    ("torch._tensor", "_rebuild_from_type"): rebuild.tensor_of_type,
    ("torch.serialization", "_get_layout"): rebuild.layout,
    ("torch.nn.backends.thnn", "_get_thnn_function_backend"): lambda: None,  # on every layer saved before torch 1.3
}
LACKING: dict[Name, Any] = {
    ("torch._utils", "_rebuild_sparse_tensor"): rebuild.lacking("sparse", "their to_dense()"),
    ("torch._utils", "_rebuild_qtensor"): rebuild.lacking("quantized", "their dequantize()"),
    ("torch._utils", "_rebuild_nested_tensor"): rebuild.lacking("nested", "their unbind()"),
    ("torch._utils", "_rebuild_wrapper_subclass"): rebuild.lacking("wrapper-subclass", "plain tensors"),
}
# A concrete path of the other operating system cannot be made here, so it loads as a pure one.
PATHS: dict[Name, type] = {
    (module, name): kind
    for module in ("pathlib", "pathlib._local")
    for name, kind in {
        "PurePosixPath": pathlib.PurePosixPath,
        "PureWindowsPath": pathlib.PureWindowsPath,
        "PosixPath": pathlib.PurePosixPath if os.name == "nt" else pathlib.PosixPath,
        "WindowsPath": pathlib.WindowsPath if os.name == "nt" else pathlib.PureWindowsPath,
    }.items()
}
_REBUILDER_NAMES = {function: name for name, function in reversed(REBUILDERS.items())}
_PUBLIC_HOMES = (
    *("", ".nn.functional", ".nn", ".linalg", ".special", ".fft", ".storage", ".optim", ".optim.lr_scheduler"),
    *(".distributions", ".distributions.transforms", ".utils.data"),
)
_COMPILED_MODULES = {"torch._C": "torch", "torch._C._nn": "torch.nn.functional"}


def is_within(module: str, package: str) -> bool:
    """Whether `module` is `package` or lies under it."""
    return module == package or module.startswith(package + ".")


def our_object(module: str, name: str) -> Any:
    """Return what stands for one of torch's classes, functions or constants, or None."""
    if module == "torch._C" and name == "_VariableFunctionsClass":
        return flow
    if module == "torch._C" and name in ("TensorBase", "_TensorBase"):
        return flow.Tensor
    if (module, name) == ("torch.torch_version", "TorchVersion"):
        return TorchVersion
    home = "flowcompat" + _COMPILED_MODULES.get(module, module).removeprefix("torch")
    # A class is pickled under the file that defines it, and ours may be in another file of the same package.
    while home:
        try:
            return functools.reduce(getattr, name.split("."), importlib.import_module(home))
        except (ImportError, AttributeError):
            home = home.rpartition(".")[0] if home.count(".") > 1 else ""
    return None


def torch_name(value: Any) -> Name | None:
    """Return the name under which torch would find one of our classes, functions or constants, or None."""
    if isinstance(value, StorageKind):
        return value.name
    if isinstance(value, flow.dtype):
        return "torch", value.name
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not isinstance(module, str) or not isinstance(name, str) or not is_within(module, "flowcompat"):
        return None
    if value in _REBUILDER_NAMES:
        return _REBUILDER_NAMES[value]
    mirrored = module.removeprefix("flowcompat")
    for home in _PUBLIC_HOMES if "._" in mirrored else (mirrored,):
        for spelling in (name, value.__name__):
            if our_object("torch" + home, spelling) is value:
                return "torch" + home, spelling
    return None
