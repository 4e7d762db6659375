"""Derivatives as functions, of arguments that may be nested in tuples, lists and dicts."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import flowcompat
from flowcompat._core.autograd.graph import AccumulateGrad, Node, edge_of
from flowcompat._core.state import setting, state
from flowcompat._core.tensor import Tensor
from flowcompat.autograd._linearization import Linearization, tracked
from flowcompat.func._batched import Function, Level, physical
from flowcompat.func._vmap import active_levels
from flowcompat.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

Argnums = int | tuple[int, ...]


def _variable(input: Tensor, levels: Sequence[Level], keeps_history: bool) -> Tensor:
    """`tracked`, once for each sample of each enclosing `vmap`, so that each gets a gradient of its own."""
    if not levels:
        return tracked(input, keeps_history)
    with setting(grad=True):
        return levels[-1].wrap(_variable(levels[-1].whole(input), levels[:-1], keeps_history))


def _node_of(tensor: Any) -> Node | None:
    edge = edge_of(physical(tensor))
    return edge and edge[0]


def _has_other_leaves(outputs: Sequence[Tensor], variables: Sequence[Tensor]) -> bool:
    """Whether the outputs depend on tensors that require grad, apart from leaves made for this derivative."""
    seen: set[Node | None] = {None, *[node for node in map(_node_of, variables) if isinstance(node, AccumulateGrad)]}
    stack = list(map(_node_of, outputs))
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            if isinstance(node, AccumulateGrad):
                return True
            seen.add(node)
            stack.extend(edge[0] for edge in node.edges if edge)
    return False


class _Call(Linearization):
    """A recorded call of a function. Its results keep a history only if something outside could differentiate them."""

    def __init__(self, name: str, func: Function, primals: Any, has_aux: bool, strict: bool = False) -> None:
        leaves, self.input_structure = tree_flatten(primals)
        for leaf in leaves:
            if not isinstance(leaf, Tensor):
                raise ValueError(f"{name}: Thing passed to transform API must be Tensor, got {type(leaf)}")
        self.name, self.levels = name, active_levels()
        variables = [_variable(leaf, self.levels, state.grad) for leaf in leaves]
        with setting(grad=True):
            result = func(tree_unflatten(variables, self.input_structure))
        if has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise RuntimeError(f"{name}: output of function f should be a tuple: (output, aux) if has_aux is True")
        result, aux = result if has_aux else (result, None)
        outputs, self.output_structure = tree_flatten(result)
        if not outputs or not all(isinstance(output, Tensor) for output in outputs):
            raise RuntimeError(f"{name}: Expected f(*args) to return only tensors, got {type(result)}")
        extras = [leaf for leaf in tree_leaves(aux) if isinstance(leaf, Tensor)]
        self.is_nested = state.grad and _has_other_leaves([*outputs, *extras], variables)
        shown: Any = (result, aux) if self.is_nested else tree_map_only(Tensor, flowcompat.detach, (result, aux))
        self.result, self.aux = shown
        super().__init__(outputs, variables, self.is_nested, strict)

    def _variable_like(self, tensor: Tensor) -> Tensor:
        return _variable(tensor, self.levels, keeps_history=False)

    def apply(self, vectors: Any, backwards: bool) -> Any:
        """`pull` or `push`, on nested vectors."""
        leaves, structure = tree_flatten(vectors)
        models, expected = (self.outputs, self.output_structure) if backwards else (self.inputs, self.input_structure)
        if structure != expected or any(leaf.shape != model.shape for leaf, model in zip(leaves, models)):
            counterpart = "outputs" if backwards else "primals"
            raise RuntimeError(
                f"{self.name}: Expected vectors with the pytree structure and shapes of the {counterpart}"
            )
        linear = self if backwards else self._transposed
        linear.create_graph = state.grad and (self.is_nested or any(leaf.requires_grad for leaf in leaves))
        if backwards:
            return tree_unflatten(self.pull(leaves), self.input_structure)
        return tree_unflatten(self.push(leaves), self.output_structure)


def _call_at(name: str, func: Function, argnums: Argnums, has_aux: bool, args: Any, kwargs: Any) -> _Call:
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    if not numbers or not all(isinstance(number, int) and -len(args) <= number < len(args) for number in numbers):
        raise RuntimeError(f"{name}: Got argnums={argnums}, but there are {len(args)} positional inputs")
    places = [number % len(args) for number in numbers]
    if len(set(places)) < len(places):
        raise RuntimeError(f"{name}: argnums elements must be unique, got {argnums}")

    def partial(chosen: Any) -> Any:
        replaced = dict(zip(places, chosen if isinstance(argnums, tuple) else (chosen,)))
        return func(*[replaced.get(place, arg) for place, arg in enumerate(args)], **kwargs)

    primals = tuple(args[place] for place in places)
    return _Call(name, partial, primals if isinstance(argnums, tuple) else primals[0], has_aux)


def grad_and_value(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A function that gives the gradient of the scalar `func` by the arguments `argnums`, and `func`'s result."""

    @functools.wraps(func, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        call = _call_at("grad_and_value(f)(*args)", func, argnums, has_aux, args, kwargs)
        if not isinstance(call.result, Tensor) or call.result.ndim:
            raise RuntimeError(
                f"{call.name}: Expected f(*args) to return a scalar Tensor. Maybe you wanted vjp or jacrev?"
            )
        slopes = call.pull([flowcompat.ones_like(call.result)], retain_graph=False)
        return tree_unflatten(slopes, call.input_structure), (call.result, call.aux) if has_aux else call.result

    return differentiated


def grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A function that gives the gradient of the scalar `func`; with `has_aux`, also `func`'s second result."""

    @functools.wraps(func, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        slopes, result = grad_and_value(func, argnums, has_aux)(*args, **kwargs)
        return (slopes, result[1]) if has_aux else slopes

    return differentiated


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`func(*primals)`, and a function that multiplies cotangents by its Jacobian."""
    call = _Call("vjp(f, *primals)", lambda given: func(*given), primals, has_aux)

    def pullback(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        """It can always be called again, whatever `retain_graph` says."""
        with setting(grad=state.grad if create_graph is None else create_graph):
            return call.apply(cotangents, backwards=True)

    return (call.result, pullback, call.aux) if has_aux else (call.result, pullback)


def jvp(func: Function, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False) -> tuple[Any, ...]:
    """`func(*primals)`, and its Jacobian times `tangents`. It takes two backward passes, one through the other."""
    if not isinstance(primals, tuple):
        raise RuntimeError("jvp(f, primals, tangents): Expected primals to be a tuple.")
    call = _Call("jvp(f, primals, tangents)", lambda given: func(*given), primals, has_aux, strict)
    pushed = call.apply(tangents, backwards=False)
    return (call.result, pushed, call.aux) if has_aux else (call.result, pushed)


def linearize(func: Function, *primals: Any) -> tuple[Any, Function]:
    """`func(*primals)`, and a function that multiplies its Jacobian by tangents without calling it again."""
    call = _Call("linearize(f, *primals)", lambda given: func(*given), primals, has_aux=False)
    return call.result, lambda *tangents: call.apply(tangents, backwards=False)


def _jacobian(name: str, func: Function, argnums: Argnums, has_aux: bool) -> Function:
    @functools.wraps(func, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        call = _call_at(name, func, argnums, has_aux, args, kwargs)
        if any(each.is_complex() for each in (*call.inputs, *call.outputs)):
            raise RuntimeError(f"{name}: Expected all inputs and outputs to be real but received a complex tensor")
        blocks = call.by_rows() if name == "jacrev" else call.by_columns()
        matrix = tree_unflatten([tree_unflatten(row, call.input_structure) for row in blocks], call.output_structure)
        return (matrix, call.aux) if has_aux else matrix

    return differentiated


def jacrev(func: Function, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None) -> Function:
    """A function that gives the Jacobian of `func`, one row at a time, which is within any `chunk_size`."""
    if chunk_size is not None and chunk_size < 1:
        raise ValueError("jacrev: `chunk_size` should be greater than 0.")
    return _jacobian("jacrev", func, argnums, has_aux)


def jacfwd(func: Function, argnums: Argnums = 0, has_aux: bool = False, *, randomness: str = "error") -> Function:
    """A function that gives the Jacobian of `func`, one column at a time. `func` runs once, so all share its draws."""
    if randomness not in ("error", "same"):
        raise NotImplementedError(f"jacfwd: the columns cannot have randomness={randomness!r}; use 'same'")
    return _jacobian("jacfwd", func, argnums, has_aux)


def hessian(func: Function, argnums: Argnums = 0) -> Function:
    """A function that gives the second derivatives of `func`."""
    return jacrev(jacrev(func, argnums), argnums)
