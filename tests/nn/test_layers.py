"""Every layer against torch: seeded values, repr, attributes, state dict, and both passes in both modes."""

import copy
import inspect
import pickle
import re

import pytest
import torch

import flowcompat
from tests.nn.scenarios import each_like_torch, evaluate, expressions, failure
from tests.parity import flatten

IMAGES = {1: "r(2, 4, 7)", 2: "r(2, 4, 7, 6)", 3: "r(2, 4, 5, 6, 4)"}
UNBATCHED = {rank: f"{source}[0]" for rank, source in IMAGES.items()}
LABELS = "flow.tensor([1, 0, 3])"
SIGNS = "flow.tensor([1.0, -1.0, 1.0])"
PADDING = "flow.tensor([[False] * 5, [False] * 3 + [True] * 2])"
CAUSAL = "Transformer.generate_square_subsequent_mask(5)"
PACKED = "nn.utils.rnn.pack_padded_sequence(r(5, 3, 4), [2, 5, 3], enforce_sorted=False)"


def rows(layers, *calls):
    """`layer(arguments)` for each layer in a list that semicolons separate."""
    return [(layer, call) for layer in expressions(layers) for call in calls]


def ranks(layers, inputs=IMAGES, only=(1, 2, 3)):
    return [row for rank in only for row in rows(layers.replace("#", str(rank)), inputs[rank])]


