"""`vmap`: a function of one sample, run on a batch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import flowcompat
from flowcompat._core.geometry import integers
from flowcompat._core.state import state
from flowcompat._core.tensor import Tensor
from flowcompat.func._batched import Batched, Function, Level, physical
from flowcompat.func._rules import RULES, bound_arguments, elementwise, is_inplace
from flowcompat.overrides import TorchFunctionMode
from flowcompat.utils._pytree import tree_flatten, tree_leaves, tree_unflatten


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_READS_VALUES = _names("item tolist numpy is_nonzero equal allclose backward requires_grad_ retain_grad register_hook")
_CHANGES_SHAPE = _names("squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_")
_RANDOM_ELEMENTWISE = _names("""
    dropout bernoulli poisson rand_like randn_like randint_like bernoulli_ normal_ uniform_ exponential_ random_ cauchy_
    geometric_ log_normal_
""")
_RANDOM = _RANDOM_ELEMENTWISE | _names("""
    rand randn randint randperm normal multinomial binomial gumbel_softmax rrelu dropout1d dropout2d dropout3d
    alpha_dropout feature_alpha_dropout scaled_dot_product_attention _standard_gamma _sample_dirichlet
""")


def _run(level: Level, op: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A call with batches of `level` among its arguments: by the op's rule, or else sample by sample."""
    name, writes = op.__name__, is_inplace(op)
    if name in _READS_VALUES or kwargs.get("out") is not None:
        raise RuntimeError(f"vmap: {name}() cannot be called like this on a batched Tensor, which has many values")
    if writes and not level.owns(args[0]):
        raise RuntimeError(
            f"vmap: {name}(self, *extra_args) is not possible because an argument is being vmapped over but `self` "
            "is not. Please use out-of-place operators instead."
        )
    if name in _CHANGES_SHAPE:
        view = getattr(args[0], name[:-1])(*args[1:], **kwargs)
        args[0].value, args[0]._array, args[0]._form = view.value, view._array, None
        return args[0]
    plain = name[:-1] if writes and not name.endswith("__") else name
    rule = elementwise if hasattr(getattr(Tensor, plain, op), "op") else RULES.get(plain)
    result = NotImplemented if rule is None or not args else rule(level, op, *args, **kwargs)
    if result is NotImplemented:
        results = level.each_sample(op, args, kwargs, writes or bool(kwargs.get("inplace")))
        result = None if writes else level.gathered(name, results)
        if result is not None and args and level.owns(args[0]) and not kwargs.get("inplace"):
            _protect_copied_views(result, results[0], args[0])
    return args[0] if writes else result


def _protect_copied_views(result: Any, first: Any, input: Tensor) -> None:
    """The loop copies what should be views of `input`. A write to those would not reach it, so they refuse one."""
    for copy, sample in zip(tree_leaves(result), tree_leaves(first)):
        if isinstance(sample, Tensor) and sample.is_cpu and physical(sample)._storage is physical(input)._settle():
            whole = physical(copy)
            whole._settle()._memory.flags.writeable = whole._array.flags.writeable = False


Batched.dispatch = staticmethod(_run)


