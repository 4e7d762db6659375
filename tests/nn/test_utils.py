"""nn.utils, nn.grad and nn.attention."""

import copy
import importlib
import pickle

import pytest

import flowcompat
from tests.nn.scenarios import each_like_torch, evaluate, failure, like_torch


def run(flow, source, **names):
    """Evaluate with the names of nn.utils and its submodules at hand."""
    importlib.import_module(f"{flow.__name__}.nn.utils.prune")
    utils = flow.nn.utils
    modules = {name: getattr(utils, name) for name in ("parametrize", "parametrizations", "stateless", "prune")}
    return evaluate(flow, source, **{**vars(utils), **vars(utils.rnn), **modules, **names})


def train_twice(flow, layer, input):
    for _ in range(2):
        output = layer(input) + layer(input)
        (output * flow.rand(output.shape)).sum().backward()
        yield output, layer, [parameter.grad for parameter in layer.parameters()]


@each_like_torch(
    "clip_grad_norm_(m.parameters(), 0.5)",
    "clip_grad_norm_(m.parameters(), 100)",
    "clip_grad_norm_(m.weight, 0.5, 'inf')",
    "clip_grad_norm_(m.parameters(), 0.5, 1, True)",
    "clip_grad_norm_([], 1)",
    "clip_grad_value_(m.parameters(), 0.3)",
    "clip_grads_with_norm_(m.parameters(), 1, flow.tensor(float('nan')))",
    "get_total_norm(m.parameters(), 3)",
    "parameters_to_vector(m.parameters())",
    "vector_to_parameters(r(8), m.parameters())",
    "skip_init(Linear, 2, 3).weight.shape",
    "stateless.functional_call(m, {'bias': r(2)}, r(3))",
    "convert_conv2d_weight_memory_format(Conv2d(2, 3, 2), flow.channels_last).weight.stride()",
    "nn.grad.conv1d_input((2, 4, 6), r(2, 2, 3), r(2, 2, 2), 2, groups=2)",
    "nn.grad.conv2d_weight(r(2, 3, 4, 4), (2, 3, 3, 3), r(2, 2, 4, 4), padding=1)",
    "pad_sequence([r(2, 3), r(4, 3), r(0, 3)], padding_value=2)",
    "pad_sequence((r(2).long(), r(3).long()), True, -1, 'left')",
    "unpad_sequence(r(2, 3, 2), flow.tensor([3, 1]), True)",
    "pack_padded_sequence(r(5, 3, 2), [4, 2, 2]).double()",
    "pack_padded_sequence(r(3, 4), flow.tensor([2, 4, 2]), True, False)",
    "pad_packed_sequence(pack_sequence([r(1, 2), r(3, 2), r(2, 2)], False), True, 7, 5)",
    "unpack_sequence(pack_sequence([r(3), r(1)]))",
)
def test_function(flow, source):
    layer = flow.nn.Linear(3, 2)
    layer(flow.randn(4, 3)).square().sum().backward()
    yield run(flow, source, m=layer), layer, layer.weight.grad, layer.bias.grad, flow.rand(1)


@like_torch
def test_packing_is_differentiable(flow):
    rows = [flow.randn(length, 2, requires_grad=True) for length in (2, 3, 1)]
    padded, _ = run(flow, "pad_packed_sequence(pack_sequence(rows, False))", rows=rows)
    (padded * flow.rand(padded.shape)).sum().backward()
    yield [row.grad for row in rows]


