"""Damaged, foreign and unsafe files give our own errors, and nothing else."""

import argparse
import contextlib
import gzip
import io
import json
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import flowcompat as flow
from flowcompat.serialization import CheckpointError, TruncatedError, UnsafeCheckpointError
from flowcompat.serialization.outline import flatten, open_outline
from flowcompat.serialization.stored import LazyTensor
from tests.serialization.files import edited, load_bytes, records_of, saved, with_pickle, write_shards, zipped

STATE = {"weight": torch.arange(500.0).reshape(20, 25), "bias": torch.ones(20)}
ARCHIVE, SAFE = saved(STATE), safetensors.torch.save(STATE)
RECORDS = records_of(ARCHIVE)


def with_header(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape, begin, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


BAD = {
    "empty": (b"", "is empty"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer.*git lfs pull"),
    "page": (b"\xef\xbb\xbf\n<!DOCTYPE html><html>", "web page"),
    "api error": (b'{"error": "Invalid token"}', 'no "weight_map".*Invalid token'),
    "text": (b"Entry not found", "starts with b'Entry not found'"),
    "zeros": (bytes(1000), "nothing but zeros"),
    "gzip": (gzip.compress(ARCHIVE), "gzip"),
    "gguf": (b"GGUF\x03" + bytes(20), "GGUF"),
    "hdf5": (b"\x89HDF\r\n\x1a\n", "HDF5"),
    "onnx": (b"\x08\x08\x12\x07pytorch", "ONNX"),
    "npz": (zipped({"a.npy": b""}), "NumPy"),
    "zipped twice": (zipped({"model.pt": ARCHIVE}), "model.pt.*Unpack"),
    "torchscript": (zipped(RECORDS | {"archive/constants.pkl": b""}), "TorchScript"),
    "plain pickle": (pickle.dumps([1]), "plain pickle"),
    "cut zip": (ARCHIVE[:-30], "cut short"),
    "cut legacy": (saved(STATE, legacy=True)[:-1], "cut short.*storage"),
    "cut legacy pickle": (saved(STATE, legacy=True)[:200], "cut short.*pickle"),
    "cut safetensors": (SAFE[:-1], "cut short.*'weight'"),
    "flipped bit": (ARCHIVE.replace(b"\x00\x00\xc8\x42", b"\x00\x01\xc8\x42"), "'data/0' fails its CRC-32"),
    "lost record": (zipped({k: v for k, v in RECORDS.items() if k != "archive/data/1"}), "'data/1' is missing"),
    "short record": (zipped(RECORDS | {"archive/data/0": bytes(8)}), "holds 8 bytes.*need 2,000"),
    "view outside": (edited(STATE, b"K\x14K\x19", b"K\x15K\x19"), "needs 2,100 bytes of a storage of 2,000"),
    "negative stride": (edited(STATE, b"K\x19K\x01", b"K\x19J\xff\xff\xff\xff"), "strides"),
    "absurd tensor": (with_header({"w": entry([2**25, 2**25], 0, 2**52)}), "cut short"),
    "wrong length": (with_header({"w": entry([3], 0, 8)}, bytes(8)), "needs 12 bytes"),
    "overlap": (with_header({"a": entry([2], 0, 8), "b": entry([2], 0, 8)}, bytes(8)), "does not start where"),
    "unknown dtype": (with_header({"w": entry([1], 0, 1, "F6_E2M3")}, bytes(1)), "F6_E2M3"),
    "deep json": (with_header(b'{"a":' + b"[" * 100_000), "not valid JSON"),
    "deep tuples": (with_pickle(b"})" + b"\x85" * 100_000 + b"Ns."), "nest over 100"),
    "doubling tuples": (with_pickle(b"})" + b"2\x86" * 90 + b"Ns."), "items"),
    "huge bytearray": (with_pickle(b"cbuiltins\nbytearray\nJ\xff\xff\xff\x7f\x85R."), "damaged"),
    "huge bytes": (with_pickle(b"\x96" + (2**50).to_bytes(8, "little") + b"."), "damaged"),
    "endless set": (with_pickle(b"cbuiltins\nset\ncbuiltins\nrange\nJ\xff\xff\xff\x7f\x85R\x85R."), "passes a range"),
    "patched class": (with_pickle(b"ctorch.nn.modules.linear\nLinear\nN}Vforward\nNs\x86b."), "set attributes"),
    "shadowed method": (with_pickle(b"ccollections\nOrderedDict\n)R}Vitems\nNsb."), "replace 'items'"),
    "layer constructor": (with_pickle(b"ctorch.nn.modules.linear\nLinear\nK\x02K\x02\x86R."), "not allowed"),
    "array of pointers": (edited(np.arange(3), b"i8", b"O8"), "raw bytes"),
    "sparse": (saved(torch.eye(2).to_sparse()), "sparse.*flowcompat lacks"),
}


@pytest.mark.parametrize("name", BAD)
def test_error_names_the_file_and_the_cause(name, tmp_path):
    data, cause = BAD[name]
    path = tmp_path / "model.bin"
    path.write_bytes(data)
    with pytest.raises(CheckpointError, match=cause) as raised:
        flow.load(path)
    assert str(path) in str(raised.value)


def test_errors_keep_their_cause_and_torchs_types():
    with pytest.raises(TruncatedError) as raised:
        load_bytes(ARCHIVE[:100])
    assert isinstance(raised.value.__cause__, zipfile.BadZipFile)
    assert all(isinstance(raised.value, kind) for kind in (RuntimeError, EOFError, pickle.UnpicklingError))


def test_file_object_left_at_its_end():
    buffer = io.BytesIO()
    flow.save(1, buffer)
    with pytest.raises(EOFError, match=r"seek\(0\)"):
        flow.load(buffer)


def test_faults_of_folders(tmp_path):
    with pytest.raises(FileNotFoundError, match="no weights"):
        flow.load(tmp_path)
    write_shards(tmp_path, STATE)
    second = tmp_path / "model-00002-of-00002.safetensors"
    second.write_bytes(safetensors.torch.save({"other": torch.ones(1)}))
    with pytest.raises(CheckpointError, match=f"{second.name}.*does not contain.*'bias'"):
        flow.load(tmp_path)
    second.write_bytes(BAD["pointer"][0])
    with pytest.raises(CheckpointError, match=f"{second.name}.*LFS"):
        flow.load(tmp_path)
    second.unlink()
    with pytest.raises(FileNotFoundError, match=f"{second.name}.*missing"):
        flow.load(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../elsewhere.bin"}}')
    with pytest.raises(CheckpointError, match="outside its folder"):
        flow.load(tmp_path)


def test_folder_of_several_checkpoints_is_not_guessed_at(tmp_path):
    for name in ("best.pt", "last.pt"):
        (tmp_path / name).write_bytes(ARCHIVE)
    with pytest.raises(CheckpointError, match=r"best\.pt, last\.pt"):
        flow.load(tmp_path)


class Printer:
    def __reduce__(self):
        return print, ("it ran",)


class Config:
    def __init__(self):
        self.width = flow.ones(1)


class Tagged(flow.Tensor):
    pass


@pytest.mark.parametrize("legacy", [False, True])
def test_code_runs_only_when_asked(legacy, capsys):
    data = saved([Printer(), len], legacy=legacy)
    with pytest.raises(
        UnsafeCheckpointError, match=r"builtins.print, builtins.len.*add_safe_globals.*weights_only=False"
    ):
        load_bytes(data)
    assert flow.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data)) == ["builtins.print", "builtins.len"]
    with open_outline(io.BytesIO(data)) as outline:
        assert outline.unknown == ["builtins.print", "builtins.len"]
    assert capsys.readouterr().out == ""
    load_bytes(data, weights_only=False)
    assert capsys.readouterr().out == "it ran\n"


@pytest.mark.parametrize(
    "name",
    ["torch\nload", "torch.nn.functional\nflow", "torch.nn.modules.module\nModule.__init__", "builtins\ngetattr"],
)
def test_names_near_the_allowed_ones_are_refused(name):
    with pytest.raises(UnsafeCheckpointError):
        load_bytes(with_pickle(b"\x80\x04c" + name.encode() + b"\n."))


def test_safe_globals():
    buffer = io.BytesIO()
    flow.save([Config(), flow.ones(2).as_subclass(Tagged)], buffer)
    with flow.serialization.safe_globals([Config, Tagged]):
        with flow.serialization.safe_globals([Config]):
            pass
        config, tagged = load_bytes(buffer.getvalue())
    assert (config.width.tolist(), type(tagged)) == ([1], Tagged)
    with pytest.raises(UnsafeCheckpointError, match="Config"):
        load_bytes(buffer.getvalue())
    with flow.serialization.safe_globals([(Config, "lab.Old")]):
        assert isinstance(load_bytes(with_pickle(b"clab\nOld\n)\x81.")), Config)


def test_missing_module_keeps_its_type():
    with pytest.raises(ModuleNotFoundError, match=r"BytesIO.*no_such_lab"):
        load_bytes(with_pickle(b"cno_such_lab\nNet\n)\x81."), weights_only=False)


RICH = {"layer": torch.nn.Linear(2, 2), "array": np.eye(2), "args": argparse.Namespace(a={1}, b=b"x")}
RICH["state"] = {"weight": torch.ones(2, 3).t(), "half": torch.ones(3, dtype=torch.float16)}
RICH_RECORDS = records_of(saved(RICH))
SEEDS = {
    "zip": (saved(RICH), bytes),
    "deflated": (zipped(RICH_RECORDS, zipfile.ZIP_DEFLATED), bytes),
    "pickle": (RICH_RECORDS["archive/data.pkl"], lambda data: zipped(RICH_RECORDS | {"archive/data.pkl": bytes(data)})),
    "legacy": (saved({key: value for key, value in RICH.items() if key != "layer"}, legacy=True), bytes),
    "safetensors": (safetensors.torch.save({"a": torch.ones(2, 3), "b": torch.arange(3)}), bytes),
}


def read_lazily(data):
    with open_outline(io.BytesIO(data)) as outline:
        for leaf in flatten(outline.contents).values():
            if isinstance(leaf, LazyTensor):
                leaf.read()


@pytest.mark.parametrize("name", SEEDS)
@settings(max_examples=120)
@given(random=st.randoms(use_true_random=True))
def test_fuzzed_files_give_only_our_errors(name, random):
    original, package = SEEDS[name]
    data = bytearray(original)
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(data))
        data[at : at + random.choice([1, 1, 1, 4])] = random.choice([random.randbytes(1), b"\xff\xff\xff\x7f", b"9"])
    if random.random() < 0.2:
        del data[random.randrange(len(data)) :]
    tracemalloc.start()
    try:
        for read in (load_bytes, read_lazily):
            with contextlib.suppress(CheckpointError):
                read(package(data))
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()