def _draws(op: Function, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this call uses the random generator."""
    if op.__name__ not in _RANDOM:
        return False
    if not any(part in op.__name__ for part in ("dropout", "rrelu", "attention")):
        return True
    given = bound_arguments(op, args, kwargs).arguments
    return bool(given.get("training", given.get("train", True)) and given.get("p", given.get("dropout_p", 1)))


class _Mapping(TorchFunctionMode):
    """In force while a `vmap` runs, to see random ops, which matter even when they are given no batch."""

    def __init__(self, level: Level) -> None:
        self.level = level

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _draws(func, args, kwargs):
            return func(*args, **kwargs)
        if self.level.randomness == "error":
            raise RuntimeError(
                f"vmap: called random operation {func.__name__} while in randomness error mode. Please either use "
                "the 'same' or 'different' randomness flags on vmap or perform the randomness operation out of vmap"
            )
        result = (self._alike if self.level.randomness == "same" else self._apart)(func, args, kwargs)
        return args[0] if is_inplace(func) else result

    def _alike(self, op: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        level = self.level
        if not any(map(level.owns, tree_leaves((args, kwargs)))):
            return op(*args, **kwargs)
        place = next(leaf.device for leaf in tree_leaves((args, kwargs)) if level.owns(leaf))
        generator = kwargs.get("generator") or (
            flowcompat.cuda.default_generators[place.index] if place.type == "cuda" else flowcompat.default_generator
        )
        start = generator.get_state()

        def draw(*args: Any, **kwargs: Any) -> Any:
            generator.set_state(start)
            return op(*args, **kwargs)

        return level.gathered(op.__name__, level.each_sample(draw, args, kwargs, writes=True))

    def _apart(self, op: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        level = self.level
        if is_inplace(op) and not level.owns(args[0]):
            raise RuntimeError(
                f"vmap: Cannot ask for different inplace randomness ({op.__name__}) on an unbatched tensor"
            )
        if op.__name__ in ("rand", "randn") and args:
            return level.wrap(op(level.size, *integers(args), **kwargs))
        if op.__name__ in _RANDOM_ELEMENTWISE and args:
            return elementwise(level, op, level.wrap(level.whole(args[0])), *args[1:], **kwargs)
        return level.gathered(op.__name__, level.each_sample(op, args, kwargs, writes=True))


def active_levels() -> list[Level]:
    """The calls of `vmap` in progress on this thread, outermost first."""
    return [mode.level for mode in state.function_modes if isinstance(mode, _Mapping)]


def _dim_of_each_leaf(name: str, dims: Any, tree: Any) -> list[int | None]:
    """`dims` has the structure of `tree`, down to where one entry serves all the leaves below."""
    if dims is None or isinstance(dims, int):
        return [dims] * len(tree_leaves(tree))
    if isinstance(dims, dict) and isinstance(tree, dict) and dims.keys() == tree.keys():
        return [dim for key in tree for dim in _dim_of_each_leaf(name, dims[key], tree[key])]
    if isinstance(dims, (tuple, list)) and isinstance(tree, (tuple, list)) and len(dims) == len(tree):
        return [dim for pair in zip(dims, tree) for dim in _dim_of_each_leaf(name, *pair)]
    raise ValueError(f"vmap: {name}={dims} is not compatible with the structure of the values that it describes")


def _batch_size(leaves: Sequence[Any], dims: Sequence[int | None]) -> int:
    sizes = set()
    for leaf, dim in zip(leaves, dims):
        if dim is None:
            continue
        if not isinstance(leaf, Tensor):
            raise ValueError(f"vmap: Got in_dim={dim} for an input of type {type(leaf)}. Please use None as its in_dim")
        if not -leaf.ndim <= dim < leaf.ndim:
            raise ValueError(f"vmap: Got in_dim={dim} for some input, but that input has {leaf.ndim} dimensions")
        sizes.add(leaf.shape[dim])
    if not sizes:
        raise ValueError("vmap: Expected at least one Tensor to vmap over")
    if len(sizes) > 1:
        raise ValueError(
            f"vmap: Expected all tensors to have the same size in the mapped dimension, got {sorted(sizes)}"
        )
    return sizes.pop()


def _leave(level: Level, leaf: Any, dim: int | None) -> Any:
    if dim is None:
        if level.owns(leaf):
            raise ValueError("vmap: the function can not return a BatchedTensor when out_dim is None")
        return leaf
    if not isinstance(leaf, Tensor):
        raise ValueError(f"vmap: the function must only return Tensors, got type {type(leaf)}")
    return level.whole(leaf).movedim(0, dim) if dim else level.whole(leaf)


def vmap(
    func: Function, in_dims: Any = 0, out_dims: Any = 0, randomness: str = "error", *, chunk_size: int | None = None
) -> Function:
    """Map `func` over the dimensions `in_dims` of its arguments, at most `chunk_size` samples at a time.

    `randomness` says whether random ops raise ("error"), or give the samples the "same" or "different" numbers.
    """
    if randomness not in ("error", "same", "different"):
        raise RuntimeError(f"Only allowed values for randomness are 'error', 'different', or 'same'. Got {randomness}")
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"vmap: chunk_size should be None or greater than 0. (got {chunk_size})")

    @functools.wraps(func, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        (leaves, structure), dims = tree_flatten(args), _dim_of_each_leaf("in_dims", in_dims, args)
        size = _batch_size(leaves, dims)
        leaves = [leaf.movedim(dim, 0) if dim else leaf for leaf, dim in zip(leaves, dims)]
        starts = range(0, size, chunk_size) if chunk_size and size else [0]
        parts = []
        for start in starts:
            level = Level(min(chunk_size or size, size - start), randomness)
            chunk = slice(start, start + level.size)
            given = [x if dim is None else level.wrap(x[chunk] if chunk_size else x) for x, dim in zip(leaves, dims)]
            # Every chunk but the last leaves the generator as it found it, if all are to draw the same.
            rewinds = randomness == "same" and start != starts[-1]
            with flowcompat.random.fork_rng(enabled=rewinds), _Mapping(level):
                result = func(*tree_unflatten(given, structure), **kwargs)
            outputs, layout = tree_flatten(result)
            single = isinstance(result, Tensor) and isinstance(out_dims, tuple) and len(out_dims) == 1
            places = _dim_of_each_leaf("out_dims", out_dims, (result,) if single else result)
            parts.append([_leave(level, *pair) for pair in zip(outputs, places)])
        joined = [x[0] if dim is None or len(x) == 1 else flowcompat.cat(x, dim) for x, dim in zip(zip(*parts), places)]
        return tree_unflatten(joined, layout)

    return mapped
