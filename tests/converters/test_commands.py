"""porttool inspect, diff and convert."""

import collections
import json
import tracemalloc

import numpy as np
import pytest
import safetensors.torch
import torch
from click.testing import CliRunner

import flowcompat as flow
from porttool.convert import convert
from porttool.diff import diff
from porttool.inspect import inspect
from tests.serialization.files import assert_same, edited


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command, *arguments, status=0):
    result = CliRunner().invoke(command, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def weights():
    embedding = torch.arange(60.0).reshape(10, 6)
    others = {"body.k.weight": torch.arange(12.0).reshape(3, 4).t(), "body.steps": torch.tensor(7)}
    return {"embed.weight": embedding, **others, "body.k.bias": torch.ones(3).bfloat16(), "head.weight": embedding}


class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 3)


def test_inspect_shows_the_tree_and_flags_bad_values():
    state = weights() | {"body.k.bias": torch.tensor([float("nan"), float("inf"), float("nan")]).bfloat16()}
    torch.save({"model": state, "epoch": 3, "\x1b[2J": np.eye(2)}, "a.pt")
    text = run(inspect, "a.pt")
    assert "bfloat16 [3]  6B  !! 2 NaN  !! 1 inf" in text
    assert "tied to model.embed.weight" in text
    assert "\x1b" not in text
    assert "!! 2 NaN" in run(inspect, "a.pt", "--depth", "1")
    summary = run(inspect, "a.pt", "--json")
    assert (summary["tensors"], summary["elements"], summary["entries"]["epoch"]) == (5, 76, {"value": "3"})


def test_unknown_classes_are_inspected_and_converted_without_import(tmp_path):
    model = Detector()
    (tmp_path / "a.pt").write_bytes(edited(model, __name__.encode(), b"no_such_lab"))
    summary = run(inspect, "a.pt", "--json")
    assert (summary["unknown_classes"], list(summary["entries"])) == (
        ["no_such_lab.Detector"],
        list(model.state_dict()),
    )
    run(convert, "a.pt", "b.pt")
    assert_same(torch.load("b.pt"), model.state_dict(), layout=False)


class Settings(dict):
    pass


def test_values_made_of_unknown_parts_do_not_stop_inspect():
    sparse = torch.nn.Parameter(torch.eye(2).to_sparse())
    torch.save(Settings(w=torch.ones(2), sparse=sparse, table=collections.defaultdict(Settings)), "a.pt")
    assert run(inspect, "a.pt", "--json")["entries"]["w"]["shape"] == [2]
    assert "'sparse' is a sparse" in run(convert, "a.pt", "b.safetensors", status=2)


def test_packed_values_are_carried_as_they_are():
    packed = torch.arange(6, dtype=torch.uint8).reshape(2, 3)
    safetensors.torch.save_file({"w": packed.view(torch.float4_e2m1fn_x2)}, "a.safetensors")
    run(convert, "a.safetensors", "b.safetensors", "--dtype", "float16")
    run(diff, "a.safetensors", "b.safetensors")
    assert safetensors.torch.load_file("b.safetensors")["w"].view(torch.uint8).equal(packed)


def test_torch_to_torch_keeps_the_nesting():
    value = {"generator": {"w": torch.ones(2)}, "critics": [torch.ones(1), (torch.ones(3), "note")]}
    torch.save(value, "a.pt")
    run(convert, "a.pt", "b.pt")
    assert_same(torch.load("b.pt"), value)


def test_cycles_and_repeated_parts_are_bounded():
    loop = {"w": torch.ones(1)}
    loop["again"] = loop
    torch.save(loop, "loop.pt")
    assert "<cycle>" in run(inspect, "loop.pt")
    deep = torch.ones(1)
    for _ in range(120):
        deep = [deep]
    torch.save(deep, "deep.pt")
    assert "nests over 100" in run(inspect, "deep.pt", status=2)


