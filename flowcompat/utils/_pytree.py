"""Nested containers as trees: taking out their leaves, and putting other leaves in."""

from __future__ import annotations

import functools
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import UnionType
from typing import Any, NamedTuple

PyTree = Any
Context = Any
KeyPath = tuple[Any, ...]
FlattenFunc = Callable[[Any], tuple[list[Any], Any]]
UnflattenFunc = Callable[[Iterable[Any], Any], Any]
Predicate = Callable[[Any], bool]


@dataclass(frozen=True)
class SequenceKey:
    """A step into a sequence."""

    idx: int

    def __str__(self) -> str:
        return f"[{self.idx!r}]"

    def get(self, sequence: Any) -> Any:
        return sequence[self.idx]


@dataclass(frozen=True)
class MappingKey:
    """A step into a mapping."""

    key: Any

    def __str__(self) -> str:
        return f"[{self.key!r}]"

    def get(self, mapping: Any) -> Any:
        return mapping[self.key]


@dataclass(frozen=True)
class GetAttrKey:
    """A step to an attribute."""

    name: str

    def __str__(self) -> str:
        return f".{self.name}"

    def get(self, obj: Any) -> Any:
        return getattr(obj, self.name)


class NodeDef(NamedTuple):
    """How to take one type of container apart and rebuild it."""

    type: Any
    flatten_fn: FlattenFunc
    unflatten_fn: UnflattenFunc
    flatten_with_keys_fn: Callable[[Any], tuple[list[tuple[Any, Any]], Any]] | None


SUPPORTED_NODES: dict[Any, NodeDef] = {}


def register_pytree_node(
    cls: Any,
    flatten_fn: FlattenFunc,
    unflatten_fn: UnflattenFunc,
    *,
    serialized_type_name: str | None = None,
    to_dumpable_context: Callable[[Any], Any] | None = None,
    from_dumpable_context: Callable[[Any], Any] | None = None,
    flatten_with_keys_fn: Callable[[Any], Any] | None = None,
) -> None:
    """Treat `cls` as a container. The three arguments about saving serve only `export`, which we lack."""
    if cls in SUPPORTED_NODES:
        raise ValueError(f"{cls} is already registered as pytree node.")
    SUPPORTED_NODES[cls] = NodeDef(cls, flatten_fn, unflatten_fn, flatten_with_keys_fn)


_register_pytree_node = register_pytree_node


def _dict_flatten(mapping: Any) -> tuple[list[Any], Any]:
    return list(mapping.values()), list(mapping.keys())


def _dict_flatten_with_keys(mapping: Any) -> tuple[list[tuple[Any, Any]], Any]:
    return [(MappingKey(key), value) for key, value in mapping.items()], list(mapping.keys())


def _dict_unflatten(values: Iterable[Any], context: Any) -> dict[Any, Any]:
    return dict(zip(context, values))


