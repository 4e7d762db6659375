"""Counting the arithmetic of products and convolutions in a forward pass."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

from flowcompat import Tensor
from flowcompat.nn import Module
from flowcompat.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from flowcompat.overrides import TorchFunctionMode


def _product(result: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> int:
    return result.numel() * input.shape[-1]


def _added_product(result: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> int:
    return _product(result, args[0] if args else kwargs["mat1" if "mat1" in kwargs else "batch1"])


def _convolution(result: Tensor, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> int:
    return result.numel() * math.prod(weight.shape[1:])


def _transposed_convolution(result: Tensor, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> int:
    return _convolution(input, result, weight)


def _attention(result: Tensor, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> int:
    return (query.numel() + result.numel()) * key.shape[-2]


_MULTIPLICATIONS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(["linear", "matmul", "__matmul__", "mm", "bmm"], _product),
    **dict.fromkeys(["addmm", "baddbmm"], _added_product),
    **{f"conv{rank}d": _convolution for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": _transposed_convolution for rank in (1, 2, 3)},
    "scaled_dot_product_attention": _attention,
}
# These have products inside, where a mode cannot see.
_OPAQUE = {"backward", "bilinear", "einsum", "grad", "multi_head_attention_forward", "tensordot"}


class FlopCounterMode(TorchFunctionMode):
    """Counts two operations for each multiplication in its block, in total and by module."""

    def __init__(self, mods: None = None, depth: int = 2, display: bool = True) -> None:
        if mods is not None:
            warnings.warn("FlopCounterMode finds the modules by itself: `mods` is not needed", stacklevel=2)
        self.depth, self.display = depth, display
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._names: dict[Module, str] = {}
        self._running = ["Global"]
        self._hooks = ExitStack()

    def __enter__(self) -> Self:
        self._counts.clear()
        self._hooks.enter_context(register_module_forward_pre_hook(self._enter_module))
        self._hooks.enter_context(register_module_forward_hook(self._leave_module, always_call=True))
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self._hooks.close()
        if self.display:
            print(self.get_table())

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.__name__
        if name in _MULTIPLICATIONS:
            for module in set(self._running):
                self._counts[module][name] += 2 * _MULTIPLICATIONS[name](result, *args, **(kwargs or {}))
        elif name in _OPAQUE:
            warnings.warn(f"flowcompat's FlopCounterMode leaves out the products inside `{name}`", stacklevel=2)
        return result

    def get_total_flops(self) -> int:
        """The count for the whole block."""
        return self._counts["Global"].total()

    def get_flop_counts(self) -> dict[str, dict[str, int]]:
        """The counts by module, with "Global" for all, and then by the name of the op."""
        return {module: dict(counts) for module, counts in self._counts.items()}

    def get_table(self, depth: int | None = None) -> str:
        """The count of each module down to `depth`, as text."""
        shown = [module for module in self._counts if module.count(".") < (depth or self.depth)]
        return "\n".join(f"{self._counts[module].total():>20,}  {module}" for module in sorted(shown))

    def _enter_module(self, module: Module, args: object) -> None:
        if module not in self._names:
            self._names.update({part: name for name, part in module.named_modules(prefix=type(module).__name__)})
        self._running.append(self._names[module])

    def _leave_module(self, module: Module, args: object, output: object) -> None:
        self._running.pop()