@pytest.mark.parametrize(("command", "more"), [(inspect, []), (diff, ["a.bin"]), (convert, ["b.pt"])])
def test_a_bad_file_is_a_message(command, more, tmp_path):
    (tmp_path / "a.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS" in run(command, "a.bin", *more, status=2)


def test_diff():
    common = {"nan": torch.tensor([float("nan")]), "loss": float("nan"), "array": np.arange(3)}
    torch.save(common | {"w": torch.ones(4), "n": torch.tensor(2**60), "s": torch.ones(2), "old": 1, "lr": 0.1}, "a.pt")
    moved = torch.tensor([1, 1, 1.25, 1])
    torch.save(common | {"w": moved, "n": torch.tensor(2**60 + 1), "s": torch.ones(3), "new": 1, "lr": 0.2}, "b.pt")
    assert "No differences" in run(diff, "a.pt", "a.pt")
    result = run(diff, "a.pt", "b.pt", "--json", status=1)
    assert (result["only_in_a"], result["only_in_b"], list(result["changed"])) == (
        ["old"],
        ["new"],
        ["w", "n", "s", "lr"],
    )
    assert "w: 1 of 4 values differ, by up to 0.25" in run(diff, "a.pt", "b.pt", status=1)
    assert "w" not in run(diff, "a.pt", "b.pt", "--atol", "0.3", "--json", status=1)["changed"]


def test_convert_there_and_back_keeps_ties():
    state = weights()
    torch.save(state, "a.pt")
    assert run(convert, "a.pt", "b.safetensors", "--json")["tied"] == {"head.weight": "embed.weight"}
    stored = {key: value for key, value in state.items() if key != "head.weight"}
    assert_same(safetensors.torch.load_file("b.safetensors"), stored, layout=False)
    run(convert, "b.safetensors", "c.pt")
    back = torch.load("c.pt")
    assert_same(back, state, layout=False)
    assert back["head.weight"].data_ptr() == back["embed.weight"].data_ptr()
    run(diff, "a.pt", "b.safetensors")


def test_convert_renames_casts_and_shards(tmp_path):
    torch.save({"epoch": 1, "state_dict": {f"module.{key}": value for key, value in weights().items()}}, "a.ckpt")
    options = ["--strip-prefix", "module.", "--rename", "k=to_k", "--dtype", "fp16", "--max-shard-size", "100B"]
    result = run(convert, "a.ckpt", "out", *options, "--json")
    assert (len(result["files"]), result["left_out"]) == (3, ["epoch"])
    expected = {key.replace(".k.", ".to_k."): t.half() if t.is_floating_point() else t for key, t in weights().items()}
    assert_same(flow.load("out"), expected, layout=False)
    assert "--force" in run(convert, "a.ckpt", "out", status=2)
    run(convert, "a.ckpt", "out", "--force")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model.safetensors"]


def test_torch_to_torch_keeps_the_rest_of_a_training_checkpoint():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    rest = {"optimizer": optimizer.state_dict(), "schedule": schedule.state_dict(), "epoch": 2}
    torch.save({"model": model.state_dict(), **rest}, "a.pt")
    run(convert, "a.pt", "a.pt", "--dtype", "bfloat16", "--force")
    result = torch.load("a.pt")
    assert result.pop("model")["weight"].dtype == torch.bfloat16
    assert_same(result, rest)
    assert "would lose" in run(convert, "a.pt", "a.pt", "--select", "model", "--force", status=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--dtype", "float16"], "'big' has values beyond 65504"),
        (["--dtype", "int8"], "not a floating-point dtype"),
        (["--rename", "big=a"], "would be named 'a'"),
        (["--rename", "bi=x"], "No key has"),
        (["--rename", "big"], "OLD=NEW"),
        (["--strip-prefix", "module."], "No key starts with"),
        (["--max-shard-size", "lots"], "not a size"),
        (["--select", "ema"], "no entry 'ema'"),
    ],
)
def test_a_refused_conversion_writes_nothing(options, message, tmp_path):
    torch.save({"a": torch.ones(2), "big": torch.tensor([1e6])}, "a.pt")
    assert message in run(convert, "a.pt", "b.safetensors", "--max-shard-size", "8", *options, status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["a.pt"]


@pytest.mark.parametrize("arguments", [(inspect,), (diff, "a.pt"), (convert, "b.safetensors"), (convert, "b.pt")])
def test_memory_stays_near_one_tensor(arguments):
    flat = torch.zeros(40, 1 << 17)  # forty views of one storage, half a megabyte each
    torch.save({str(index): row for index, row in enumerate(flat)}, "a.pt")
    tracemalloc.start()
    try:
        run(arguments[0], "a.pt", *arguments[1:])
        assert tracemalloc.get_traced_memory()[1] < flat.nbytes / 4
    finally:
        tracemalloc.stop()
