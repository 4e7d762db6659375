"""The backward pass."""

from __future__ import annotations

import heapq
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from flowcompat._core.autograd.graph import AccumulateGrad, Edge, Gradients, Node, conform, history
from flowcompat._core.state import setting, state
from flowcompat._core.tensor import Tensor


class _Running(threading.local):
    current: BackwardPass | None = None


running = _Running()


class BackwardPass:
    """One walk from `roots`. With `targets`, only the nodes on the way to them run.

    If `capture` is set, the targets' gradients are returned. Otherwise they are added to the leaves' `.grad`.
    """

    def __init__(self, roots: Sequence[Edge], targets: Sequence[Edge] | None, capture: bool, retain_graph: bool):
        self.roots, self.targets, self.capture, self.retain_graph = roots, targets, capture, retain_graph
        self.callbacks: list[Callable[[], Any]] = []  # run once the pass has ended
        self.buffers: dict[Node, list[Tensor | None]] = {}
        self.captured: dict[Edge, Tensor | None] = {}
        self.waiting = self._count_consumers()
        self.target_nodes = {node for node, _ in targets or ()}
        self.useful = None if targets is None else self._leading_to_targets()

    def _count_consumers(self) -> dict[Node, int]:
        waiting = {node: 0 for node, _ in self.roots}
        stack = list(waiting)
        while stack:
            for edge in stack.pop().edges:
                if edge is not None:
                    node = edge[0]
                    if node not in waiting:
                        stack.append(node)
                    waiting[node] = waiting.get(node, 0) + 1
        return waiting

    def _leading_to_targets(self) -> set[Node]:
        consumers: dict[Node, list[Node]] = {node: [] for node in self.waiting}
        for node in self.waiting:
            for edge in filter(None, node.edges):
                consumers[edge[0]].append(node)
        useful = self.target_nodes & consumers.keys()
        stack = list(useful)
        while stack:
            fresh = set(consumers[stack.pop()]) - useful
            useful |= fresh
            stack.extend(fresh)
        return useful

    def reaches(self, node: Node | None) -> bool:
        """Whether this pass computes the gradients that go to `node`."""
        return node in (self.waiting if self.useful is None else self.useful)

    def run(self, seeds: Sequence[Tensor], create_graph: bool) -> list[Tensor | None]:
        outer, running.current = running.current, self
        try:
            with setting(grad=create_graph, handlers=False, autocast=None):
                for edge, seed in zip(self.roots, seeds):
                    self._deliver(edge, conform(seed, edge, edge[0]))
                ready = [(-node.order, node) for node in self.buffers if not self.waiting[node]]
                heapq.heapify(ready)
                while ready:
                    node = heapq.heappop(ready)[1]
                    self._step(node)
                    for following in node.edges:
                        if following is not None:
                            self.waiting[following[0]] -= 1
                            if not self.waiting[following[0]]:
                                heapq.heappush(ready, (-following[0].order, following[0]))
            for callback in self.callbacks:
                callback()
        finally:
            running.current = outer
        return [self.captured.get(edge) for edge in self.targets or ()]

    def _deliver(self, edge: Edge, grad: Tensor) -> None:
        node, place = edge
        buffer = self.buffers.get(node)
        if buffer is None:
            buffer = self.buffers[node] = [None] * len(node.outputs)
        earlier = buffer[place]
        buffer[place] = grad if earlier is None else earlier + grad

    def _step(self, node: Node) -> None:
        grads, useful = self.buffers.pop(node, None), self.useful
        if useful is not None and node not in useful:
            return
        if grads is None:
            grads = [None] * len(node.outputs)
        if node.tensor_hooks or node.retained or (type(node) is AccumulateGrad and node.variable._autograd.hooks):
            self._show_to_tensors(node, grads)
        needed = [edge is not None and (useful is None or edge[0] in useful) for edge in node.edges]
        if self.capture and node in self.target_nodes:
            self.captured.update(((node, place), grad) for place, grad in enumerate(grads))
            if not any(needed):
                return
        if node.pre_hooks:
            grads = list(_through_hooks(node.pre_hooks, tuple(grads)))
        results: Any = list(_apply(node, grads, needed))
        for place, edge in enumerate(node.edges):
            if results[place] is not None:
                results[place] = conform(results[place], edge, node) if needed[place] and edge else None
        if node.post_hooks:
            results = _through_hooks(node.post_hooks, tuple(results), tuple(grads))
        if state.detect_anomaly and state.anomaly_checks_nan:
            _refuse_nan(node, results)
        if not self.retain_graph:
            node.release()
        for result, edge in zip(results, node.edges):
            if result is not None and edge is not None:
                self._deliver(edge, result)

    def _show_to_tensors(self, node: Node, grads: list[Tensor | None]) -> None:
        """Run the hooks of the node's output tensors, and fill `.grad` of those that retain it."""
        tables = node.tensor_hooks
        if isinstance(node, AccumulateGrad):
            tables = {0: hooks} if (hooks := history(node.variable).hooks) else None
        for place, table in (tables or {}).items():
            if grads[place] is not None:
                grads[place] = _through_hooks(table, grads[place])
        for place, reference in (node.retained or {}).items():
            tensor, grad = reference(), grads[place]
            if tensor is not None and grad is not None:
                record = history(tensor)
                record.grad = grad.clone() if record.grad is None else record.grad + grad


def _apply(node: Node, grads: list[Tensor | None], needed: Sequence[bool]) -> Gradients:
    if type(node) is AccumulateGrad:
        # Passes on several threads may share a leaf.
        record = vars(node.variable._autograd)
        with record.get("lock") or record.setdefault("lock", threading.RLock()):
            return node.apply(grads, needed, _is_exclusive(grads))
    if grads[0] is None and not node.runs_without_gradients and all(grad is None for grad in grads):
        return [None] * len(needed)
    try:
        return node.apply(grads, needed)
    except Exception:
        if node.forward_stack:
            _show_forward_call(node)
        raise


def _through_hooks(hooks: dict[int, Callable[..., Any]], value: Any, *more: Any) -> Any:
    with setting(handlers=True):
        for hook in list(hooks.values()):
            changed = hook(value, *more)
            if changed is None:
                continue
            if isinstance(value, Tensor) and (changed.shape != value.shape or changed.dtype != value.dtype):
                raise RuntimeError(f"hook '{getattr(hook, '__name__', hook)}' has changed the size or type of value")
            if not isinstance(value, Tensor) and len(changed) != len(value):
                raise RuntimeError(f"hook has returned {len(changed)} values, but expected {len(value)}")
            value = changed
    return value


def _is_exclusive(grads: list[Tensor | None]) -> bool:
    """Whether the list holds the only way to reach its tensor's elements, and those are all of its storage."""
    grad = grads[0]
    # Each count includes a local variable or an attribute, and getrefcount's own argument.
    if grad is None or sys.getrefcount(grad) > 3:
        return False
    if grad._storage is None:
        return True
    is_view = grad._base is not None
    if is_view and sys.getrefcount(grad._base) > 2:
        return False
    whole = grad._storage.stamp() is not None and grad._storage.nbytes() == grad.nbytes
    return whole and sys.getrefcount(grad._storage) <= 2 + is_view


def _show_forward_call(node: Node) -> None:
    warnings.warn(f"Error detected in {node.name()}. Its forward call:\n{node.forward_stack}", stacklevel=2)


def _refuse_nan(node: Node, results: Sequence[Tensor | None]) -> None:
    for place, result in enumerate(results):
        if result is not None and result.isnan().any():
            _show_forward_call(node)
            raise RuntimeError(f"Function '{node.name()}' returned nan values in its {place}th output.")
