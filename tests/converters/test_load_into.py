import pytest
import safetensors.torch
import torch

import converters
import flowcompat as flow
from tests.serialization.files import assert_same


def network(nn=flow.nn, classes=3):
    return nn.ModuleDict({"body": nn.Linear(4, 5), "bn": nn.BatchNorm1d(5), "head": nn.Linear(5, classes)})


def tied(nn=flow.nn):
    model = nn.ModuleDict({"embed": nn.Embedding(5, 3), "head": nn.Linear(3, 5, bias=False)})
    model.head.weight = model.embed.weight
    return model


def values(model):
    return {key: value.tolist() for key, value in model.state_dict().items()}


class Callback:
    """A class that load would refuse."""


def test_certain_rules_apply_by_default(tmp_path):
    theirs, model = network(torch.nn).half(), network()
    state = {f"module.{key}": value for key, value in theirs.state_dict().items() if "tracked" not in key}
    torch.save({"state_dict": state, "callback": Callback()}, tmp_path / "run.ckpt")
    report = converters.load_into(model, tmp_path / "run.ckpt")
    assert values(model) == values(theirs)
    assert report.complete
    assert report.rules == [converters.Select("state_dict"), converters.StripPrefix("module.")]
    assert report.renamed["module.body.bias"] == "body.bias"
    assert report.cast["body.bias"] == (flow.float16, flow.float32)


def test_a_prefix_that_the_model_also_has_is_stripped_once():
    model, source = (flow.nn.ModuleDict({"model": network(), "out": flow.nn.Linear(2, 2)}) for _ in range(2))
    converters.load_into(model, {f"model.{key}": value for key, value in source.state_dict().items()})
    assert values(model) == values(source)


def test_guesses_are_offered_but_not_applied():
    model = network()
    state = {key.replace("head", "fc"): value for key, value in network().state_dict().items()}
    with pytest.raises(converters.MismatchError, match=r'Rename\("fc", "head"\)') as raised:
        converters.load_into(model, state)
    assert raised.value.report.missing == ["head.weight", "head.bias"]
    rules = [finding.rule for finding in converters.suggest_rules(model, state)]
    assert converters.load_into(model, state, rules).complete


def test_two_equally_good_entries_are_not_chosen_between():
    with pytest.raises(converters.MismatchError, match='fit as well: "teacher"'):
        converters.load_into(network(), {"student": network().state_dict(), "teacher": network().state_dict()})


def test_wrong_shapes_are_skipped_only_by_choice():
    model, source = network(), network(classes=7)
    before = values(model)
    with pytest.raises(converters.MismatchError, match="skip_mismatched=True"):
        converters.load_into(model, source.state_dict(), strict=False)
    converters.load_into(model, source.state_dict(), skip_mismatched=True, dry_run=True)
    assert values(model) == before
    report = converters.load_into(model, source.state_dict(), skip_mismatched=True)
    assert report.mismatched == {"head.weight": ((7, 5), (3, 5)), "head.bias": ((7,), (3,))}
    assert values(model) == values(source) | {key: before[key] for key in report.mismatched}


def test_matching_nothing_fails_even_when_not_strict():
    with pytest.raises(converters.MismatchError, match="No key"):
        converters.load_into(network(), {"other": flow.ones(9)}, strict=False)


def test_damage_in_the_last_tensor_leaves_the_model_untouched(tmp_path):
    path, model = tmp_path / "a.pt", network()
    before = values(model)
    torch.save(network(torch.nn).state_dict() | {"head.bias": torch.full((3,), 100.0)}, path)
    path.write_bytes(path.read_bytes().replace(b"\x00\x00\xc8\x42", b"\x00\x01\xc8\x42"))
    with pytest.raises(RuntimeError, match="checksum"):
        converters.load_into(model, path)
    assert values(model) == before


def test_a_failing_hook_is_undone():
    model = network()
    before = values(model)
    model.head.register_load_state_dict_pre_hook(lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        converters.load_into(model, network().state_dict())
    assert values(model) == before


def test_square_weights_make_transposing_an_explicit_choice():
    model, source = (flow.nn.Sequential(flow.nn.Linear(2, 3), flow.nn.Linear(3, 3)) for _ in range(2))
    state = {key: value.t() for key, value in source.state_dict().items()}
    with pytest.raises(converters.MismatchError, match="Square weights"):
        converters.load_into(model, state)
    converters.load_into(model, state, [converters.Transpose("weight"), converters.Transpose("1.weight")] * 2)
    assert values(model) == values(source)
    with pytest.raises(ValueError, match="names no key"):
        converters.load_into(model, state, [converters.Transpose("wieght")])


def test_rules_that_merge_keys_are_refused():
    with pytest.raises(converters.MismatchError, match="both"):
        converters.apply_rules({"a": 1, "b": 2}, [converters.Rename("a", "b")])


def test_tied_weights(tmp_path):
    theirs, model = tied(torch.nn), tied()
    safetensors.torch.save_model(theirs, tmp_path / "model.safetensors")
    assert converters.load_into(model, tmp_path).complete
    assert values(model) == values(theirs)
    with pytest.raises(converters.MismatchError, match="one tensor in the model"):
        converters.load_into(model, {"embed.weight": flow.ones(5, 3), "head.weight": flow.zeros(5, 3)})


def test_meta_model_takes_the_weights_and_stays_tied():
    with flow.device("meta"):
        model = tied()
    source = tied()
    converters.load_into(model, source.state_dict())
    assert model.head.weight is model.embed.weight
    assert_same(model.head.weight, source.head.weight)


def test_whole_model_file_serves_as_weights(tmp_path):
    theirs, model = network(torch.nn), network()
    torch.save(theirs, tmp_path / "whole.pt")
    converters.load_into(model, tmp_path / "whole.pt")
    assert values(model) == values(theirs)
