"""Make checkpoint files with real torch, edit them, and compare what two engines read from them."""

import io
import json
import zipfile
from collections.abc import Mapping

import numpy as np
import safetensors.torch
import torch

import flowcompat as flow


def saved(value, *, legacy=False, protocol=2):
    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_protocol=protocol, _use_new_zipfile_serialization=not legacy)
    return buffer.getvalue()


def load_bytes(data, **options):
    return flow.load(io.BytesIO(data), **options)


def records_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(records, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in records.items():
            archive.writestr(zipfile.ZipInfo(name), data, compression)
    return buffer.getvalue()


def with_pickle(pickled):
    return zipped({"archive/data.pkl": pickled})


def edited(value, old, new):
    records = records_of(saved(value))
    assert old in records["archive/data.pkl"]
    return zipped(records | {"archive/data.pkl": records["archive/data.pkl"].replace(old, new)})


def write_shards(folder, state, shard="model-{:05}-of-00002.safetensors", index="model.safetensors.index.json"):
    places = {}
    for number in (1, 2):
        name, part = shard.format(number), dict(list(state.items())[number - 1 :: 2])
        (folder / name).write_bytes(safetensors.torch.save(part) if "safetensors" in name else saved(part))
        places |= dict.fromkeys(part, name)
    (folder / index).write_text(json.dumps({"weight_map": places}))


def raw(tensor):
    """The bytes of a tensor of either engine, in row-major order."""
    engine = torch if isinstance(tensor, torch.Tensor) else flow
    dense = engine.empty(tuple(tensor.shape), dtype=tensor.dtype).copy_(tensor.detach())
    return (
        bytes(dense.untyped_storage().tolist())
        if dense.numel() < 64
        else dense.reshape(-1).view(engine.uint8).numpy().tobytes()
    )


def assert_same(first, second, *, layout=True):
    if isinstance(first, (torch.Tensor, flow.Tensor)):
        facts = [(type(t).__name__, str(t.dtype), tuple(t.shape), t.requires_grad, raw(t)) for t in (first, second)]
        assert facts[0] == facts[1]
        if layout:
            assert (first.stride(), first.storage_offset()) == (second.stride(), second.storage_offset())
    elif isinstance(first, Mapping):
        assert set(first) == set(second)
        if layout:
            assert (type(first), list(first)) == (type(second), list(second))
        for key in first:
            assert_same(first[key], second[key], layout=layout)
    elif isinstance(first, (list, tuple)):
        assert (type(first).__name__, len(first)) == (type(second).__name__, len(second))
        for ours, theirs in zip(first, second):
            assert_same(ours, theirs, layout=layout)
    elif isinstance(first, (np.ndarray, np.generic)):
        assert (type(first), first.dtype, first.flags.f_contiguous) == (
            type(second),
            second.dtype,
            second.flags.f_contiguous,
        )
        np.testing.assert_array_equal(first, second)
    elif type(first).__module__.startswith(("torch", "flowcompat")):
        assert str(first) == str(second)
    else:
        assert (type(first), first) == (type(second), second)
