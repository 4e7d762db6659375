"""Functions of elementwise ops and reductions that a device may run as one generated kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from flowcompat._core.autograd.graph import any_requires_grad
from flowcompat._core.mutation import assign, check_fits, check_writable, note_write
from flowcompat._core.state import policy, setting, state
from flowcompat._core.tensor import Tensor


class Formula:
    """Run on tensors, the body is the reference, and is differentiable. Run on symbols, it gives the kernel.

    Positional arguments are tensors that broadcast against each other, Python numbers (which the kernel takes at run
    time, so the body may not branch on them), None, bools or strings. Keyword arguments are hashable constants; the
    body reduces, with `keepdim=True`, only over the one named `dims`. Half precision is widened to float32 inside.
    A single result, or the first of several, gets the dtype of the first argument.
    """

    def __init__(self, body: Callable[..., Any]) -> None:
        self.body = body
        functools.update_wrapper(self, body)

    def __call__(self, *args: Any, **constants: Any) -> Any:
        result = self._generated(None, args, constants)
        if result is not None:
            return result
        result, dtype = self._reference(args, constants), args[0].dtype
        return result.to(dtype) if isinstance(result, Tensor) else (result[0].to(dtype), *result[1:])

    def update(self, targets: Sequence[Tensor], *args: Any, **constants: Any) -> None:
        """Write the results into `targets`, which may be among the arguments. Autograd records nothing."""
        for target in targets:
            check_writable(target, recorded=False)
        if self._generated(targets, args, constants) is None:
            with setting(grad=False):
                results = self._reference(args, constants)
                results = [results] if isinstance(results, Tensor) else results
                results = [each.clone() if any(each is arg for arg in args) else each for each in results]
            for target, result in zip(targets, results, strict=True):
                check_fits(target, result._array.shape, result.dtype)
                assign(target, result)
        for target in targets:
            note_write(target)

    def _generated(self, targets: Sequence[Tensor] | None, args: Sequence[Any], constants: dict[str, Any]) -> Any:
        first = args[0]
        if first._array.size < policy.fused or (targets is None and state.grad and any_requires_grad(args)):
            return None
        tuned = first._kind.backend.tuned.get("formula")
        return tuned and tuned(self.body, targets, args, constants)

    def _reference(self, args: Sequence[Any], constants: dict[str, Any]) -> Any:
        narrow = [isinstance(arg, Tensor) and arg.dtype.opmath is not arg.dtype for arg in args]
        return self.body(*[arg.to(arg.dtype.opmath) if widen else arg for arg, widen in zip(args, narrow)], **constants)


formula = Formula
