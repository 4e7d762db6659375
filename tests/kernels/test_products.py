import itertools

import pytest

import flowcompat as flow
from flowcompat._devices.cpu import derived
from flowcompat.nn import functional as F
from tests.kernels.reference import agrees, noise

SIZES = [(1, 1, 1), (1, 70, 33), (3, 700, 900), (5, 9, 2), (6, 64, 64), (7, 17, 65), (13, 401, 50), (50, 3, 131)]
SIZES += [(130, 790, 100), (97, 40, 1100), (200, 30, 1), (2100, 5, 140)]


@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
def test_every_layout(tuned, rows, depth, columns):
    def layouts(*shape):
        return noise(*shape), noise(*shape[::-1]).T, noise(*shape, 2)[..., 1], noise(shape[1]).expand(shape)

    for left, right in itertools.product(layouts(rows, depth), layouts(depth, columns)):
        agrees(tuned, "product", flow.mm, left, right)


@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES[1::2])
def test_addends(tuned, rows, depth, columns):
    for shape in [(), (columns,), (rows, 1), (rows, columns)]:
        for right in (noise(depth, columns), noise(columns, depth).T):
            agrees(tuned, "product", flow.addmm, noise(*shape), noise(rows, depth), right)


@pytest.mark.parametrize("dtype", [flow.bfloat16, flow.float16])
@pytest.mark.parametrize("rows", [1, 3, 37])
def test_half_precision_accumulates_in_float32(tuned, dtype, rows):
    input, weight, bias = noise(rows, 901, dtype=dtype), noise(45, 901, dtype=dtype), noise(45, dtype=dtype)
    agrees(tuned, "product", F.linear, input, weight, bias)
    agrees(tuned, "product", flow.matmul, input, weight.T.contiguous())


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 3, 7, 9), (9, 20)),
        ((2, 3, 7, 9), (2, 3, 9, 20)),
        ((2, 1, 7, 9), (3, 9, 20)),
        ((7, 9), (4, 9, 5)),
        ((4, 1, 9), (4, 9, 5)),
    ],
)
def test_batches_broadcast(tuned, left, right):
    agrees(tuned, "product", flow.matmul, noise(*left), noise(*right))
    agrees(tuned, "product", flow.matmul, noise(*left[::-1]).permute(*reversed(range(len(left)))), noise(*right))


ATTENTION = [
    (1, 1, 1, 1, 1),
    (2, 3, 1, 37, 16),
    (1, 2, 3, 600, 40),
    (2, 2, 50, 50, 64),
    (1, 1, 130, 77, 9),
    (1, 2, 7, 700, 130),
]


@pytest.mark.parametrize(("batch", "heads", "queries", "keys", "depth"), ATTENTION)
def test_attention(tuned, batch, heads, queries, keys, depth):
    query = noise(batch, queries, heads, depth).transpose(1, 2)
    key, value = noise(batch, heads, keys, depth), noise(batch, heads, keys, depth + 3)
    visible = noise(batch, 1, queries, keys) > 0
    visible[0, 0, 0] = False
    for mask, causal in [(None, False), (None, True), (visible, False), (noise(1, keys), False)]:
        agrees(tuned, "attention", F.scaled_dot_product_attention, query, key, value, mask, 0.0, causal)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16])
def test_attention_with_shared_heads(tuned, queries, dtype):
    def attend(*tensors):
        return F.scaled_dot_product_attention(*tensors, enable_gqa=True, scale=0.2)

    query, key = noise(2, 6, queries, 24, dtype=dtype), noise(2, 2, 31, 24, dtype=dtype)
    agrees(tuned, "attention", attend, query, key, key.flip(2))


@pytest.mark.parametrize("exact", [True, False])
def test_a_weight_is_read_in_bfloat16_only_while_that_changes_nothing(tuned, exact):
    input, weight = noise(2, 300), noise(257, 300).bfloat16().float()
    weight[-1, -1] = 1 if exact else 1.0001
    first, *later = (F.linear(input, weight) for _ in range(3))
    assert all(result.equal(first) for result in later)
    assert any(flow.is_tensor(note) for note in derived.kept_for(weight).values()) == exact
    weight.data[0] += 0.3
    agrees(tuned, "product", F.linear, input, weight)
