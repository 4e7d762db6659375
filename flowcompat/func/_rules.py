"""How to run an op on all the samples of a `vmap` at once.

A rule takes `(level, op, *args, **kwargs)` and returns batches. It returns NotImplemented to leave a case to the loop.
"""

from __future__ import annotations

import functools
import inspect
import string
from collections.abc import Callable
from typing import Any

import flowcompat
from flowcompat._core import dtypes
from flowcompat._core.backend import META
from flowcompat._core.elementwise import NUMBERS, result_type
from flowcompat._core.geometry import integers, wrap_dim, wrap_dims
from flowcompat._core.tensor import Tensor, allocate
from flowcompat.func._batched import Batched, Function, Level

RULES: dict[str, Function] = {}  # by the op's name, less the underscore of an in-place form
_signature = functools.cache(inspect.signature)
_DIM_PARAMETERS = {"dim", "dims", "dim1", "dim2", "dimension"}
_ADD_A_DIM = {"stack", "diag_embed"}


def _rule(names: str) -> Callable[[Function], Function]:
    def register(rule: Function) -> Function:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def bound_arguments(op: Function, args: Any, kwargs: Any) -> inspect.BoundArguments:
    bound = _signature(op).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound


def _any_owned(level: Level, *values: Any) -> bool:
    return any(map(level.owns, values))


@_rule("""
    addcdiv addcmul angle celu clamp clamp_max clamp_min clip complex conj conj_physical copy elu fill float_power gelu
    hardshrink hardsigmoid hardswish hardtanh heaviside imag isclose ldexp leaky_relu lerp logit logsigmoid masked_fill
    mish nan_to_num nextafter positive pow real relu relu6 resolve_conj resolve_neg round rsub selu sigmoid silu
    softplus softshrink softsign square tanh tanhshrink threshold where zero __pow__ __rpow__ __ipow__ __pos__
    broadcast_tensors
""")
def elementwise(level: Level, op: Function, *args: Any, **kwargs: Any) -> Any:
    values = (*args, *kwargs.values())
    if (len(values) == 1 and op.__name__ == "where") or ("fill" in op.__name__ and level.owns(values[-1])):
        return NotImplemented
    tensors = [value for value in values if isinstance(value, Tensor)]
    rank = max(tensor.ndim for tensor in tensors)
    mixed = len({tensor.dtype for tensor in tensors} - {dtypes.bool_}) > 1 and op.__name__ != "broadcast_tensors"

    def prepare(value: Any) -> Any:
        # A 0-d sample counts for little in promotion, but the vector of all samples would count in full.
        is_target = value is values[0] and is_inplace(op)
        if mixed and level.owns(value) and not value.ndim and value.dtype is not dtypes.bool_ and not is_target:
            value = value.to(result_type(*[each for each in values if isinstance(each, (Tensor, *NUMBERS))]))
        return level.aligned(value, rank)

    return level.wrap(op(*map(prepare, args), **{key: prepare(value) for key, value in kwargs.items()}))


def is_inplace(op: Function) -> bool:
    name = op.__name__
    return name in ("__setitem__", "__ipow__") or (name.endswith("_") and not name.endswith("__"))


