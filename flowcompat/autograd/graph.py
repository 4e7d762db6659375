"""Working with the backward graph itself: its edges, what it saves, and hooks on several tensors."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from flowcompat._compat.modules import module_getattr
from flowcompat._core.autograd.engine import BackwardPass, running
from flowcompat._core.autograd.graph import HookHandle, Node, edge_of
from flowcompat._core.mutation import note_write
from flowcompat._core.state import setting, state
from flowcompat._core.tensor import Tensor

__getattr__ = module_getattr(__name__)


class GradientEdge(NamedTuple):
    """Where a tensor's gradient goes. It can stand for the tensor in `grad` and `backward`."""

    node: Node
    output_nr: int
    ownership_token: Node | None = None


def get_gradient_edge(tensor: Tensor) -> GradientEdge:
    """The edge for the value that `tensor` has now."""
    edge = edge_of(tensor)
    if edge is None:
        raise RuntimeError("It is not possible to get the gradient edge for a Tensor that does not require gradients")
    return GradientEdge(*edge)


def increment_version(tensor: Tensor | Iterable[Tensor]) -> None:
    """Report a write that was made behind our back, such as through `data_ptr()`."""
    for each in [tensor] if isinstance(tensor, Tensor) else tensor:
        note_write(each)


class saved_tensors_hooks:
    """A block whose saved tensors are stored as `pack_hook(tensor)`, and fetched through `unpack_hook`."""

    def __init__(self, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Tensor]) -> None:
        self.pack_hook, self.unpack_hook = pack_hook, unpack_hook
        self._outer: list[Any] = []

    def __enter__(self) -> None:
        if state.saved_tensor_hooks_refusal is not None:
            raise RuntimeError(state.saved_tensor_hooks_refusal)
        self._outer.append(state.saved_tensor_hooks)
        state.saved_tensor_hooks = self.pack_hook, self.unpack_hook

    def __exit__(self, *exception: object) -> None:
        state.saved_tensor_hooks = self._outer.pop()


class save_on_cpu(saved_tensors_hooks):
    """A block whose saved tensors wait in host memory."""

    def __init__(self, pin_memory: bool = False, device_type: str = "cuda") -> None:
        def pack(tensor: Tensor) -> tuple[Any, Tensor]:
            host = tensor.detach().cpu()
            return tensor.device, host.pin_memory() if pin_memory and tensor.device.type == device_type else host

        super().__init__(pack, lambda packed: packed[1].to(packed[0]))


@contextlib.contextmanager
def disable_saved_tensors_hooks(error_message: str) -> Iterator[None]:
    """A block in which using `saved_tensors_hooks` raises `error_message`."""
    if state.saved_tensor_hooks is not None:
        raise RuntimeError(error_message)
    with setting(saved_tensor_hooks_refusal=error_message):
        yield


class _MultiHandle:
    def __init__(self, handles: Sequence[HookHandle]) -> None:
        self.handles = handles

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def register_multi_grad_hook(tensors: Sequence[Tensor], fn: Callable[[Any], None], *, mode: str = "all") -> Any:
    """Call `fn` once in a pass: with all the gradients that it computes for `tensors`, or with the first ("any")."""
    if mode not in ("all", "any"):
        raise ValueError(f"Expects mode to be one of ('all', 'any') but got {mode}")
    if mode == "any":
        tensors = [tensor for tensor in tensors if tensor.requires_grad]
    # Held weakly, since the nodes hold the hooks. A leaf's node is looked up when needed: it lives only in a graph.
    sources = [weakref.ref(tensor.grad_fn or tensor) for tensor in tensors]
    arrived: weakref.WeakKeyDictionary[BackwardPass, dict[int, Tensor | None]] = weakref.WeakKeyDictionary()

    def is_expected(walk: BackwardPass, source: Any) -> bool:
        return walk.reaches(get_gradient_edge(source).node if isinstance(source, Tensor) else source)

    def hook_for(place: int) -> Callable[[Tensor], None]:
        def hook(grad: Tensor) -> None:
            walk = running.current
            assert walk is not None
            grads = arrived.setdefault(walk, {})
            grads[place] = grad if mode == "all" else None
            if mode == "any":
                if len(grads) == 1:
                    fn(grad)
            elif len(grads) == sum(is_expected(walk, source()) for source in sources):
                fn([grads.pop(each, None) for each in range(len(sources))])

        return hook

    return _MultiHandle([tensor.register_hook(hook_for(place)) for place, tensor in enumerate(tensors)])