@each_like_torch(
    "pack_padded_sequence(r(3, 2), [1, 3])",
    "pack_padded_sequence(r(3, 2), [3, 0])",
    "pack_padded_sequence(r(3, 2), [3])",
    "pad_packed_sequence(pack_sequence([r(3)]), total_length=2)",
    "pad_sequence([])",
    "pad_sequence([r(1)], padding_side='top')",
    "pad_sequence([r(1, 2), r(1, 3)])",
    "get_total_norm(r(1) / 0, error_if_nonfinite=True)",
    "skip_init(ReLU)",
    "fuse_conv_bn_eval(Conv1d(1, 1, 1), BatchNorm1d(1))",
    "weight_norm(weight_norm(m))",
    "remove_weight_norm(m)",
    "spectral_norm(m, n_power_iterations=0)",
    "remove_spectral_norm(m)",
    "parametrize.register_parametrization(m, 'x', Tanh())",
    "parametrize.register_parametrization(m, 'weight', Flatten(0))",
    "parametrize.remove_parametrizations(m, 'weight')",
    "parametrize.remove_parametrizations(parametrizations.weight_norm(m), 'weight', False)",
    "setattr(parametrize.register_parametrization(m, 'bias', Tanh()), 'bias', r(2))",
    "parametrizations.orthogonal(m, 'bias')",
    "parametrizations.orthogonal(m, orthogonal_map='x')",
    "prune.l1_unstructured(m, 'weight', 1.5)",
    "prune.l1_unstructured(m, 'weight', 7)",
    "prune.l1_unstructured(m, 'weight', 'x')",
    "prune.random_structured(m, 'bias', 1, 0)",
    "prune.ln_structured(m, 'weight', 1, 2, 5)",
    "prune.remove(m, 'weight')",
    "prune.global_unstructured([(m, 'weight')], prune.RandomStructured, amount=1)",
    "stateless.functional_call(m, {'bias': r(2)}, r(3), strict=True)",
    "stateless.functional_call(m, {'bias': 1}, r(3))",
    "stateless.functional_call(m, {'bias': r(7)}, r(3))",
    "nn.attention.sdpa_kernel('math').__enter__()",
)
def test_bad_use(flow, source):
    layer = flow.nn.Linear(3, 2)
    yield failure(run, flow, source, m=layer), sorted(layer.state_dict())


@each_like_torch(
    ("Conv1d(3, 3, 2)", "fuse_conv_bn_eval(m, bn)"),
    ("ConvTranspose1d(3, 3, 2, bias=False)", "fuse_conv_bn_eval(m, bn, True)"),
    ("Linear(4, 3)", "fuse_linear_bn_eval(m, bn)"),
)
def test_fusion(flow, row):
    norm = flow.nn.BatchNorm1d(3)
    norm(flow.randn(5, 3))
    flow.nn.init.normal_(norm.weight)
    layer = evaluate(flow, row[0]).eval()
    yield run(flow, row[1], m=layer, bn=norm.eval()), layer


UNPARAMETRIZE = "parametrize.remove_parametrizations(m, 'weight')"


@each_like_torch(
    *[(f"weight_norm(Conv1d(4, 3, 2), dim={dim})", "remove_weight_norm(m)") for dim in (0, 2, None)],
    ("weight_norm(Linear(4, 3), 'bias')", "remove_weight_norm(m, 'bias')"),
    ("spectral_norm(Linear(4, 3))", "remove_spectral_norm(m)"),
    ("spectral_norm(ConvTranspose1d(4, 3, 2), n_power_iterations=2)", "remove_spectral_norm(m)"),
    ("parametrizations.weight_norm(Conv1d(4, 3, 2), dim=2)", UNPARAMETRIZE),
    ("parametrizations.spectral_norm(ConvTranspose1d(4, 3, 2))", UNPARAMETRIZE),
    ("parametrizations.spectral_norm(LayerNorm(4))", UNPARAMETRIZE),
    ("parametrizations.spectral_norm(parametrizations.weight_norm(Linear(4, 3)))", UNPARAMETRIZE),
    *[(f"parametrizations.orthogonal(Linear(4, {size}))", UNPARAMETRIZE) for size in (3, 4, 6)],
    ("parametrizations.orthogonal(Linear(4, 3), 'weight', 'cayley')", UNPARAMETRIZE),
    ("parametrizations.orthogonal(Linear(4, 4), 'weight', 'householder', use_trivialization=False)", UNPARAMETRIZE),
    ("parametrizations.orthogonal(Linear(4, 4), use_trivialization=False)", UNPARAMETRIZE),
    (
        "parametrize.register_parametrization(Linear(4, 3), 'weight', Tanh())",
        "parametrize.remove_parametrizations(m, 'weight', False)",
    ),
    *[
        (source.replace("@", "Linear(4, 5), 'weight'"), "prune.remove(m, 'weight')")
        for source in (
            "prune.identity(@)",
            "prune.random_unstructured(@, 0.3)",
            "prune.l1_unstructured(@, 4, r(5, 4))",
            "prune.random_structured(@, 2, 0)",
            "prune.ln_structured(@, 0.5, 1, -1)",
            "prune.custom_from_mask(@, r(5, 4) > 0)",
            "prune.ln_structured(prune.random_structured(@, 1, 1), 'weight', 1, 2, 1)",
            "prune.l1_unstructured(prune.random_unstructured(@, 3), 'weight', 0.5)",
        )
    ],
)
def test_derived_weights(flow, row):
    layer, input = run(flow, row[0]), flow.randn(2, 4, 4)
    yield layer, layer.state_dict()._metadata
    yield from train_twice(flow, layer, input)
    yield layer.eval()(input), repr(layer.load_state_dict(layer.state_dict()))
    yield run(flow, row[1], m=layer), layer(input), len(layer._forward_pre_hooks)