LAYERS = [
    *rows(
        """
        Identity(3, x=1); ReLU(); ReLU(True); ReLU6(); SiLU(); Mish(); SELU(); Hardsigmoid(); Hardswish(True);
        Sigmoid(); Tanh(); LogSigmoid(); Softsign(); Tanhshrink(); Threshold(0.1, 2); LeakyReLU(0.2, True); RReLU();
        ELU(0.5); CELU(0.5); GLU(); GELU(); GELU('tanh'); Softplus(2, 1); Hardshrink(); Softshrink(0.2);
        Hardtanh(-0.5, 2); PReLU(); PReLU(3, 0.1); Softmax(1); Softmin(0); LogSoftmax(-1); Softmax2d();
        Dropout(0.3); AlphaDropout(); FeatureAlphaDropout(); Flatten(); Unflatten(2, (2, -1)); Linear(4, 5);
        Linear(4, 2, False); LazyLinear(3); LayerNorm(4); LayerNorm([3, 4], 0.1, bias=False);
        LayerNorm(4, elementwise_affine=False); RMSNorm(4); RMSNorm((3, 4), 0.1, False);
        Sequential(Linear(4, 3), Sequential(Tanh()), Linear(3, 1)); DataParallel(Linear(4, 2))
        """,
        "r(2, 3, 4)",
    ),
    *rows("Bilinear(3, 4, 2); Bilinear(3, 4, 2, False)", "r(5, 3), r(5, 4)"),
    *rows("CosineSimilarity(); PairwiseDistance(); PairwiseDistance(1, 0.1, True)", "r(3, 4), r(3, 4)"),
    *ranks(
        """
        Conv#d(4, 2, 3); Conv#d(4, 6, 2, 2, 1, 2, 2, False);
        Conv#d(4, 2, 2, padding='same', padding_mode='reflect');
        Conv#d(4, 2, 3, padding=1, padding_mode='circular'); LazyConv#d(2, 3, groups=2); ConvTranspose#d(4, 2, 3);
        ConvTranspose#d(4, 6, 2, 2, 1, 1, 2, False, 2); LazyConvTranspose#d(2, 3, 2); BatchNorm#d(4);
        LazyBatchNorm#d(); InstanceNorm#d(4); InstanceNorm#d(4, 0.1, 0.3, True, True); LazyInstanceNorm#d();
        Dropout#d(); MaxPool#d(2); MaxPool#d(3, 2, 1, 1, True, True); AvgPool#d(2); AvgPool#d(3, 2, 1, True, False);
        LPPool#d(2, 2); AdaptiveMaxPool#d(3, True); AdaptiveAvgPool#d(3); ReflectionPad#d(2); ReplicationPad#d(1);
        CircularPad#d(1); ConstantPad#d(1, 0.5); ZeroPad#d(1)
        """
    ),
    *ranks("Conv#d(4, 2, 3); LazyConv#d(2, 1); InstanceNorm#d(4, affine=True)", UNBATCHED),
    *ranks("FractionalMaxPool#d(2, 2); FractionalMaxPool#d(2, output_ratio=0.5, return_indices=True)", only=(2, 3)),
    *[(f"MaxUnpool{n}d(2)", f"*MaxPool{n}d(2, return_indices=True)({source})") for n, source in IMAGES.items()],
    *rows(
        """
        BatchNorm2d(4, momentum=None); BatchNorm2d(4, affine=False); BatchNorm2d(4, bias=False);
        BatchNorm2d(4, track_running_stats=False); SyncBatchNorm(4); GroupNorm(2, 4); GroupNorm(4, 4, 0.1, False);
        LocalResponseNorm(2, 0.5); ChannelShuffle(2); PixelShuffle(2); Unfold(2, 2, 1, 2); Upsample(scale_factor=2);
        Upsample((3, 9), mode='bicubic', align_corners=True); UpsamplingNearest2d(4);
        UpsamplingBilinear2d(scale_factor=(2, 1.5)); AvgPool2d(2, divisor_override=3); ZeroPad2d((1, 0, 2, -1))
        """,
        IMAGES[2],
    ),
    ("ConvTranspose2d(4, 2, 3, 2, 1)", f"{IMAGES[2]}, output_size=(2, 2, 14, 11)"),
    # torch's hand-written gradient for this layer is not that of its forward pass, so none is asked for.
    *rows("CrossMapLRN2d(3, 0.5); CrossMapLRN2d(4, 0.5)", "input=r(2, 7, 2, 2)"),
    ("PixelUnshuffle(2)", "r(1, 2, 4, 4)"),
    ("Fold((3, 4), 2)", "r(2, 8, 6)"),
    *rows(
        """
        Embedding(5, 3); Embedding(5, 3, -1, 1.0, 1, True); Embedding.from_pretrained(r(5, 3), padding_idx=0);
        EmbeddingBag(5, 3); EmbeddingBag(5, 3, 1.0, mode='max', padding_idx=1);
        EmbeddingBag.from_pretrained(r(5, 3))
        """,
        "flow.tensor([[0, 4, 1], [1, 1, 2]])",
    ),
    ("EmbeddingBag(5, 3, mode='sum')", f"{LABELS}, flow.tensor([0, 2]), r(3)"),
    *rows(
        """
        L1Loss(); MSELoss(reduction='none'); MSELoss(size_average=False); L1Loss(reduce=False);
        SmoothL1Loss(beta=2); HuberLoss('sum', 0.5); BCEWithLogitsLoss(r(4), pos_weight=r(4)); BCELoss();
        PoissonNLLLoss(False, True); KLDivLoss(reduction='batchmean', log_target=True); SoftMarginLoss();
        MultiLabelSoftMarginLoss(r(4)); CrossEntropyLoss()
        """,
        "flow.rand(3, 4), flow.rand(3, 4)",
    ),
    *rows(
        """
        NLLLoss(); NLLLoss(flow.rand(4), ignore_index=0); CrossEntropyLoss(flow.rand(4), label_smoothing=0.1);
        MultiMarginLoss(2, 0.5, flow.rand(4)); LinearCrossEntropyLoss(4, 5, bias=True, ignore_index=1);
        AdaptiveLogSoftmaxWithLoss(4, 6, [1, 3], 2.0, True); NLLLoss2d()
        """,
        f"r(3, 4), {LABELS}",
    ),
    ("GaussianNLLLoss(full=True)", "r(3, 4), r(3, 4), flow.rand(3, 4)"),
    ("MultiLabelMarginLoss()", "r(1, 4), flow.tensor([[3, 0, -1, 1]])"),
    ("HingeEmbeddingLoss(0.5)", f"r(3), {SIGNS}"),
    ("MarginRankingLoss(0.5)", f"r(3), r(3), {SIGNS}"),
    ("CosineEmbeddingLoss(0.1)", f"r(3, 4), r(3, 4), {SIGNS}"),
    *rows("TripletMarginLoss(2, 1, swap=True); TripletMarginWithDistanceLoss()", "r(3, 4), r(3, 4), r(3, 4)"),
    ("CTCLoss(zero_infinity=True)", "r(6, 2, 4).log_softmax(2), flow.tensor([[1, 2], [3, 0]]), (6, 5), (2, 1)"),
    *rows(
        """
        RNN(4, 3); RNN(4, 3, 2, 'relu', False); GRU(4, 3, 2, dropout=0.4, bidirectional=True);
        LSTM(4, 3, batch_first=True); LSTM(4, 3, 2, bidirectional=True, proj_size=2)
        """,
        "r(5, 3, 4)",
        "r(5, 4)",
        PACKED,
    ),
    *rows("LSTM(4, 3, bidirectional=True)", f"{PACKED}, (r(2, 3, 3), r(2, 3, 3))", "r(5, 4), (r(2, 3), r(2, 3))"),
    ("GRU(4, 3, batch_first=True)", "r(2, 5, 4), r(1, 2, 3)"),
    *rows("RNNCell(4, 3); RNNCell(4, 3, False, 'relu'); GRUCell(4, 3)", "r(2, 4)", "r(4), r(3)"),
    *rows("LSTMCell(4, 3)", "r(4)", "r(2, 4), (r(2, 3), r(2, 3))"),
    *rows(
        "MultiheadAttention(4, 2, 0.3); MultiheadAttention(4, 2, 0, False, True, True)",
        "*[r(5, 2, 4)] * 3",
        "*[r(5, 4)] * 3, flow.arange(5) > 3",
        f"r(3, 2, 4), r(5, 2, 4), r(5, 2, 4), {PADDING}, attn_mask=r(4, 3, 5), average_attn_weights=False",
        f"*[r(5, 2, 4)] * 3, need_weights=False, attn_mask={CAUSAL}, is_causal=True",
    ),
    ("MultiheadAttention(4, 2, kdim=3, vdim=6, batch_first=True)", f"r(2, 3, 4), r(2, 5, 3), r(2, 5, 6), {PADDING}"),
    ("TransformerEncoderLayer(4, 2, 6, activation='gelu', norm_first=True)", f"r(5, 2, 4), {CAUSAL}"),
    ("TransformerDecoderLayer(4, 2, 6, activation=SiLU(), bias=False)", "r(3, 2, 4), r(5, 2, 4)"),
    *rows(
        "TransformerEncoder(TransformerEncoderLayer(4, 2, 6, batch_first=True), 2, LayerNorm(4))",
        f"r(2, 5, 4), None, {PADDING}",
        f"r(2, 5, 4), None, {PADDING}.flip(1)",
        f"r(2, 5, 4), {CAUSAL}",
    ),
    ("TransformerDecoder(TransformerDecoderLayer(4, 2, 6), 2)", f"r(5, 4), r(3, 4), {CAUSAL}"),
    ("Transformer(4, 2, 1, 1, 6)", f"r(5, 2, 4), r(5, 2, 4), None, {CAUSAL}, None, {PADDING}, {PADDING}, {PADDING}"),
]

