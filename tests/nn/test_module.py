"""Module's attributes, traversal, conversion and copying."""

import copy
import gc
import pickle
import weakref

import pytest

import flowcompat
from tests.nn.scenarios import each_like_torch, evaluate, failure, like_torch


def tied_model(flow):
    nn = flow.nn
    model = nn.Module()
    model.scale = nn.Parameter(flow.ones(2))
    model.count = nn.Buffer(flow.zeros((), dtype=flow.int64))
    model.scratch = nn.Buffer(flow.ones(2), persistent=False)
    model.first = nn.Linear(2, 2)
    model.rest = nn.Sequential(nn.BatchNorm1d(2), model.first, nn.Linear(2, 2, bias=False))
    model.rest[2].weight = model.first.weight
    model.add_module("absent", None)
    return model


def names(pairs):
    return [name for name, _ in pairs]


@like_torch
def test_traversal(flow):
    model = tied_model(flow)
    yield model, names(model.named_children()), len(list(model.modules())), model.parameters(), model.buffers(False)
    for options in ({}, {"remove_duplicate": False}, {"prefix": "x"}):
        yield [names(walk(**options)) for walk in (model.named_modules, model.named_parameters, model.named_buffers)]
    yield model.get_submodule("rest.0"), model.get_parameter("rest.1.bias"), model.get_buffer("rest.0.running_var")
    model.set_submodule("rest.0", flow.nn.Tanh(), strict=True)
    model.set_submodule("first.extra", flow.nn.ReLU())
    visited = []
    model.apply(lambda module: visited.append(type(module).__name__))
    yield visited, [module.training for module in model.eval().modules()]
    yield [name in dir(model) for name in ("scale", "count", "first", "training", "forward", "0")]


@like_torch
def test_assignment_moves_names_between_registries(flow):
    module = flow.nn.Module()
    values = [1, flow.nn.Parameter(flow.ones(1)), None, flow.nn.Buffer(flow.ones(1), persistent=False), flow.zeros(1)]
    for index, value in enumerate([*values, flow.nn.ReLU(), None, flow.nn.Parameter(flow.ones(2))]):
        if index == 3:
            del module.x
        module.x = value
        yield (
            module.x is value,
            "x" in vars(module),
            [*map(list, (module._parameters, module._buffers, module._modules))],
        )
        yield list(module.state_dict())


@each_like_torch(
    "setattr(m, 'scale', r(2))",
    "setattr(m, 'first', 3)",
    "setattr(m, 'count', 3)",
    "m.nothing",
    "delattr(m, 'nothing')",
    "m.register_parameter('a.b', None)",
    "m.register_parameter('', None)",
    "m.register_parameter(3, None)",
    "m.register_parameter('x', r(2))",
    "m.register_buffer('scale', None)",
    "m.register_buffer('train', None)",
    "m.add_module('x', 3)",
    "m.get_submodule('scale')",
    "m.get_submodule('rest.9')",
    "m.get_parameter('count')",
    "m.get_buffer('scale')",
    "m.set_submodule('', m)",
    "m.set_submodule('x', m, strict=True)",
    "m.set_submodule('scale', m)",
    "m.train('yes')",
    "m.to(flow.int64)",
    "m.to('meta').to('cpu')",
    "m(1)",
    "m.load_state_dict([])",
    "Module(1)",
    "Module(x=1)",
    "setattr(Module.__new__(Module), 'x', m)",
    "Module.__new__(Module)()",
)
def test_bad_use(flow, source):
    yield failure(evaluate, flow, source, m=tied_model(flow))


@like_torch
def test_reads_follow_direct_writes(flow):
    layer, other = flow.nn.Linear(2, 2), flow.nn.Linear(2, 2)
    yield layer.weight, layer.weight, hasattr(flow.nn.Linear, "weight")
    layer._parameters["weight"] = flow.ones(1)
    yield layer.weight, other.weight
    layer._buffers["weight"] = layer._parameters.pop("weight") * 2
    yield layer.weight
    layer.__dict__["_buffers"] = {}
    yield hasattr(layer, "weight"), "weight" in dir(layer), failure(delattr, layer, "weight")
    layer.weight = 3
    yield layer.weight, copy.copy(other).weight is other.weight


