"""Turns an op's gradient rules into graph nodes. The names of a rule's parameters say what is saved for it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flowcompat._core.autograd.graph import Gradients, Node, SavedTensor, edge_of, node_class, set_history
from flowcompat._core.tensor import Tensor

Rule = Callable[..., Any]
Rules = Mapping[str, Rule] | Rule

_FACTS: dict[str, Callable[[Any], Any]] = {
    "shape": lambda tensor: tensor._array.shape,
    "dtype": lambda tensor: tensor._kind.dtype,
    "strides": lambda tensor: tensor._layout()[1],
    "offset": lambda tensor: tensor.storage_offset(),
}
_GIVEN = ("grad", "needs")  # supplied by the backward pass, not saved
_TORCH_NAMES = {"self": "input", "self_sym_sizes": "input_shape"}


def parameters_of(function: Callable[..., Any]) -> list[str]:
    """The positional parameters, with `*rest` last. Far quicker than `inspect.signature`, which matters at import."""
    code = function.__code__
    names = list(code.co_varnames[: code.co_argcount])
    if code.co_flags & 0x04:
        names.append(f"*{code.co_varnames[code.co_argcount + code.co_kwonlyargcount]}")
    return names


class Derivative:
    """The gradient rules of one op.

    `rules` maps a parameter's name to the rule for its gradient. Or it is one rule that returns a gradient for each
    parameter up to the last tensor, and may take `needs`, which says which of them are wanted.
    """

    def __init__(self, name: str, parameters: Sequence[str], rules: Rules) -> None:
        self.name = name
        self.places: dict[str, int | slice] = {
            parameter.lstrip("*"): slice(place, None) if parameter[0] == "*" else place
            for place, parameter in enumerate(parameters)
        }
        self.joint = None if isinstance(rules, Mapping) else (rules, parameters_of(rules))
        by_name = rules if isinstance(rules, Mapping) else {}
        self.separate = {
            place: (by_name[parameter], parameters_of(by_name[parameter]))
            for place, parameter in enumerate(parameters)
            if parameter in by_name
        }
        if len(self.separate) != len(by_name):
            raise TypeError(f"{name}: the gradients {list(by_name)} are not all among the parameters {parameters}")
        self._plans: dict[tuple[int, ...], tuple[list[Any], list[str]]] = {}

    def _plan(self, places: tuple[int, ...]) -> tuple[list[tuple[str, Any, Any]], list[str]]:
        """What to save for the gradients at `places`: (name, where, fact) of arguments, and which results."""
        rules = [self.joint] if self.joint else [self.separate[place] for place in places]
        wanted = {name for _, names in rules for name in names if name not in _GIVEN}
        items, results = [], [name for name in wanted if name.partition("_")[0] == "result"]
        for name in wanted.difference(results):
            owner, _, fact = name.rpartition("_")
            items.append(
                (name, self.places[name], None) if name in self.places else (name, self.places[owner], _FACTS[fact])
            )
        self._plans[places] = items, results
        return self._plans[places]

    def begin(self, args: Sequence[Any], overwritten: Tensor | None = None) -> OpNode | None:
        """The node for a call, or None if no gradient flows. Call it before the op changes `overwritten`."""
        places, edges, wanted = [], [], []
        for place, arg in enumerate(args):
            if isinstance(arg, Tensor) and (self.joint or place in self.separate):
                edge = edge_of(arg)
                places.append(place)
                edges.append(edge)
                if edge is not None:
                    wanted.append(place)
        if not wanted:
            return None
        if overwritten is not None and places[0] != 0:  # CopySlices counts on the first edge being the old value
            places.insert(0, 0)
            edges.insert(0, None)
        node = node_class(self.name, OpNode)(edges)
        key = () if self.joint else tuple(wanted)
        items, node.results_to_save = self._plans.get(key) or self._plan(key)
        node.derivative, node.places, node.arity = self, places, len(args)
        node.saved = {name: _keep(args[where], fact, overwritten) for name, where, fact in items}
        return node


def _keep(value: Any, fact: Callable[[Any], Any] | None, overwritten: Tensor | None) -> Any:
    if isinstance(value, Tensor):
        if fact is not None:
            return fact(value)
        if overwritten is not None and (value is overwritten or value._storage is overwritten._settle()):
            return SavedTensor(snapshot(value))
        return SavedTensor(value)
    if type(value) in (tuple, list) and any(isinstance(item, Tensor) for item in value):
        return _SavedSequence(_keep(item, fact, overwritten) for item in value)
    return value


def snapshot(tensor: Tensor) -> Tensor:
    """A copy of the elements that stands at the same place in the graph."""
    copy, edge = tensor.detach().clone(), edge_of(tensor)
    if edge is not None:
        set_history(copy, *edge)
    return copy


class _SavedSequence(tuple[Any, ...]):
    def unpack(self, node: Node) -> tuple[Any, ...]:
        return tuple(_restore(item, node) for item in self)


def _restore(value: Any, node: Node) -> Any:
    return value.unpack(node) if type(value) in (SavedTensor, _SavedSequence) else value


class OpNode(Node):
    derivative: Derivative
    places: list[int]  # of each edge among the op's arguments
    arity: int
    saved: dict[str, Any]
    results_to_save: list[str]  # "result" for all, or "result_1" for one of several
    several = False  # whether the op returns a tuple

    def finish(self, result: Tensor | Sequence[Tensor], attach: bool = True) -> None:
        """Take the op's result as this node's outputs. `attach` is False if the caller sets their history."""
        self.several = not isinstance(result, Tensor)
        results = [result] if isinstance(result, Tensor) else result
        outputs: list[Any] = []
        self.outputs = outputs
        for output_nr, tensor in enumerate(results):
            dtype = tensor._kind.dtype
            differentiable = dtype.is_floating_point or dtype.is_complex
            outputs.append((tensor._array.shape, tensor._kind) if differentiable else None)
            if differentiable and attach:
                set_history(tensor, self, output_nr)
        for name in self.results_to_save:
            if name == "result" and self.several:
                self.saved[name] = _SavedSequence(SavedTensor(each, place) for place, each in enumerate(results))
            else:
                place = int(name.partition("_")[2] or 0)
                self.saved[name] = SavedTensor(results[place], place)

    def _value(self, name: str) -> Any:
        if name not in self.saved:
            raise RuntimeError(
                "Trying to backward through the graph a second time (or directly access saved tensors after they "
                "have already been freed). Specify retain_graph=True on the first call if you need to."
            )
        value = self.saved[name]
        return value.unpack(self) if type(value) in (SavedTensor, _SavedSequence) else value

    def apply(self, grads: Gradients, needed: Sequence[bool]) -> Gradients:
        known: dict[str, Any] = {"grad": grads[0]}
        if self.several:
            known["grad"] = tuple(self.zeros(place) if grad is None else grad for place, grad in enumerate(grads))

        def call(rule: Rule, names: list[str]) -> Any:
            for name in names:
                if name not in known:
                    known[name] = self._value(name)
            return rule(*[known[name] for name in names])

        joint, separate = self.derivative.joint, self.derivative.separate
        if joint is None:
            pairs = zip(self.places, needed)
            return [call(*separate[place]) if need and place in separate else None for place, need in pairs]
        needs = known["needs"] = [False] * self.arity
        for place, need in zip(self.places, needed):
            needs[place] = need
        results = call(*joint)
        return [results[place] if need else None for place, need in zip(self.places, needed)]

    def release(self) -> None:
        saved = self.saved
        for name, value in list(saved.items()):
            if type(value) is SavedTensor or (type(value) is _SavedSequence and _holds_tensor(value)):
                del saved[name]

    def __getattr__(self, attribute: str) -> Any:
        """`_saved_dim` and the like, which pruning tools read."""
        name = attribute.removeprefix("_saved_")
        name = _TORCH_NAMES.get(name, name)
        if not attribute.startswith("_saved_") or name not in self.saved:
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{attribute}'")
        value = self._value(name)
        return value % 2**64 if name == "dim" and type(value) is int else value  # torch's reads as unsigned


def _holds_tensor(value: Any) -> bool:
    return type(value) is SavedTensor or (type(value) is _SavedSequence and any(map(_holds_tensor, value)))