# Attributes that torch's layers have only to serve its own machinery.
INTERNAL = {"_flat_weight_refs", "_load_hook", "_initialize_hook", "_all_weights"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("source", dict(LAYERS))
def test_attributes(source):
    ours, theirs = evaluate(flowcompat, source), evaluate(torch, source)
    assert type(ours).__module__ == type(theirs).__module__.replace("torch", "flowcompat")
    assert set(ours._parameters) == set(theirs._parameters)
    assert list(ours._buffers) == list(theirs._buffers)
    for name, value in vars(theirs).items():
        if isinstance(value, int | float | str | tuple | None):
            assert getattr(ours, name) == value, name
        elif name not in INTERNAL:
            assert hasattr(ours, name), name


@each_like_torch(*LAYERS)
def test_layer(flow, row):
    layer = evaluate(flow, row[0])
    yield repr(layer), list(layer.state_dict())
    args, kwargs = evaluate(flow, f"collect({row[1]})", collect=lambda *args, **kwargs: (args, kwargs))
    leaves = [each.requires_grad_() for each in args[:1] if isinstance(each, flow.Tensor) and each.is_floating_point()]
    if getattr(layer, "inplace", False):
        layer.register_forward_pre_hook(lambda _, args: args[0].clone())
    for training in (True, True, False):
        outputs = [each for each in flatten(layer.train(training)(*args, **kwargs)) if each is not None]
        # A lazy layer that has run shows its class and sizes too.
        yield outputs, layer
        if tracked := [each for each in outputs if each.requires_grad]:
            sum((each * flow.rand(each.shape)).sum() for each in tracked).backward()
        yield [each.grad for each in (*leaves, *layer.parameters())]
    with flow.no_grad():
        yield layer(*args, **kwargs)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
@pytest.mark.parametrize("source", ["LSTM(4, 3)", "TransformerEncoderLayer(4, 2, 6, 0)", "LazyLinear(3)"])
def test_copies_compute_the_same(source, duplicate):
    layer, input = evaluate(flowcompat, source), flowcompat.randn(5, 2, 4)
    outputs = []
    for each in (duplicate(layer), layer):
        flowcompat.manual_seed(1)
        outputs.append(flatten(each(input))[0])
    assert flowcompat.equal(*outputs)


CLASSES = [name for name in torch.nn.modules.__all__ if name != "LinearCrossEntropyOptions"]


def test_every_layer_is_in_the_table():
    named = set(re.findall(r"\w+", str(LAYERS)))
    containers = {"Module", "Container", "ModuleDict", "ModuleList", "ParameterDict", "ParameterList"}
    assert set(CLASSES) - named == containers | {"RNNBase", "RNNCellBase"}


@pytest.mark.parametrize("name", CLASSES)
def test_signature(name):
    def parameters(engine):
        listed = inspect.signature(getattr(engine.nn, name).__init__).parameters.values()
        return [(each.name, each.kind, getattr(each.default, "__name__", each.default)) for each in listed]

    if name not in ("RNN", "LSTM", "GRU", "Container"):  # torch hides these behind *args.
        assert parameters(flowcompat) == parameters(torch)


@each_like_torch(
    *expressions(
        """
        Conv2d(3, 4, 1, groups=2); Conv2d(4, 3, 1, groups=2); Conv1d(1, 1, 1, groups=0);
        Conv1d(1, 1, 1, padding='full'); Conv1d(1, 1, 1, 2, 'same'); Conv1d(1, 1, 1, padding_mode='x');
        ConvTranspose1d(1, 1, 1, padding_mode='reflect'); ConvTranspose1d(1, 1, 3, 2)(r(1, 1, 4), [11]);
        ConvTranspose1d(1, 1, 3)(r(1, 1, 4), [1, 6]); LazyConv2d(2, 1)(r(3, 3));
        LazyConv1d(2, 1, groups=2)(r(1, 3, 3)); Dropout(1.5); GroupNorm(2, 3); Hardtanh(1, 0);
        BatchNorm2d(3)(r(2, 3)); BatchNorm1d(3)(r(1, 3)); InstanceNorm1d(3, affine=True)(r(2, 4, 5));
        SyncBatchNorm(3)(r(3)); Embedding(3, 2, 3); Embedding(3, 2, _weight=r(2, 2));
        Embedding.from_pretrained(r(3)); Softmax2d()(r(2, 2)); Unflatten(0, 4); Unflatten(0, (1, 2.0));
        CircularPad2d(1)(r(3, 3)); FractionalMaxPool2d(2); Bilinear(0, 1, 1); FractionalMaxPool2d(2, 2, 0.5);
        FractionalMaxPool3d(2, output_ratio=1.5); MultiMarginLoss(3); TripletMarginLoss(0);
        AdaptiveLogSoftmaxWithLoss(4, 6, [3, 3]); AdaptiveLogSoftmaxWithLoss(4, 6, [6]);
        AdaptiveLogSoftmaxWithLoss(4, 6, []); AdaptiveLogSoftmaxWithLoss(4, 6, [3])(r(1, 4), flow.tensor([6]));
        LSTM(2, 0); LSTM(2, 2.0); LSTM(2, 2, dropout=2); LSTM(2, 2, proj_size=2); GRU(2, 3, proj_size=1);
        RNN(2, 2, nonlinearity='x'); GRU(2, 3)(r(4, 1, 3)); GRU(2, 3)(r(2)); GRU(2, 3)(r(4, 1, 2), r(1, 2, 3));
        GRU(2, 3)(r(4, 2), r(1, 1, 3)); GRU(2, 3)(r(4, 2).double()); GRU(2, 3)(r(0, 1, 2));
        LSTM(2, 3)(r(4, 1, 2), (r(1, 1, 3), r(1, 1, 2))); GRUCell(2, 3)(r(2, 2), r(1, 3));
        GRUCell(2, 3)(r(1, 1, 2)); MultiheadAttention(5, 2); MultiheadAttention(4, 0);
        MultiheadAttention(4, 2)(*[r(3, 1, 5)] * 3); MultiheadAttention(4, 2)(*[r(3, 4)] * 3, is_causal=True);
        MultiheadAttention(4, 2)(*[r(3, 1, 4)] * 3, r(1, 2));
        MultiheadAttention(4, 2)(*[r(3, 1, 4)] * 3, attn_mask=r(1, 3));
        MultiheadAttention(4, 2)(r(3, 4), *[r(3, 1, 4)] * 2);
        MultiheadAttention(4, 2)(*[r(3, 4)] * 3, attn_mask=r(3, 3).long());
        TransformerEncoderLayer(4, 2, activation='x'); Transformer(4, 2, 1, 1, 4)(r(3, 1, 4), r(3, 2, 4))
        """
    )
)
def test_bad_use(flow, source):
    yield failure(evaluate, flow, source)


@each_like_torch("LazyLinear(3)", "LazyConv1d(2, 2)", "LazyConvTranspose1d(2, 2)", "LazyBatchNorm1d()")
def test_lazy_layer_keeps_loaded_values(flow, source):
    trained, fresh, input = evaluate(flow, source), evaluate(flow, source), flow.randn(2, 4, 5)
    fresh.load_state_dict(trained.state_dict())
    trained(input)
    yield fresh.has_uninitialized_params()
    fresh.load_state_dict(trained.state_dict())
    yield fresh.has_uninitialized_params(), fresh(input), type(fresh).__name__, fresh.state_dict()


@each_like_torch(
    "flow.lstm(r(5, 2, 4), (r(1, 2, 3), r(1, 2, 3)), LSTM(4, 3)._flat_weights, True, 1, 0.0, False, False, False)",
    "flow.gru(r(3, 4), flow.tensor([2, 1]), r(1, 2, 3), GRU(4, 3)._flat_weights, True, 1, 0, False, False)",
    "flow.lstm_cell(r(2, 4), (r(2, 3), r(2, 3)), *LSTMCell(4, 3).parameters())",
    "flow.rnn_relu_cell(r(2, 4), r(2, 3), r(3, 4), r(3, 3))",
)
def test_recurrent_functions(flow, source):
    yield evaluate(flow, source)


@each_like_torch("log_prob", "predict")
def test_adaptive_softmax(flow, method):
    yield getattr(flow.nn.AdaptiveLogSoftmaxWithLoss(8, 9, [2, 5], 2.0), method)(flow.randn(12, 8) * 4)


@each_like_torch(True, False)
def test_convert_sync_batchnorm(flow, training):
    nn = flow.nn
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Sequential(nn.BatchNorm1d(2, 0.1, bias=False))).train(training)
    scale = model[1][0].weight
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    yield converted, converted[1][0].weight is scale, converted(flow.randn(3, 2, 4))


@each_like_torch(True, False)
def test_attention_layout(flow, training):
    layer, input = flow.nn.MultiheadAttention(4, 2, batch_first=True).train(training), flow.randn(2, 3, 4)
    with flow.no_grad():
        yield layer(input, input, input)[0].is_contiguous()