@like_torch
def test_subclasses_keep_control_of_reads(flow):
    class Base(flow.nn.Module):
        def __init__(self):
            super().__init__()
            self._parameters["value"] = flow.nn.Parameter(flow.ones(1))

    class Doubling(Base):
        def __getattr__(self, name):
            return super().__getattr__(name) * 2

    class Constant:
        value = 5

    class Mixed(Base, Constant):
        pass

    for _ in range(2):
        yield Base().value, Doubling().value, Mixed().value, Mixed.value


@like_torch
def test_registration_can_be_bypassed(flow):
    module = flow.nn.Module()
    super(flow.nn.Module, module).__setattr__("teacher", flow.nn.Linear(1, 1))
    yield module, module.teacher


@like_torch
def test_overridden_plumbing_is_called(flow):
    calls = []

    class Traced(flow.nn.Tanh):
        def _call_impl(self, *args):
            calls.append("call")
            return super()._call_impl(*args)

        def register_parameter(self, name, param):
            calls.append(name)
            super().register_parameter(name, param)

    layer = Traced()
    layer.x = flow.nn.Parameter(flow.ones(1))
    yield layer(layer.x), calls


@each_like_torch(
    "m.double()",
    "m.half().float()",
    "m.bfloat16()",
    "m.to(flow.float64)",
    "m.to('cpu', flow.float64, True)",
    "m.to(r(1).double())",
    "m.to(dtype=flow.float16, device='cpu')",
    "m.type(flow.float64)",
    "m.cpu()",
    "m.to('meta')",
    "m.requires_grad_(False)",
)
def test_conversion(flow, source):
    model = tied_model(flow)
    weight = model.first.weight
    weight.grad = flow.ones(2, 2)
    yield evaluate(flow, source, m=model) is model
    yield model, model.scratch, model.first.weight is weight, model.first.weight.grad, model.parameters()


@like_torch
def test_memory_format_and_empty(flow):
    layer = flow.nn.Conv2d(3, 2, 2).to(memory_format=flow.channels_last)
    yield layer, layer.weight.stride()
    layer = flow.nn.Linear(2, 3, device="meta").to_empty(device="cpu")
    layer.reset_parameters()
    yield layer


@each_like_torch("overwrite", "swap")
def test_conversion_switches(flow, kind):
    switch = getattr(flow.__future__, f"set_{kind}_module_params_on_conversion")
    layer = flow.nn.Linear(2, 2)
    bias = layer.bias
    bias.grad = flow.ones(2)
    switch(True)
    try:
        yield layer.double(), layer.bias is bias, layer.bias.grad
        layer.load_state_dict(flow.nn.Linear(2, 2).state_dict(), assign=True)
        yield layer, layer.bias is bias
    finally:
        switch(False)


@like_torch
def test_zero_grad(flow):
    layer = flow.nn.Linear(2, 2)
    layer(flow.ones(2)).sum().backward()
    for set_to_none in (False, True):
        layer.zero_grad(set_to_none)
        yield layer.weight.grad


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_keep_ties_and_share_nothing(duplicate):
    model = tied_model(flowcompat)
    twin = duplicate(model)
    assert twin.rest[1] is twin.first
    assert twin.rest[2].weight is twin.first.weight
    assert flowcompat.equal(twin.first.weight, model.first.weight)
    assert twin.first.weight.data_ptr() != model.first.weight.data_ptr()
    assert "scratch" not in twin.state_dict()


def test_a_model_is_freed_without_the_collector():
    gc.disable()
    try:
        layer = flowcompat.nn.Linear(2, 2)
        layer.register_load_state_dict_pre_hook(print)
        layer(flowcompat.ones(2))
        references = weakref.ref(layer), weakref.ref(layer.weight)
        del layer
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_compile_routes_calls_and_is_not_copied(monkeypatch):
    monkeypatch.setitem(vars(flowcompat), "compile", lambda call, factor: lambda input: call(input) * factor)
    layer = flowcompat.nn.Identity()
    layer.compile(factor=3)
    assert layer(2) == 6
    assert copy.deepcopy(layer)(2) == 2
