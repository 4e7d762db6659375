"""Saving and loading state."""

import copy

import pytest
import torch

import flowcompat
from tests.nn.scenarios import each_like_torch, evaluate, failure, like_torch
from tests.parity import assert_same


def small_model(flow, **options):
    return flow.nn.Sequential(flow.nn.Linear(2, 3, **options), flow.nn.BatchNorm1d(3, **options))


@like_torch
def test_state_dict(flow):
    model = small_model(flow)
    state = model.state_dict(prefix="module.")
    yield state, state._metadata, model.state_dict(keep_vars=True), model.state_dict(destination={"x": 1})
    flow.nn.modules.utils.consume_prefix_in_state_dict_if_present(state, "module.")
    yield state, state._metadata
    state["0.bias"].zero_()
    yield model


@each_like_torch(False, True)
def test_load(flow, assign):
    model, state = small_model(flow), small_model(flow).double().state_dict()
    weight = model[0].weight
    model[0].bias.requires_grad_(False)
    yield repr(model.load_state_dict(state, assign=assign)), model, model.parameters(), model[0].weight is weight
    yield model[0].weight.data_ptr() == state["0.weight"].data_ptr()


@like_torch
def test_assign_fills_a_meta_model(flow):
    model, state = small_model(flow, device="meta"), dict(small_model(flow).state_dict())
    del state["1.num_batches_tracked"]
    model.load_state_dict(state, assign=True)
    yield model


@like_torch
def test_incompatible_keys(flow):
    model = small_model(flow)
    state = model.state_dict()
    del state["0.bias"], state["1.num_batches_tracked"]
    state.update(dict.fromkeys(["extra", "0", "0.extra", "0.weight.x", "10.weight", "0._extra_state"], flow.ones(1)))
    yield [sorted(keys) for keys in model.load_state_dict(state, strict=False)], failure(model.load_state_dict, state)
    for wrong in (flow.ones(4), 1.0):
        yield failure(model.load_state_dict, {"0.bias": wrong}, strict=False)


@like_torch
def test_extra_state_and_hooks(flow):
    class Counter(flow.nn.Module):
        count = 1

        def get_extra_state(self):
            return {"count": self.count}

        def set_extra_state(self, state):
            self.count = state["count"] + 1

    def rename(old, new):
        return lambda module, state, prefix, *_: state.update({prefix + new: state.pop(prefix + old)})

    model, seen = flow.nn.Sequential(Counter(), flow.nn.Linear(1, 1)), []
    model[1].register_state_dict_pre_hook(lambda module, *args: seen.append(args))
    model[1].register_state_dict_post_hook(rename("bias", "shift"))
    model[1].register_load_state_dict_pre_hook(rename("shift", "bias"))
    model[1].register_load_state_dict_pre_hook(lambda module, *_: seen.append(module is twin[1]))
    model.register_load_state_dict_post_hook(lambda module, keys: keys.unexpected_keys.clear())
    twin = copy.deepcopy(model)
    twin.load_state_dict({**model.state_dict(), "ignored": 1})
    yield twin.state_dict(), seen
    model._register_state_dict_hook(lambda module, state, *_: {"size": len(state)})
    yield model.state_dict()
    model.register_state_dict_post_hook(lambda *_: 1)
    yield failure(model.state_dict)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "source",
    [
        "LSTM(4, 3, 2)",
        "TransformerEncoder(TransformerEncoderLayer(4, 2, 8), 1)",
        "Sequential(Conv1d(2, 2, 1), BatchNorm1d(2), AvgPool1d(2), ZeroPad1d(1), Upsample(scale_factor=2))",
        "nn.utils.spectral_norm(Linear(4, 2))",
        "nn.utils.weight_norm(Linear(4, 2))",
        "DataParallel(Linear(4, 2))",
    ],
)
def test_whole_modules_travel_between_engines(source, tmp_path):
    path, model, input = tmp_path / "model.pt", evaluate(torch, source).eval(), torch.randn(3, 2, 4)
    torch.save((model, input), path)
    ours, our_input = flowcompat.load(path, weights_only=False)
    flowcompat.save(ours, path)
    assert_same(ours(our_input)[0], model(input)[0])
    assert torch.equal(torch.load(path, weights_only=False)(input)[0], model(input)[0])


def test_error_names_the_keys():
    state = {"0.weight": flowcompat.ones(5, 2), "surplus": flowcompat.ones(1)}
    with pytest.raises(RuntimeError, match=r"^Error\(s\) in loading state_dict for Sequential:\n\t") as caught:
        small_model(flowcompat).load_state_dict(state)
    for words in ('Missing key(s) in state_dict: "0.bias"', '"surplus"', "size mismatch for 0.weight"):
        assert words in str(caught.value)


def test_loading_nothing_warns():
    model = small_model(flowcompat)
    with pytest.warns(UserWarning, match="loaded nothing"):
        model.load_state_dict(model.state_dict(prefix="module."), strict=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("state", [{}, {"0.bias": [1, 2, 3], "other": [1]}])
def test_a_partial_load_is_quiet(state):
    result = small_model(flowcompat).load_state_dict({k: flowcompat.tensor(v) for k, v in state.items()}, strict=False)
    assert "0.weight" in result.missing_keys


def test_copying_into_meta_warns():
    with pytest.warns(UserWarning, match="assign=True"):
        small_model(flowcompat, device="meta").load_state_dict(small_model(flowcompat).state_dict())
