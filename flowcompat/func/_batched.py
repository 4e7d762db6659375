"""The tensor that stands for one sample inside `vmap`, while it holds them all."""

from __future__ import annotations

import itertools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import flowcompat
from flowcompat._core.autograd.entry import gradients
from flowcompat._core.backend import Shape
from flowcompat._core.tensor import Tensor, become, wrap
from flowcompat.utils._pytree import tree_leaves, tree_map

Function = Callable[..., Any]
_depths = itertools.count()


class Level:
    """One call of `vmap`. The `value` of its batches may be a batch of an enclosing call."""

    def __init__(self, size: int, randomness: str) -> None:
        self.size, self.randomness, self.depth = size, randomness, next(_depths)

    def owns(self, value: Any) -> bool:
        return type(value) is Batched and value.level is self

    def wrap(self, result: Any) -> Any:
        """Batches for the tensors in a result, whose first dimensions run over the samples."""
        if isinstance(result, Tensor):
            batch = become(wrap(_NoElements(tuple(result.shape[1:])), result._kind.dense), Batched)
            batch.value, batch.level = result, self
            return batch
        return type(result)([self.wrap(each) for each in result]) if isinstance(result, (tuple, list)) else result

    def whole(self, tensor: Any) -> Tensor:
        """All samples along the first dimension: a tensor that is the same for each is repeated, with no copy."""
        return tensor.value if self.owns(tensor) else tensor.expand(self.size, *tensor.shape)

    def aligned(self, value: Any, rank: int) -> Any:
        """`value`, ready to broadcast against others whose samples have up to `rank` dimensions."""
        if not self.owns(value):
            return value
        missing = rank - value.ndim
        return value.value[(slice(None), *[None] * missing)] if missing else value.value

    def each_sample(self, function: Function, args: Any, kwargs: Any, writes: bool = False) -> list[Any]:
        """The results of calling `function` on one sample after another."""
        batches = {id(leaf): leaf.value for leaf in tree_leaves((args, kwargs)) if self.owns(leaf)}
        # One node for all the samples makes backward cheaper, but its views may not be written to.
        samples = {key: value if writes else value.unbind(0) for key, value in batches.items()}

        def call(index: int) -> Any:
            given = tree_map(lambda leaf: samples[id(leaf)][index] if self.owns(leaf) else leaf, (args, kwargs))
            return function(*given[0], **given[1])

        return [call(index) for index in range(self.size)]

    def gathered(self, name: str, results: Sequence[Any]) -> Any:
        """One result with batches in it, from one for each sample."""
        first = results[0] if results else None
        if isinstance(first, (tuple, list)):
            return type(first)([self.gathered(name, column) for column in zip(*results)])
        if isinstance(first, Tensor) and all(each.shape == first.shape for each in results):
            return self.wrap(flowcompat.stack(results))
        if isinstance(first, Tensor) or not results or any(each != first for each in results):
            raise RuntimeError(f"vmap: cannot batch {name}, whose samples do not give results of one shape")
        return first


def physical(tensor: Any) -> Tensor:
    """The ordinary tensor under any number of batches."""
    return physical(tensor.value) if type(tensor) is Batched else tensor


def innermost(values: Any) -> Level:
    """The level of the latest `vmap` that has a batch among `values`."""
    return max((leaf.level for leaf in tree_leaves(values) if type(leaf) is Batched), key=lambda level: level.depth)


class _NoElements:
    """In place of a batch's array: it has the shape of a sample, and refuses code that would read the data."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.ndim, self.size = shape, len(shape), math.prod(shape)

    def __getattr__(self, name: str) -> Any:
        raise RuntimeError("vmap: the data of a batched Tensor cannot be accessed directly, as it has no storage")


class Batched(Tensor):
    """Its shape is a sample's. Autograd records what is done to `value`, and knows nothing of the batch."""

    value: Tensor
    level: Level
    dispatch: Function  # runs an op; `_vmap` supplies it

    @classmethod
    def __torch_function__(cls, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls.dispatch(innermost((args, kwargs)), func, args, kwargs or {})

    @property
    def requires_grad(self) -> bool:
        return self.value.requires_grad

    @property
    def data(self) -> Tensor:
        return self.detach()

    def __repr__(self) -> str:
        return f"BatchedTensor(bdim=0, value=\n{self.value!r}\n)"

    @staticmethod
    def _map_function(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """`function.apply`, by the autograd Function's own `vmap` if it has one."""
        level = innermost(args)
        if not hasattr(function, "vmap"):
            return level.gathered(function.__name__, level.each_sample(function.apply, args, kwargs, writes=True))
        info = types.SimpleNamespace(batch_size=level.size, randomness=level.randomness)
        in_dims = tree_map(lambda leaf: 0 if level.owns(leaf) else None, tuple(args))
        wholes = tree_map(lambda leaf: leaf.value if level.owns(leaf) else leaf, tuple(args))
        result, out_dims = function.vmap(info, in_dims, *wholes, **kwargs)
        if not isinstance(out_dims, (tuple, list)):
            out_dims = tree_map(lambda leaf: out_dims, result)
        return tree_map(lambda leaf, dim: leaf if dim is None else level.wrap(leaf.movedim(dim, 0)), result, out_dims)

    @staticmethod
    def _map_gradients(outputs: Any, inputs: Any, seeds: Any, retain_graph: bool, create_graph: bool) -> list[Any]:
        """Samples do not affect each other, so where each has inputs of its own, one pass serves them all."""
        level = innermost((outputs, inputs, seeds))
        if any(seed is None and output.numel() != 1 for output, seed in zip(outputs, seeds)):
            raise RuntimeError("grad can be implicitly created only for scalar outputs")
        seeds = [flowcompat.ones_like(output) if seed is None else seed for output, seed in zip(outputs, seeds)]
        wholes = [each.value if level.owns(each) else each for each in inputs]
        if all(map(level.owns, inputs)):
            with flowcompat.enable_grad():
                outputs = [level.whole(output) for output in outputs]
            return level.wrap(gradients(outputs, wholes, list(map(level.whole, seeds)), retain_graph, create_graph))

        def one_pass(outputs: Any, seeds: Any) -> list[Any]:
            return gradients(outputs, wholes, seeds, True, create_graph)

        with flowcompat.enable_grad():
            columns: list[Any] = list(zip(*level.each_sample(one_pass, (outputs, seeds), {})))
        for place, column in enumerate(columns):
            if level.owns(inputs[place]) and column[0] is not None:
                columns[place] = [whole[index] for index, whole in enumerate(column)]
        return [level.gathered("grad", column) for column in columns]
