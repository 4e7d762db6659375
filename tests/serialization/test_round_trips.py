"""Each engine reads what the other writes."""

import argparse
import collections
import datetime
import decimal
import gzip
import io
import os
import pathlib
import pickle
import threading
import types
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import flowcompat as flow
from flowcompat.serialization.outline import open_outline
from tests.serialization.files import assert_same, edited, load_bytes, records_of, saved, write_shards, zipped

CLASSIC = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128".split()  # noqa: SIM905
NEWER = "uint16 uint32 uint64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu".split()  # noqa: SIM905


def of_dtypes(names):
    return {name: torch.tensor([[0.0, 1.5, 2], [7, 64, 100]]).to(getattr(torch, name)) for name in names}


def views():
    base = torch.arange(24.0).reshape(4, 6)
    parts = {"base": base, "window": base[1:3, 2:5], "t": base.t(), "expanded": base[3].expand(2, 6), "one": base[3, 5]}
    return parts | {"none": torch.zeros(3, 0, 2), "last": torch.ones(2, 3, 2, 2).to(memory_format=torch.channels_last)}


def settings():
    return {
        "parameters": [torch.nn.Parameter(torch.ones(2)), torch.nn.Parameter(torch.ones(2), requires_grad=False)],
        "leaf": torch.ones(2, requires_grad=True),
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda", 1), torch.device("cpu"), torch.strided],
        "python": [{"a"}, b"\x00\xff", bytearray(b"ab"), 2**70, 1j, None, "größe", collections.Counter("aab")],
        "state": torch.nn.BatchNorm1d(2).state_dict(),
    }


def resaved(value, **options):
    buffer = io.BytesIO()
    flow.save(value, buffer, **options)
    buffer.seek(0)
    return buffer


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("make", [lambda: of_dtypes(CLASSIC), views, settings])
def test_torch_to_us_and_back(make, legacy):
    value = make()
    ours = load_bytes(saved(value, legacy=legacy))
    assert_same(ours, value)
    assert_same(torch.load(resaved(ours, _use_new_zipfile_serialization=not legacy)), value)


def test_newer_dtypes():
    value = of_dtypes(NEWER)
    ours = load_bytes(saved(value))
    assert_same(ours, value)
    assert_same(torch.load(resaved(ours)), value)


def test_safetensors_dtypes():
    value = of_dtypes([name for name in CLASSIC + NEWER if name != "complex128"])
    value |= {"scalar": torch.tensor(3), "none": torch.zeros(0, 2)}
    assert_same(load_bytes(safetensors.torch.save(value)), value, layout=False)


@pytest.mark.parametrize("legacy", [False, True])
def test_shared_storage_stays_shared(legacy):
    ours = load_bytes(saved(views(), legacy=legacy))
    for loaded in (torch.load(resaved(ours)), ours):
        loaded["base"][3, 5] = -1
        assert loaded["one"].item() == loaded["t"][5, 3].item() == -1


def test_attributes_and_state_dict_metadata_survive():
    tensor, parameter = torch.ones(2), torch.nn.Parameter(torch.ones(2))
    tensor.note, parameter.note = "a", "b"
    state = torch.nn.BatchNorm1d(2).state_dict()
    again = torch.load(resaved(load_bytes(saved([tensor, parameter, state]))))
    assert (again[0].note, again[1].note, again[2]._metadata) == ("a", "b", state._metadata)


def test_meta_conjugate_and_bare_storage():
    z = torch.tensor([1 + 2j, 3 - 1j])
    meta, conjugate, negated, storage = load_bytes(
        saved([torch.empty(2, 3, device="meta").t(), z.conj(), z.clone().conj().imag, z.clone().untyped_storage()])
    )
    assert (conjugate.tolist(), negated.tolist()) == ([1 - 2j, 3 + 1j], [-2, 1])
    assert storage.tolist() == z.untyped_storage().tolist()
    again = torch.load(resaved(meta))
    assert (again.is_meta, again.shape, again.stride()) == (True, (3, 2), (1, 3))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("legacy", [False, True])