@each_like_torch("weight_norm", "parametrizations.weight_norm")
def test_recurrent_layers_read_derived_weights(flow, wrap):
    layer = run(flow, f"{wrap}(GRU(2, 3), 'weight_hh_l0')")
    layer(flow.randn(4, 2))[0].sum().backward()
    yield [parameter.grad for parameter in layer.parameters()]


@like_torch
def test_parametrize(flow):
    parametrize, calls = flow.nn.utils.parametrize, []

    class Double(flow.nn.Module):
        def forward(self, value):
            calls.append(1)
            return value * 2

        def right_inverse(self, value):
            return value / 2

    layer = flow.nn.BatchNorm1d(2)
    stored = layer.weight
    for name in ("weight", "weight", "running_var"):
        parametrize.register_parametrization(layer, name, Double())
    layer.weight = flow.randn(2)
    yield layer, layer.weight, layer.parametrizations.weight.original is stored, failure(pickle.dumps, layer)
    yield parametrize.type_before_parametrizations(layer).__name__, parametrize.is_parametrized(layer, "bias")
    calls.clear()
    with parametrize.cached():
        yield layer.weight is layer.weight, len(calls)
    yield copy.deepcopy(layer), parametrize.transfer_parametrizations_and_params(layer, flow.nn.BatchNorm1d(2))


def test_removing_a_parametrization_spares_copies():
    layer = run(flowcompat, "parametrizations.weight_norm(Linear(2, 2))")
    twin = run(flowcompat, UNPARAMETRIZE, m=copy.deepcopy(layer))
    assert flowcompat.equal(layer.weight, twin.weight)


@like_torch
def test_weight_norm_loads_hook_style_keys(flow):
    old, new = run(flow, "weight_norm(Linear(2, 3)), parametrizations.weight_norm(Linear(2, 3))")
    yield repr(new.load_state_dict(old.state_dict())), new


@like_torch
def test_spectral_norm_loads_without_the_right_vector(flow):
    saved, layer = run(flow, "spectral_norm(Linear(3, 4)), spectral_norm(Linear(3, 4))")
    input = flow.randn(3)
    saved(input)
    state = {**saved.state_dict(), "weight": saved.weight.detach()}
    del state["weight_v"]
    layer.load_state_dict(state)
    yield layer.eval()(input)


@like_torch
def test_global_pruning(flow):
    model = flow.nn.Sequential(flow.nn.Linear(3, 4), flow.nn.Linear(4, 2))
    for _ in range(2):
        yield run(flow, "prune.is_pruned(m)", m=model)
        targets = [(model[0], "weight"), (model[1], "weight"), (model[1], "bias")]
        run(flow, "prune.global_unstructured(targets, prune.L1Unstructured, amount=0.3)", targets=targets)
        yield model, model[0].weight


@like_torch
def test_functional_call_with_ties_and_buffers(flow):
    nn, call = flow.nn, flow.nn.utils.stateless.functional_call
    model, input = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2)), flow.randn(3, 2)
    model[1].weight = model[0].weight
    given = {"0.weight": flow.randn(2, 2, requires_grad=True), "2.running_mean": flow.zeros(2)}
    yield call(model, given, input), call(model, given, (input,), tie_weights=False), given, model
    yield failure(call, model, {**given, "1.weight": flow.ones(2, 2)}, input)


@like_torch
def test_sdpa_kernel(flow):
    attention, query = flow.nn.attention, flow.randn(1, 2, 3, 4)
    with attention.sdpa_kernel([attention.SDPBackend.MATH, attention.SDPBackend.FLASH_ATTENTION]):
        yield flow.nn.functional.scaled_dot_product_attention(query, query, query)


def test_packing_refuses_lengths_past_the_end():
    with pytest.raises(RuntimeError, match="at most 3"):
        flowcompat.nn.utils.rnn.pack_padded_sequence(flowcompat.ones(3, 1), [4])


def test_distributed_training_is_refused():
    with pytest.raises(NotImplementedError, match="one process"):
        flowcompat.nn.parallel.DistributedDataParallel(flowcompat.nn.ReLU())