def _builtin(
    cls: Any, context_of: Callable[[Any], Any], rebuild: UnflattenFunc, keys_of: Callable[[Any], Iterable[Any]]
) -> None:
    def flatten(node: Any) -> tuple[list[Any], Any]:
        return list(node.values() if isinstance(node, dict) else node), context_of(node)

    def flatten_with_keys(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
        children, context = flatten(node)
        return list(zip(keys_of(node), children)), context

    register_pytree_node(cls, flatten, rebuild, flatten_with_keys_fn=flatten_with_keys)


def _positions(node: Any) -> Iterable[SequenceKey]:
    return map(SequenceKey, range(len(node)))


def _keys(node: Any) -> Iterable[MappingKey]:
    return map(MappingKey, node)


_TUPLE_LIKE = object()  # `Size` and the results of ops such as `max`: built from one iterable
_builtin(tuple, lambda _: None, lambda values, _: tuple(values), _positions)
_builtin(list, lambda _: None, lambda values, _: list(values), _positions)
_builtin(deque, lambda node: node.maxlen, deque, _positions)
_builtin(namedtuple, type, lambda values, kind: kind(*values), lambda node: map(GetAttrKey, node._fields))
_builtin(_TUPLE_LIKE, type, lambda values, kind: kind(values), _positions)
_builtin(dict, list, _dict_unflatten, _keys)
_builtin(OrderedDict, list, lambda values, keys: OrderedDict(zip(keys, values)), _keys)
_builtin(
    defaultdict,
    lambda node: [node.default_factory, list(node)],
    lambda values, context: defaultdict(context[0], zip(context[1], values)),
    _keys,
)


def is_namedtuple_instance(obj: object) -> bool:
    """Whether `obj` is an instance of a named tuple class."""
    return isinstance(obj, tuple) and hasattr(obj, "_fields") and hasattr(obj, "_make")


def _node_def(tree: PyTree, is_leaf: Predicate | None = None) -> NodeDef | None:
    if is_leaf is not None and is_leaf(tree):
        return None
    kind = type(tree)
    if kind in SUPPORTED_NODES or not isinstance(tree, tuple):
        return SUPPORTED_NODES.get(kind)
    if is_namedtuple_instance(tree):
        return SUPPORTED_NODES[namedtuple]
    ours = kind.__module__.partition(".")[0] in ("flowcompat", "torch")
    return SUPPORTED_NODES[_TUPLE_LIKE] if ours else None


def _get_node_type(tree: PyTree) -> Any:
    node = _node_def(tree)
    return type(tree) if node is None else node.type


@dataclass
class TreeSpec:
    """The shape of a tree, without its leaves. A leaf's `type` is None."""

    type: Any = None
    context: Any = None
    children_specs: list[TreeSpec] = field(default_factory=list)

    def __hash__(self) -> int:
        return hash((self.type, *self.children_specs))

    def __repr__(self) -> str:
        name = getattr(self.type, "__name__", "tuple")
        return "*" if self.is_leaf() else f"TreeSpec({name}, {self.context}, {self.children_specs})"

    @functools.cached_property
    def num_leaves(self) -> int:
        return 1 if self.is_leaf() else sum(child.num_leaves for child in self.children_specs)

    @property
    def num_children(self) -> int:
        return len(self.children_specs)

    def children(self) -> list[TreeSpec]:
        """The specs one level down."""
        return list(self.children_specs)

    def is_leaf(self) -> bool:
        """Whether this stands for a single leaf."""
        return self.type is None

    def unflatten(self, leaves: Iterable[Any]) -> PyTree:
        """A tree of this shape that holds `leaves`."""
        leaves = list(leaves)
        if len(leaves) != self.num_leaves:
            raise ValueError(f"cannot put {len(leaves)} leaves into {self}, which holds {self.num_leaves}")
        return self._build(iter(leaves))

    def flatten_up_to(self, tree: PyTree) -> list[PyTree]:
        """The parts of `tree` that stand where this spec has leaves."""
        if self.is_leaf():
            return [tree]
        if self.type in (dict, OrderedDict, defaultdict) and type(tree) in (dict, OrderedDict, defaultdict):
            keys = self.context[1] if self.type is defaultdict else self.context
            if tree.keys() != set(keys):
                raise ValueError(f"Node keys mismatch; expected {keys}, but got {list(tree)}.")
            children = [tree[key] for key in keys]
        else:
            node = _node_def(tree)
            if node is None or node.type is not self.type:
                raise ValueError(f"Node type mismatch; expected {self}, but got {type(tree)}.")
            children, context = node.flatten_fn(tree)
            if len(children) != self.num_children:
                raise ValueError(f"Node arity mismatch; expected {self.num_children}, but got {len(children)}.")
            if context != self.context and self.type is not deque:
                raise ValueError(f"Node context mismatch; expected {self.context!r}, but got {context!r}.")
        return [part for spec, child in zip(self.children_specs, children) for part in spec.flatten_up_to(child)]

    def _build(self, leaves: Iterator[Any]) -> PyTree:
        if self.is_leaf():
            return next(leaves)
        children = [child._build(leaves) for child in self.children_specs]
        return SUPPORTED_NODES[self.type].unflatten_fn(children, self.context)


PyTreeSpec = TreeSpec


class LeafSpec(TreeSpec):
    """The spec of a single leaf."""


def _collect(tree: PyTree, is_leaf: Predicate | None, leaves: list[Any]) -> TreeSpec:
    node = _node_def(tree, is_leaf)
    if node is None:
        leaves.append(tree)
        return LeafSpec()
    children, context = node.flatten_fn(tree)
    return TreeSpec(node.type, context, [_collect(child, is_leaf, leaves) for child in children])


def tree_flatten(tree: PyTree, is_leaf: Predicate | None = None) -> tuple[list[Any], TreeSpec]:
    """The leaves of `tree` in order, and its shape."""
    leaves: list[Any] = []
    return leaves, _collect(tree, is_leaf, leaves)


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> PyTree:
    """The inverse of `tree_flatten`."""
    if not isinstance(treespec, TreeSpec):
        raise TypeError(f"tree_unflatten takes leaves and then a TreeSpec, got {type(treespec).__name__}")
    return treespec.unflatten(leaves)


def tree_is_leaf(tree: PyTree, is_leaf: Predicate | None = None) -> bool:
    """Whether `tree` is no container."""
    return _node_def(tree, is_leaf) is None


def tree_leaves(tree: PyTree, is_leaf: Predicate | None = None) -> list[Any]:
    """The leaves of `tree`."""
    return tree_flatten(tree, is_leaf)[0]


def tree_iter(tree: PyTree, is_leaf: Predicate | None = None) -> Iterator[Any]:
    """An iterator over the leaves of `tree`."""
    return iter(tree_leaves(tree, is_leaf))


def arg_tree_leaves(*args: PyTree, **kwargs: PyTree) -> list[Any]:
    """The leaves of all the arguments."""
    return tree_leaves((args, kwargs))


def tree_structure(tree: PyTree, is_leaf: Predicate | None = None) -> TreeSpec:
    """The shape of `tree`."""
    return tree_flatten(tree, is_leaf)[1]


def tree_map(func: Callable[..., Any], tree: PyTree, *rests: PyTree, is_leaf: Predicate | None = None) -> PyTree:
    """A like tree of `func` of each leaf, and of what stands in its place in `rests`."""
    leaves, spec = tree_flatten(tree, is_leaf)
    return spec.unflatten(map(func, leaves, *map(spec.flatten_up_to, rests)))


def tree_map_(func: Callable[..., Any], tree: PyTree, *rests: PyTree, is_leaf: Predicate | None = None) -> PyTree:
    """Call `func` on each leaf for its effect, and return `tree`."""
    leaves, spec = tree_flatten(tree, is_leaf)
    for arguments in zip(leaves, *map(spec.flatten_up_to, rests)):
        func(*arguments)
    return tree


def _only(selector: Any, func: Callable[[Any], Any]) -> Callable[[Any], Any]:
    if isinstance(selector, type | tuple | UnionType):
        return lambda leaf: func(leaf) if isinstance(leaf, selector) else leaf
    return lambda leaf: func(leaf) if selector(leaf) else leaf


def tree_map_only(selector: Any, /, func: Callable[[Any], Any], tree: PyTree, is_leaf: Predicate | None = None) -> Any:
    """`tree_map` over the leaves of some types, or that pass a test."""
    return tree_map(_only(selector, func), tree, is_leaf=is_leaf)


def tree_map_only_(selector: Any, /, func: Callable[[Any], Any], tree: PyTree, is_leaf: Predicate | None = None) -> Any:
    """`tree_map_` over the leaves of some types, or that pass a test."""
    return tree_map_(_only(selector, func), tree, is_leaf=is_leaf)


def tree_all(pred: Predicate, tree: PyTree, is_leaf: Predicate | None = None) -> bool:
    """Whether every leaf passes."""
    return all(map(pred, tree_leaves(tree, is_leaf)))


def tree_any(pred: Predicate, tree: PyTree, is_leaf: Predicate | None = None) -> bool:
    """Whether some leaf passes."""
    return any(map(pred, tree_leaves(tree, is_leaf)))


def tree_all_only(types: Any, /, pred: Predicate, tree: PyTree, is_leaf: Predicate | None = None) -> bool:
    """Whether every leaf of these types passes."""
    return tree_all(lambda leaf: not isinstance(leaf, types) or pred(leaf), tree, is_leaf)


def tree_any_only(types: Any, /, pred: Predicate, tree: PyTree, is_leaf: Predicate | None = None) -> bool:
    """Whether some leaf of these types passes."""
    return tree_any(lambda leaf: isinstance(leaf, types) and pred(leaf), tree, is_leaf)


def tree_leaves_with_path(tree: PyTree, is_leaf: Predicate | None = None) -> list[tuple[KeyPath, Any]]:
    """Each leaf, after the keys that lead to it."""
    node = _node_def(tree, is_leaf)
    if node is None:
        return [((), tree)]
    if node.flatten_with_keys_fn is None:
        raise ValueError(f"{node.type} was registered without flatten_with_keys_fn, so its leaves have no paths")
    children, _ = node.flatten_with_keys_fn(tree)
    return [((key, *path), leaf) for key, child in children for path, leaf in tree_leaves_with_path(child, is_leaf)]


def tree_flatten_with_path(tree: PyTree, is_leaf: Predicate | None = None) -> tuple[list[Any], TreeSpec]:
    """`tree_flatten`, with each leaf's path."""
    return tree_leaves_with_path(tree, is_leaf), tree_structure(tree, is_leaf)


def tree_map_with_path(func: Callable[..., Any], tree: PyTree, *rests: PyTree, is_leaf: Predicate | None = None) -> Any:
    """`tree_map`, with the leaf's path as the first argument."""
    paths = (path for path, _ in tree_leaves_with_path(tree, is_leaf))
    return tree_map(lambda *leaves: func(next(paths), *leaves), tree, *rests, is_leaf=is_leaf)


def keystr(kp: KeyPath) -> str:
    """A path as Python would spell it."""
    return "".join(map(str, kp))


def key_get(obj: PyTree, kp: KeyPath) -> Any:
    """What a path leads to."""
    return functools.reduce(lambda node, key: key.get(node), kp, obj)