def test_ordinary_values_need_no_permission(protocol, legacy):
    record = np.array([(1, [2.0, 3.0])], dtype=[("id", "<i4"), ("box", "<f8", (2,))])
    value = [
        [np.float32(0.5), np.bool_(True), np.str_("é"), np.datetime64("2020-01-02"), np.timedelta64(3, "ms")],
        [np.asfortranarray(np.eye(2, 3)), np.arange(3, dtype=">u2"), np.zeros((0, 2)), np.array(["cat", "héron"])],
        [np.array([1, "a", None], dtype=object), record, np.random.RandomState(0).get_state()],
        [argparse.Namespace(lr=0.1), types.SimpleNamespace(a=1), pathlib.Path("a/b"), pathlib.PureWindowsPath("D:/x")],
        [collections.defaultdict(list, a=[1]), collections.deque([1, 2], 5), frozenset("a"), range(3), slice(2), b""],
        [datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), datetime.timedelta(1), decimal.Decimal("1.5")],
    ]
    assert_same(load_bytes(saved(value, protocol=protocol, legacy=legacy)), value)


def test_version_is_saved_as_text():
    assert load_bytes(saved(torch.__version__)) == str(torch.__version__)
    assert torch.load(resaved(flow.__version__)) == str(flow.__version__)


@pytest.mark.parametrize("weights_only", [True, False])
def test_path_of_another_system(weights_only):
    data = edited(pathlib.PureWindowsPath("D:/runs"), b"PureWindowsPath", b"WindowsPath")
    assert load_bytes(data, weights_only=weights_only).as_posix() == "D:/runs"


MODELS = {
    "convolutional": lambda nn: nn.Sequential(
        nn.Unflatten(1, (1, 3)),
        nn.Conv2d(1, 2, 3, padding=1),
        nn.BatchNorm2d(2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
    ),
    "dense": lambda nn: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU(), nn.Dropout()),
    "transformer": lambda nn: nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True),
    "recurrent": lambda nn: nn.LSTM(4, 3, num_layers=2),
}


def output_of(model, x):
    output = model(x)
    return (output[0] if isinstance(output, tuple) else output).detach().numpy()


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source")
@pytest.mark.parametrize(("legacy", "weights_only"), [(False, True), (True, True), (False, False)])
@pytest.mark.parametrize("name", MODELS)
def test_whole_model_from_torch(name, legacy, weights_only):
    model, x = MODELS[name](torch.nn).eval(), torch.randn(2, 3, 4)
    ours = load_bytes(saved(model, legacy=legacy), weights_only=weights_only)
    assert isinstance(ours, flow.nn.Module)
    np.testing.assert_allclose(output_of(ours, flow.tensor(x.numpy())), output_of(model, x), atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_whole_model_to_torch(name):
    model, x = MODELS[name](flow.nn).eval(), torch.randn(2, 3, 4)
    expected = output_of(model, flow.tensor(x.numpy()))
    theirs = torch.load(resaved(model), weights_only=False)
    assert isinstance(theirs, torch.nn.Module)
    np.testing.assert_allclose(output_of(theirs, x), expected, atol=1e-5)
    np.testing.assert_array_equal(output_of(flow.load(resaved(model)), flow.tensor(x.numpy())), expected)


def test_model_saved_inside_data_parallel():
    model, x = torch.nn.DataParallel(torch.nn.Linear(2, 2)), torch.ones(2)
    np.testing.assert_allclose(output_of(load_bytes(saved(model)), flow.ones(2)), output_of(model, x), atol=1e-6)


def test_optimizer_and_schedule_objects_go_under_torchs_names():
    schedule = flow.optim.lr_scheduler.StepLR(flow.optim.SGD([flow.ones(1, requires_grad=True)]), 2)
    theirs = torch.load(resaved(schedule), weights_only=False)
    assert (type(theirs), type(theirs.optimizer)) == (torch.optim.lr_scheduler.StepLR, torch.optim.SGD)


def train(engine, steps, resume=None, save=None):
    engine.manual_seed(0)
    model = engine.nn.Sequential(engine.nn.Linear(3, 4), engine.nn.BatchNorm1d(4), engine.nn.Dropout(0.3))
    optimizer = engine.optim.AdamW(model.parameters(), lr=0.05)
    parts = {
        "model": model,
        "optimizer": optimizer,
        "schedule": engine.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4]),
    }
    if resume:
        checkpoint = engine.load(resume)
        engine.set_rng_state(checkpoint["rng"])
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
    for _ in range(steps):
        optimizer.zero_grad()
        (model(engine.randn(8, 3)) - engine.rand(8, 4)).square().mean().backward()
        optimizer.step()
        parts["schedule"].step()
    if save:
        engine.save({name: part.state_dict() for name, part in parts.items()} | {"rng": engine.get_rng_state()}, save)
    return model[0].weight.detach().numpy()