def _on_last_dims(rank: int) -> Function:
    """The rule of an op to which all dimensions of its first argument, but the last `rank`, are a batch."""

    def rule(level: Level, op: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
        if _any_owned(level, *args, *kwargs.values()) or input.ndim < rank or kwargs.get("memory_format"):
            return NotImplemented
        return level.wrap(op(input.value, *args, **kwargs))

    return rule


_rule("""
    bfloat16 bool byte cdouble cfloat char clone contiguous cpu cuda detach double empty_like float full_like half int
    long ones_like short zeros_like view_as_real
""")(_on_last_dims(0))
_rule("view_as_complex")(_on_last_dims(1))
_rule("cholesky det eig eigh eigvals eigvalsh inv inverse logdet matrix_exp qr slogdet svd svdvals tril triu")(
    _on_last_dims(2)
)


@_rule("to type_as")
def _conversion(level: Level, op: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    args = tuple(arg.value if level.owns(arg) else arg for arg in args)  # they lend only their dtype and device
    return _on_last_dims(0)(level, op, input, *args, **kwargs) if level.owns(input) else op(input, *args, **kwargs)


@_rule("new_zeros new_ones new_full new_empty")
def _factory(level: Level, op: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    if _any_owned(level, *args, *kwargs.values()):
        return NotImplemented
    sample = op(input.value, *args, **kwargs)
    return level.wrap(level.whole(sample).contiguous())


def _probe(value: Any, shape: Any = None) -> Any:
    """A tensor like `value` with no data, on which an op shows what it does to a sample's shape."""
    if not isinstance(value, Tensor):
        return value
    return allocate(tuple(value.shape if shape is None else shape), value.dtype, META)


@_rule("view reshape view_as reshape_as flatten unflatten ravel squeeze unsqueeze expand expand_as broadcast_to")
def _new_shape(level: Level, op: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    probe = op(_probe(input), *map(_probe, args), **{key: _probe(value) for key, value in kwargs.items()})
    is_broadcast = op.__name__ in ("expand", "expand_as", "broadcast_to")
    if not level.owns(input):
        return input.expand(probe.shape) if is_broadcast else input.reshape(probe.shape)
    if is_broadcast:
        return level.wrap(level.aligned(input, probe.ndim).expand(level.size, *probe.shape))
    whole = input.value if probe.dtype is input.dtype else input.value.view(probe.dtype)
    return level.wrap(whole.reshape(level.size, *probe.shape))


@_rule("permute transpose swapaxes swapdims movedim moveaxis t T mT H mH adjoint")
def _new_order(level: Level, op: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    order = op(_probe(input, range(1, input.ndim + 1)), *args, **kwargs).shape  # each size names its dimension
    result = input.value.permute(0, *order)
    return level.wrap(result.conj() if op.__name__ in ("H", "mH", "adjoint") else result)


@_rule("flip")
def _flip(level: Level, op: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    dims = wrap_dims(integers((*args, *kwargs.values())), input.ndim)
    return level.wrap(input.value.flip([dim + 1 for dim in dims if input.ndim]))


@_rule("repeat")
def _repeat(level: Level, op: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    counts = integers((*args, *kwargs.values()))
    return NotImplemented if len(counts) < input.ndim else level.wrap(op(level.aligned(input, len(counts)), 1, *counts))


def _call_shifted(level: Level, op: Function, bound: inspect.BoundArguments, rank: int) -> Any:
    """Call `op` on whole batches, with each dimension that it is given moved past the samples'."""
    for name, value in bound.arguments.items():
        if name in _DIM_PARAMETERS:
            several = isinstance(value, (tuple, list))
            dims = [
                wrap_dim(dim, rank + (op.__name__ in _ADD_A_DIM)) + 1 for dim in integers(value if several else [value])
            ]
            bound.arguments[name] = tuple(dims) if several else dims[0]
        elif isinstance(value, Tensor):
            bound.arguments[name] = level.whole(value)
        elif name == "tensors":
            bound.arguments[name] = [level.whole(tensor) for tensor in value]
    return level.wrap(op(*bound.args, **bound.kwargs))


@_rule("""
    argsort cat chunk concat concatenate cummax cummin cumprod cumsum diag_embed diagonal gather glu kthvalue
    log_softmax logcumsumexp narrow normalize roll scatter scatter_add select softmax softmin sort split
    split_with_sizes stack take_along_dim tensor_split topk unbind unfold
""")
def _along_dims(level: Level, op: Function, *args: Any, **kwargs: Any) -> Any:
    bound = bound_arguments(op, args, kwargs)
    values, dims = (
        list(bound.arguments.values()),
        [bound.arguments[name] for name in _DIM_PARAMETERS & {*bound.arguments}],
    )
    tensors = (
        values[0] if isinstance(values[0], (tuple, list)) else [each for each in values if isinstance(each, Tensor)]
    )
    ranks = {tensor.ndim for tensor in tensors}
    if (
        not dims
        or any(dim in (None, (), []) for dim in dims)
        or len(ranks) > 1
        or ("split" in op.__name__ and len(tensors) > 1)
    ):
        return NotImplemented
    rank = ranks.pop()
    return _call_shifted(level, op, bound, rank) if rank or op.__name__ == "stack" else NotImplemented


@_rule("""
    all amax amin any argmax argmin count_nonzero logsumexp max mean min nanmean nansum norm prod std std_mean sum var
    var_mean vector_norm
""")
def _reduction(level: Level, op: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    is_extreme = op.__name__ in ("max", "min")
    if is_extreme and any(isinstance(each, Tensor) for each in (*args, *kwargs.values())):
        return elementwise(level, op, input, *args, **kwargs)
    if is_extreme and not (args or kwargs):
        return input.amax() if op.__name__ == "max" else input.amin()
    bound = bound_arguments(op, (input, *args), kwargs)
    dim, given = bound.arguments.get("dim", False), bound.arguments
    if isinstance(dim, bool):  # no such parameter, or an overload with something else in its place
        return NotImplemented
    if dim is not None and dim not in ((), []):
        return _call_shifted(level, op, bound, input.ndim) if input.ndim else NotImplemented
    if op.__name__ == "norm" and (given.get("ord") is not None or given.get("p") == "nuc"):
        return NotImplemented
    given[next(iter(given))], given["dim"] = input.reshape(input.numel()), 0
    result = _call_shifted(level, op, bound, 1)
    if not given.get("keepdim"):
        return result
    ones = (1,) * input.ndim
    return result.view(ones) if isinstance(result, Tensor) else type(result)([each.view(ones) for each in result])


@_rule("index_select")
def _index_select(level: Level, op: Function, input: Any, dim: int, index: Any) -> Any:
    if not input.ndim or index.ndim > 1:
        return NotImplemented
    return input[(*[slice(None)] * wrap_dim(dim, input.ndim), index.reshape(index.numel()))]


def _basic_part(input: Tensor, items: tuple[Any, ...]) -> tuple[Tensor, dict[int, Tensor]]:
    """The view that the parts of an index other than tensors give, and the tensors by their dimension in that."""
    spare = input.ndim - sum(item is not None and item is not ... for item in items)
    indices, dim = {}, 0
    for item in items:
        if isinstance(item, Tensor):
            indices[dim] = item
        dim += spare if item is ... else not isinstance(item, int)
    return input[tuple(slice(None) if isinstance(item, Tensor) else item for item in items)], indices


def _is_basic(item: Any) -> bool:
    if isinstance(item, slice):
        return not any(type(bound) is Batched for bound in (item.start, item.stop, item.step))
    return item is None or item is ... or type(item) is int


@_rule("__getitem__")
def _getitem(level: Level, op: Function, input: Any, index: Any) -> Any:
    items = index if isinstance(index, tuple) else (index,)
    items = tuple(int(x) if type(x) is Tensor and not x.ndim and x.dtype is dtypes.int64 else x for x in items)
    if all(map(_is_basic, items)):
        return level.wrap(input.value[(slice(None), *items)])
    if not all(_is_basic(x) or (isinstance(x, Tensor) and x.dtype in (dtypes.int64, dtypes.int32)) for x in items):
        return NotImplemented
    view, indices = _basic_part(input, items)
    rank = max(each.ndim for each in indices.values())
    moved = view.movedim(tuple(indices), tuple(range(len(indices))))
    addresses = [level.aligned(each, rank) for each in indices.values()]
    if level.owns(moved):
        samples = flowcompat.arange(level.size, device=input.device)
        moved, addresses = moved.value, [samples.view(-1, *[1] * rank), *addresses]
    result = level.wrap(moved[tuple(addresses)])
    # A 0-d index acts as an integer does. If the others are then side by side, the result has theirs in that place.
    remaining = [dim for dim in range(view.ndim) if dim not in indices or indices[dim].ndim]
    places = [place for place, dim in enumerate(remaining) if dim in indices]
    if not places or places[-1] - places[0] >= len(places):
        return result
    return result.movedim(tuple(range(rank)), tuple(range(places[0], places[0] + rank)))


@_rule("__setitem__")
def _setitem(level: Level, op: Function, input: Any, index: Any, value: Any) -> Any:
    if not all(map(_is_basic, index if isinstance(index, tuple) else (index,))):
        return NotImplemented
    view = input[index]
    if not isinstance(value, Tensor):
        return view.fill_(value)
    return NotImplemented if value.ndim > view.ndim else view.copy_(value)


_PRODUCT_RANKS = {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1)}


@_rule("matmul __matmul__ mm bmm mv dot")
def _product(level: Level, op: Function, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 2 or not all(isinstance(arg, Tensor) and arg.ndim for arg in args):
        return NotImplemented
    left, right = args
    if _PRODUCT_RANKS.get(op.__name__) not in (None, (left.ndim, right.ndim)):
        return NotImplemented
    if right.ndim == 1:
        return (left @ right.unsqueeze(-1)).squeeze(-1)
    if left.ndim == 1:
        return (left.unsqueeze(0) @ right).squeeze(-2)
    rank = max(left.ndim, right.ndim)
    return level.wrap(level.aligned(left, rank) @ level.aligned(right, rank))


@_rule("outer")
def _outer(level: Level, op: Function, input: Any, vec2: Any) -> Any:
    return input.unsqueeze(1) * vec2 if input.ndim == vec2.ndim == 1 else NotImplemented


@_rule("einsum")
def _einsum(level: Level, op: Function, equation: Any, *operands: Any) -> Any:
    if not isinstance(equation, str) or "->" not in equation:
        return NotImplemented
    operands = tuple(operands[0]) if isinstance(operands[0], (tuple, list)) else operands
    letter = next(letter for letter in string.ascii_letters if letter not in equation)
    given, _, wanted = equation.partition("->")
    if given.count(",") + 1 != len(operands):
        return NotImplemented
    terms = [letter * level.owns(operand) + term for term, operand in zip(given.split(","), operands)]
    return level.wrap(
        op(f"{','.join(terms)}->{letter}{wanted}", *[level.aligned(each, each.ndim) for each in operands])
    )


@_rule("linear")
def _linear(level: Level, op: Function, input: Any, weight: Any, bias: Any = None) -> Any:
    if not _any_owned(level, weight, bias):
        return _on_last_dims(1)(level, op, input, weight, bias)
    product = input @ weight.t()
    return product if bias is None else product + bias


@_rule("embedding")
def _embedding(
    level: Level, op: Function, input: Any, weight: Any, padding_idx: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if input.is_floating_point() or any(args[:1]) or any(args[2:]) or kwargs:
        return NotImplemented
    if not level.owns(weight):
        return level.wrap(op(input.value, weight, padding_idx))
    rows = weight[input]
    if padding_idx is None:
        return rows
    return rows.detach().where((input == padding_idx % len(weight)).unsqueeze(-1), rows)


@_rule("layer_norm rms_norm")
def _normalization(level: Level, op: Function, *args: Any, **kwargs: Any) -> Any:
    bound = bound_arguments(op, args, kwargs)
    given = bound.arguments
    weight, bias = given["weight"], given.get("bias")
    if not level.owns(given["input"]):
        return NotImplemented
    given.update({name: None for name in ("weight", "bias") if name in given}, input=given["input"].value)
    result = level.wrap(op(*bound.args, **bound.kwargs))
    result = result if weight is None else result * weight
    return result if bias is None else result + bias


@_rule("conv1d conv2d conv3d")
def _convolution(
    level: Level, op: Function, input: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if input.ndim < weight.ndim:
        return op(input.unsqueeze(0), weight, bias, *args, **kwargs).squeeze(0)
    if not _any_owned(level, weight, bias):
        return _folded(level, op, input, weight, bias, *args, **kwargs)
    # Each sample becomes a group of channels.
    channels, filters = level.whole(input).transpose(0, 1).flatten(1, 2), level.whole(weight).flatten(0, 1)
    bound = bound_arguments(
        op, (channels, filters, None if bias is None else level.whole(bias).flatten(), *args), kwargs
    )
    bound.arguments["groups"] *= level.size
    return level.wrap(op(*bound.args, **bound.kwargs).unflatten(1, (level.size, len(weight))).transpose(0, 1))


@_rule("""
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d
    max_pool3d group_norm interpolate
""")
def _folded(level: Level, op: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    """For an op that treats the slices along its input's first dimension alike and apart."""
    if _any_owned(level, *args, *kwargs.values()) or not input.ndim:
        return NotImplemented
    result, sizes = op(input.value.flatten(0, 1), *args, **kwargs), (level.size, len(input))
    return level.wrap(
        result.unflatten(0, sizes) if isinstance(result, Tensor) else tuple(x.unflatten(0, sizes) for x in result)
    )
