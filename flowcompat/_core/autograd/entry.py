"""`backward` and `grad`: check what the caller gave, and start the engine."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from flowcompat._core.autograd.engine import BackwardPass
from flowcompat._core.autograd.graph import Edge, edge_of, grad_fn
from flowcompat._core.dispatch import EXPORTS
from flowcompat._core.state import interception
from flowcompat._core.tensor import Tensor, allocate


def _listed(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    return [value] if isinstance(value, Tensor) or hasattr(value, "output_nr") else list(value)


def _edge(value: Any) -> Edge | None:
    """For a tensor, or for a `GradientEdge`."""
    return edge_of(value) if isinstance(value, Tensor) else (value.node, value.output_nr)


def _roots(outputs: Any, grads: Any) -> tuple[list[Edge], list[Tensor]]:
    outputs = _listed(outputs)
    grads = [None] * len(outputs) if grads is None else _listed(grads)
    if len(grads) != len(outputs):
        raise RuntimeError(f"got {len(outputs)} tensors and {len(grads)} gradients")
    edges, seeds = [], []
    for place, (output, seed) in enumerate(zip(outputs, grads)):
        edge = _edge(output)
        if edge is None or (expected := edge[0].outputs[edge[1]]) is None:
            raise RuntimeError(f"element {place} of tensors does not require grad and does not have a grad_fn")
        shape, kind = expected
        if seed is None:
            if any(size != 1 for size in shape):
                raise RuntimeError("grad can be implicitly created only for scalar outputs")
            if kind.dtype.is_complex:
                raise RuntimeError(f"grad can be implicitly created only for real scalar outputs but got {kind.dtype}")
            seed = allocate(shape, kind.dtype, kind.backend).fill_(1)
        elif not isinstance(seed, Tensor):
            raise TypeError(f"gradients can be either Tensors or None, but got {type(seed).__name__}")
        elif seed.shape != shape:
            raise RuntimeError(
                f"Mismatch in shape: grad_output[{place}] has a shape of {seed.shape} "
                f"and output[{place}] has a shape of torch.Size({list(shape)})."
            )
        elif seed.dtype.is_complex != kind.dtype.is_complex:
            raise RuntimeError(f"grad_output[{place}] has a dtype of {seed.dtype} and output[{place}] {kind.dtype}")
        edges.append(edge)
        seeds.append(seed)
    return edges, seeds


def _targets(inputs: Sequence[Any]) -> list[Any]:
    if not inputs:
        raise RuntimeError("`inputs` argument to `backward()` or `grad()` cannot be empty.")
    edges = [_edge(each) for each in inputs]
    if None in edges:
        raise RuntimeError("One of the differentiated Tensors does not require grad")
    return edges


def backward(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    """Add the gradient of `tensors` to the `.grad` of every leaf, or of `inputs` alone."""
    roots, seeds = _roots(tensors, grad_tensors)
    targets = None
    if inputs is not None:
        inputs = _listed(inputs)
        targets = _targets(inputs)
        for each in inputs:
            if isinstance(each, Tensor) and grad_fn(each) is not None:
                each.retain_grad()
    BackwardPass(roots, targets, False, create_graph if retain_graph is None else retain_graph).run(seeds, create_graph)


def grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> Any:
    """The gradients of `outputs` with respect to `inputs`, in a dict if those are in one."""
    if materialize_grads and allow_unused is False:
        raise ValueError("Expected allow_unused to be True or not passed when materialize_grads=True, but got: False.")
    if not only_inputs:
        warnings.warn(
            "only_inputs=False is no longer served; use backward() to fill .grad.", FutureWarning, stacklevel=2
        )
    outputs, targets = _listed(outputs), _listed(inputs)
    seeds: list[Any] = [None] * len(outputs) if grad_outputs is None else _listed(grad_outputs)
    retain_graph = create_graph if retain_graph is None else retain_graph
    found = (_gradients_by_row if is_grads_batched else gradients)(outputs, targets, seeds, retain_graph, create_graph)
    for place, result in enumerate(found):
        if result is None and materialize_grads:
            rows = seeds[0].shape[:1] if is_grads_batched else ()
            found[place] = targets[place].new_zeros((*rows, *targets[place].shape)).requires_grad_(create_graph)
        elif result is None and not allow_unused:
            raise RuntimeError(
                f"The differentiated Tensor at index {place} appears to not have been used in the graph. "
                "Set allow_unused=True if this is the desired behavior."
            )
    return dict(zip(inputs, found)) if isinstance(inputs, Mapping) else tuple(found)


def gradients(
    outputs: Sequence[Any], inputs: Sequence[Any], seeds: Sequence[Any], retain_graph: bool, create_graph: bool
) -> list[Any]:
    """`grad` on lists, with None for an input that was not used."""
    if interception.holds:
        for each in (*outputs, *inputs, *seeds):
            if hasattr(type(each), "_map_gradients"):  # a batch inside `vmap`
                return each._map_gradients(outputs, inputs, seeds, retain_graph, create_graph)
    roots, seeds = _roots(outputs, seeds)
    return BackwardPass(roots, _targets(inputs), True, retain_graph).run(seeds, create_graph)


def _gradients_by_row(
    outputs: Sequence[Any], inputs: Sequence[Any], seeds: Sequence[Any], retain_graph: bool, create_graph: bool
) -> list[Any]:
    """One pass for each row of the seeds, with the results stacked."""
    if any(seed is None or not seed.ndim or len(seed) != len(seeds[0]) for seed in seeds):
        raise RuntimeError("If `is_grads_batched=True`, every grad_output needs a first dimension of the same size")
    count = len(seeds[0])
    rows = [
        gradients(outputs, inputs, [seed[row] for seed in seeds], retain_graph or row < count - 1, create_graph)
        for row in range(count)
    ]
    if not rows:
        return [each.new_zeros((0, *each.shape)) for each in inputs]
    return [None if column[0] is None else EXPORTS[""]["stack"](column) for column in zip(*rows)]