@pytest.mark.parametrize(("first", "second"), [(torch, flow), (flow, torch)], ids=["from torch", "to torch"])
def test_training_resumes_on_the_other_engine(first, second, tmp_path):
    train(first, 3, save=tmp_path / "run.pt")
    np.testing.assert_allclose(train(second, 3, resume=tmp_path / "run.pt"), train(torch, 6), atol=1e-5)


def test_rezipped_archives():
    value = views()
    records = records_of(saved(value))
    assert_same(load_bytes(zipped(records, zipfile.ZIP_DEFLATED)), value)
    assert_same(load_bytes(zipped({"__MACOSX/archive/._data.pkl": b"x"} | records)), value)


def test_big_endian_archive():
    value = torch.tensor([1.5 - 2j])
    records = records_of(saved(value))
    swapped = np.frombuffer(records["archive/data/0"], "u4").byteswap().tobytes()
    assert_same(load_bytes(zipped(records | {"archive/data/0": swapped, "archive/byteorder": b"big"})), value)


def test_archive_without_checksums():
    torch.serialization.set_crc32_options(False)
    try:
        data = saved(views())
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(load_bytes(data), views())


def test_checkpoints_one_after_another_in_a_stream():
    stream = io.BytesIO(b"header" + saved(torch.ones(2), legacy=True) + saved(torch.zeros(1), legacy=True) + saved(7))
    stream.seek(6)
    assert [flow.load(stream).tolist(), flow.load(stream).tolist(), flow.load(stream)] == [[1, 1], [0], 7]


def test_compressed_file_object(tmp_path):
    with gzip.open(tmp_path / "a.pt.gz", "wb") as file:
        flow.save(flow.arange(3), file)
    with gzip.open(tmp_path / "a.pt.gz") as file:
        assert flow.load(file).tolist() == [0, 1, 2]


def test_pipe():
    reading, writing = os.pipe()

    def produce():
        with open(writing, "wb", buffering=0) as file:
            flow.save(flow.arange(50_000), file)

    thread = threading.Thread(target=produce)
    thread.start()
    with open(reading, "rb") as file:
        assert flow.load(file)[-1].item() == 49_999
    thread.join()


