"""A checkpoint that does not fit is explained, and the call that the message ends with works."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import converters
import flowcompat as flow
from flowcompat.serialization.mismatch import group_keys


def network(nn=flow.nn, blocks=2):
    def block():
        attention = nn.ModuleDict({"to_q": nn.Linear(4, 6), "to_out": nn.Sequential(nn.Linear(6, 4))})
        return nn.ModuleDict({"attn": attention, "norm": nn.LayerNorm(4)})

    layers = {"blocks": nn.ModuleList(block() for _ in range(blocks)), "bn": nn.BatchNorm1d(4), "head": nn.Linear(4, 3)}
    return nn.ModuleDict(layers)


def respelled(old, new):
    return lambda state: {key.replace(old, new): value for key, value in state.items()}


def prefixed(prefix):
    return lambda state: {prefix + key: value for key, value in state.items()}


def with_head(change):
    return lambda state: state | {"head.weight": change(state["head.weight"])}


FAULTS = {
    "parallel": (prefixed("module."), 'start with the prefix "module."'),
    "twice wrapped": (prefixed("module._orig_mod."), "torch.compile"),
    "own prefix": (prefixed("net.encoder."), '"net.encoder."'),
    "mid-key": (respelled(".attn.", "._orig_mod.attn."), 'extra segment "_orig_mod."'),
    "unknown segment": (respelled(".attn.", ".attn.inner."), 'extra segment "inner."'),
    "nested": (lambda state: {"epoch": 1, "state_dict": state}, 'nested under "state_dict"'),
    "nested and prefixed": (lambda state: {"run": {"ema": prefixed("model.")(state)}}, 'nested under "ema"'),
    "old attention": (lambda state: respelled("to_out.0", "proj_attn")(respelled("to_q", "query")(state)), "query"),
    "gamma": (respelled("norm.weight", "norm.gamma"), '"gamma" -> "weight"'),
    "guessed": (respelled("head", "classifier"), 'Probably renamed.*"classifier" -> "head"'),
    "index": (respelled("to_out.0", "to_out"), '"to_out" -> "to_out.0"'),
    "transposed": (with_head(lambda weight: weight.t()), "transposed"),
    "pointwise": (with_head(lambda weight: weight[:, :, None, None]), "1x1 convolution"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_suggested_call_loads_every_weight(name):
    spoil, cause = FAULTS[name]
    original, model = network().state_dict(), network()
    state = spoil(original)
    with pytest.raises(RuntimeError, match=cause) as raised:
        model.load_state_dict(state)
    call = str(raised.value).rpartition("To load it: ")[2]
    model = network()
    eval(call, {"model": model, "state_dict": state, "converters": converters})
    assert all(value.equal(original[key]) for key, value in model.state_dict().items())


def test_torchs_wording_comes_first():
    messages = []
    for engine in (torch, flow):
        with pytest.raises(RuntimeError) as raised:
            engine.nn.Linear(2, 3).load_state_dict({"weight": engine.ones(5, 2), "x": engine.ones(1)})
        messages.append(str(raised.value))
    assert messages[1].startswith(messages[0])
    assert "axis 0 is 5 in the checkpoint and 3 in the model" in messages[1]
    assert messages[1].endswith("converters.load_into(model, state_dict, strict=False, skip_mismatched=True)")


def test_hundreds_of_keys_make_a_short_message():
    model = network(blocks=100)
    with pytest.raises(RuntimeError) as raised:
        model.load_state_dict(prefixed("module.")(model.state_dict()))
    assert '"module.blocks.{0..99}.' in str(raised.value)
    assert len(str(raised.value)) < 1500


def test_few_keys_are_listed_in_full():
    assert group_keys(["a.0", "a.1"]) == '"a.0", "a.1"'
    assert group_keys(f"a.{index}.w" for index in range(0, 40, 2)) == '"a.{0,2,4,...,38}.w" (20) (20 keys in all)'


def test_another_models_checkpoint_gets_no_made_up_rules():
    with pytest.raises(RuntimeError, match="another model's") as raised:
        network().load_state_dict(flow.nn.Sequential(*(flow.nn.Conv2d(7, 7, 3) for _ in range(3))).state_dict())
    assert "load_into" not in str(raised.value)


def test_matching_nothing_is_never_silent():
    model = network()
    with pytest.warns(UserWarning, match='prefix "module."'):
        model.load_state_dict(prefixed("module.")(model.state_dict()), strict=False)


NAMES = st.lists(st.sampled_from(["k", "to_k", "0", "module"]), min_size=1, max_size=4).map(".".join)
RULES = st.one_of(
    st.builds(converters.Rename, NAMES, NAMES),
    *(st.builds(kind, NAMES) for kind in (converters.StripPrefix, converters.AddPrefix, converters.DropSegment)),
)


@given(RULES, NAMES, st.sets(NAMES, max_size=6))
def test_a_rule_applied_twice_equals_once(rule, key, wanted):
    once = rule.rename(key, wanted)
    assert rule.rename(once, wanted) == once


def test_renames_match_whole_segments():
    rule = converters.Rename("k", "to_k")
    assert [rule.rename(key) for key in ("a.k.w", "a.to_k.w", "a.mask")] == ["a.to_k.w", "a.to_k.w", "a.mask"]
