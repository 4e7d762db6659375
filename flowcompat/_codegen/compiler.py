"""Turns routines into machine code in this process, through a cache on disk."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import tempfile
import threading
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import platformdirs

from flowcompat._codegen.ir import Routine
from flowcompat._codegen.target import host

_lock = threading.RLock()
_addresses: dict[str, int] = {}

if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM halfway through a call
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _new_machine() -> Any:
    machine = host()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(cpu=machine.cpu, features=machine.features, opt=2, jit=True)


_machine = functools.cache(_new_machine)


@functools.cache
def _engine() -> Any:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine())
    # Never freed: ops may run from `atexit` and `__del__`, and workers may still spin while Python shuts down.
    engine._dispose = lambda: None
    return engine


def compile_object(text: str) -> bytes:
    """Object code for LLVM text. The kernels say how to unroll and vectorise, so LLVM only tidies and schedules."""
    machine, module = _machine(), llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def cache_folder() -> Path:
    return Path(os.environ.get("FLOWCOMPAT_CACHE_DIR") or platformdirs.user_cache_dir("flowcompat"))


def _object_code(routine: Routine) -> bytes:
    """From the cache if it is there and whole. Whatever is wrong with the cache only costs a compile."""
    key = hashlib.sha256(repr((routine.name, llvm.llvm_version_info, host())).encode())
    path = cache_folder() / f"{routine.name.rpartition('_')[0]}-{key.hexdigest()[:32]}.o"

    def seal(code: bytes) -> bytes:
        return hashlib.sha256(key.digest() + code).digest()

    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == seal(stored[32:]):
            return stored[32:]
    code = compile_object(routine.text)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            draft = Path(staging, path.name)
            draft.write_bytes(seal(code) + code)
            draft.replace(path)
    return code


def address_of(routine: Routine) -> int:
    with _lock:
        if routine.name not in _addresses:
            for callee in routine.callees:
                address_of(callee)
            code, engine = _object_code(routine), _engine()
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _addresses[routine.name] = engine.get_function_address(routine.name)
        return _addresses[routine.name]