def test_map_location():
    data = edited({"w": torch.ones(2)}, b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0")
    seen = []
    for where in ("cpu", flow.device("cpu"), {"cuda:0": "cpu"}, lambda storage, tag: seen.append(tag) or storage):
        assert load_bytes(data, map_location=where)["w"].tolist() == [1, 1]
    assert seen == ["cuda:0"]
    assert load_bytes(data, map_location="meta")["w"].is_meta
    assert load_bytes(saved(torch.ones(1)), map_location=lambda storage, tag: None).tolist() == [1]
    with pytest.raises(ZeroDivisionError):
        load_bytes(data, map_location=lambda storage, tag: 1 / 0)
    if not flow.cuda.is_available():
        with pytest.raises(RuntimeError, match=r"on a CUDA device.*map_location='cpu'"):
            load_bytes(data)


@pytest.mark.parametrize("write", [saved, safetensors.torch.save, lambda state: saved(state, legacy=True)])
def test_mmap_never_changes_the_file(write, tmp_path):
    path, state = tmp_path / "a", of_dtypes(["uint8", "float64", "int16"])
    path.write_bytes(write(state))
    mapped = flow.load(path, mmap=True)
    assert_same(mapped, state, layout=False)
    mapped["float64"].zero_()
    assert_same(flow.load(path), state, layout=False)
    flow.save(mapped, path)
    assert_same(mapped, torch.load(path, mmap=True), layout=False)


def test_large_tensor_is_read_and_checked_on_several_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(flow, "get_num_threads", lambda: 3)
    path, value = tmp_path / "a.pt", torch.arange(2_000_003, dtype=torch.int32)
    data = bytearray(saved(value))
    path.write_bytes(data)
    assert_same(flow.load(path), value)
    data[-50_000] ^= 1
    path.write_bytes(data)
    for mmap in (False, True):
        with pytest.raises(RuntimeError, match="checksum"):
            flow.load(path, mmap=mmap)


class SparseFile(io.FileIO):
    """Leaves a hole in place of a large write, which here is always zeros."""

    def write(self, data):
        if len(data) < 1 << 20:
            return super().write(data)
        self.seek(len(data), os.SEEK_CUR)
        return len(data)


def test_past_four_gigabytes(tmp_path):
    size = (1 << 32) + 64
    zeros = flow.from_numpy(np.zeros(size, np.uint8))  # untouched pages take no memory
    with SparseFile(tmp_path / "large.pt", "w") as file:
        flow.save({"zeros": zeros, "after": flow.arange(3)}, file)
    theirs = torch.load(tmp_path / "large.pt", mmap=True)
    assert (theirs["zeros"].shape, theirs["after"].tolist()) == ((size,), [0, 1, 2])
    with open_outline(tmp_path / "large.pt") as outline:  # load's own reader, without a pass over the zeros
        ours = outline.contents
        assert (ours["zeros"].shape, ours["after"].read().tolist()) == ((size,), [0, 1, 2])


@pytest.mark.parametrize(
    ("shard", "index"),
    [
        ("model-{:05}-of-00002.safetensors", "model.safetensors.index.json"),
        ("pytorch_model-{:05}-of-00002.bin", "pytorch_model.bin.index.json"),
        (
            "diffusion_pytorch_model.fp16-{:05}-of-00002.safetensors",
            "diffusion_pytorch_model.safetensors.index.fp16.json",
        ),
    ],
)
def test_shards(shard, index, tmp_path):
    state = of_dtypes(["float32", "int64", "float16"])
    write_shards(tmp_path, state, shard, index)
    (tmp_path / "training_args.bin").write_bytes(saved({}))
    assert_same(flow.load(tmp_path), state, layout=False)
    assert_same(flow.load(tmp_path / index), state, layout=False)
    (tmp_path / index).unlink()
    assert_same(flow.load(tmp_path), state, layout=False)


def test_folder_prefers_full_precision_then_safetensors(tmp_path):
    for number, name in enumerate(["model.fp16.safetensors", "pytorch_model.bin", "model.safetensors"]):
        (tmp_path / name).write_bytes(saved(number))
        assert flow.load(tmp_path) == number


def test_failed_save_keeps_the_previous_file(tmp_path, monkeypatch):
    path = tmp_path / "a.pt"
    flow.save(flow.ones(2), path)
    with pytest.raises((pickle.PicklingError, AttributeError)):
        flow.save([flow.zeros(2), lambda: 0], path)

    def interrupt(storage):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(flow.UntypedStorage, "host_bytes", interrupt)
        flow.save(flow.zeros(2), path)
    assert list(tmp_path.iterdir()) == [path]
    assert torch.load(path).tolist() == [1, 1]


def test_save_keeps_links_and_permissions(tmp_path):
    target, link = tmp_path / "a.pt", tmp_path / "latest.pt"
    target.touch(0o600)
    link.symlink_to(target)
    flow.save(1, link)
    assert (link.is_symlink(), target.stat().st_mode & 0o777, torch.load(target)) == (True, 0o600, 1)
    with pytest.raises(RuntimeError, match="Parent directory"):
        flow.save(1, tmp_path / "absent" / "a.pt")
