"""Pruning by masks: a pruned tensor is `<name>_orig * <name>_mask`, recomputed before each forward pass."""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.nn.modules.module import Module
from flowcompat.nn.utils._derived import find_hook, remove_hook
from flowcompat.nn.utils.convert_parameters import parameters_to_vector


def _validate_pruning_amount_init(amount: Any) -> None:
    if not isinstance(amount, numbers.Real):
        raise TypeError(f"Invalid type for amount: {amount}. Must be int or float.")
    if amount < 0 or (amount > 1 and not isinstance(amount, numbers.Integral)):  # type: ignore[operator]
        raise ValueError(f"amount={amount} should either be a float in the range [0, 1] or a non-negative integer")


def _validate_pruning_amount(amount: float, tensor_size: int) -> None:
    if amount > tensor_size:
        raise ValueError(f"amount={amount} should be smaller than the number of parameters to prune={tensor_size}")


def _compute_nparams_toprune(amount: float, tensor_size: int) -> int:
    count = int(amount) if isinstance(amount, numbers.Integral) else round(amount * tensor_size)
    _validate_pruning_amount(count, tensor_size)
    return count


def _scores_for(tensor: Tensor, importance_scores: Tensor | None) -> Tensor:
    if importance_scores is None:
        return tensor
    if importance_scores.shape != tensor.shape:
        raise AssertionError(
            f"importance_scores has shape {importance_scores.shape}, but the tensor has {tensor.shape}"
        )
    return importance_scores


class BasePruningMethod(ABC):
    """A way to choose a mask, and the pre-hook that applies it. Subclasses set `PRUNING_TYPE` and `compute_mask`."""

    PRUNING_TYPE: str  # "unstructured" (single entries), "structured" (whole slices along `dim`) or "global".
    _tensor_name: str

    @abstractmethod
    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """`default_mask` with more zeros in it, chosen by the scores `t`."""

    def apply_mask(self, module: Module) -> Tensor:
        """The pruned tensor."""
        original, mask = (getattr(module, f"{self._tensor_name}_{part}") for part in ("orig", "mask"))
        return original * mask.to(original.dtype)

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self._tensor_name, self.apply_mask(module))

    @classmethod
    def apply(
        cls, module: Module, name: str, *args: Any, importance_scores: Tensor | None = None, **kwargs: Any
    ) -> BasePruningMethod:
        """Prune `module.<name>`, on top of any earlier pruning. A failure leaves the module as it was."""
        method = cls(*args, **kwargs)
        method._tensor_name = name
        tensor = getattr(module, name)
        scores = _scores_for(tensor, importance_scores)
        if earlier := find_hook(module, BasePruningMethod, name):
            key, hook = earlier
            method = PruningContainer(*(hook if isinstance(hook, PruningContainer) else [hook]), method)
            mask = method.compute_mask(scores, getattr(module, f"{name}_mask").detach().clone())
            del module._forward_pre_hooks[key]
        else:
            mask = method.compute_mask(scores, flow.ones_like(tensor))
            module.register_parameter(f"{name}_orig", tensor)
            del module._parameters[name]
        module.register_buffer(f"{name}_mask", mask)
        method(module, ())
        module.register_forward_pre_hook(method)
        return method

    def prune(self, t: Tensor, default_mask: Tensor | None = None, importance_scores: Tensor | None = None) -> Tensor:
        """A pruned copy of `t`."""
        mask = flow.ones_like(t) if default_mask is None else default_mask
        return t * self.compute_mask(_scores_for(t, importance_scores), mask)

    def remove(self, module: Module) -> None:
        """Write the zeros into the parameter for good, and drop the mask."""
        name = self._tensor_name
        pruned = self.apply_mask(module).detach()
        parameter = module._parameters.pop(f"{name}_orig")
        parameter.data = pruned
        del module._buffers[f"{name}_mask"]
        setattr(module, name, parameter)


class PruningContainer(BasePruningMethod):
    """The successive prunings of one tensor. The last one chooses among what the others left."""

    def __init__(self, *args: BasePruningMethod) -> None:
        self._pruning_methods: tuple[BasePruningMethod, ...] = ()
        for method in args:
            self.add_pruning_method(method)

    def add_pruning_method(self, method: BasePruningMethod) -> None:
        """Add a method that acts on the same tensor as the others."""
        if not isinstance(method, BasePruningMethod):
            raise TypeError(f"{type(method)} is not a BasePruningMethod subclass")
        name = vars(self).setdefault("_tensor_name", method._tensor_name)
        if method._tensor_name != name:
            raise ValueError(f"This container prunes '{name}', but the method prunes '{method._tensor_name}'")
        self._pruning_methods += (method,)

    def __len__(self) -> int:
        return len(self._pruning_methods)

    def __iter__(self) -> Iterator[BasePruningMethod]:
        return iter(self._pruning_methods)

    def __getitem__(self, idx: int) -> BasePruningMethod:
        return self._pruning_methods[idx]

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        method: Any = self[-1]
        mask = default_mask.to(t.dtype, copy=True)
        remaining: Any
        if method.PRUNING_TYPE == "unstructured":
            remaining = mask == 1
        elif method.PRUNING_TYPE == "structured":
            live_slices = mask.movedim(method.dim, 0).flatten(1).sum(1) != 0
            remaining = (*[slice(None)] * (method.dim % t.ndim), live_slices)
        elif method.PRUNING_TYPE == "global":
            remaining = ...
        else:
            raise ValueError(f"Unrecognized PRUNING_TYPE {method.PRUNING_TYPE}")
        mask[remaining] = method.compute_mask(t[remaining], default_mask=mask[remaining]).to(mask.dtype)
        return mask


class Identity(BasePruningMethod):
    """Sets pruning up with a mask of ones."""

    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return default_mask


class _Unstructured(BasePruningMethod):
    PRUNING_TYPE = "unstructured"

    def __init__(self, amount: float) -> None:
        _validate_pruning_amount_init(amount)
        self.amount = amount

    @abstractmethod
    def _choose(self, t: Tensor, count: int) -> Tensor:
        """The flat indices to prune."""

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        mask = default_mask.clone(memory_format=flow.contiguous_format)
        if count := _compute_nparams_toprune(self.amount, t.numel()):
            mask.view(-1)[self._choose(t.detach(), count)] = 0
        return mask


class RandomUnstructured(_Unstructured):
    """Prunes entries at random. `amount` is a count if it is an integer, and otherwise a share."""

    def _choose(self, t: Tensor, count: int) -> Tensor:
        return flow.rand_like(t).flatten().topk(count).indices


class L1Unstructured(_Unstructured):
    """Prunes the entries of least magnitude."""

    def _choose(self, t: Tensor, count: int) -> Tensor:
        return t.abs().flatten().topk(count, largest=False).indices


class _Structured(BasePruningMethod):
    PRUNING_TYPE = "structured"

    def __init__(self, amount: float, dim: int = -1) -> None:
        _validate_pruning_amount_init(amount)
        self.amount = amount
        self.dim = dim

    @abstractmethod
    def _rate(self, slices: Tensor) -> Tensor:
        """A score for each row. The highest are kept."""

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        if t.ndim < 2:
            raise ValueError(f"Structured pruning can only be applied to multidimensional tensors, not to {t.shape}")
        slices = t.detach().movedim(self.dim, 0).flatten(1)
        count = _compute_nparams_toprune(self.amount, len(slices))
        if not count:
            return default_mask
        kept = self._rate(slices).topk(len(slices) - count).indices
        return flow.zeros_like(t).index_fill_(self.dim, kept.to(t.device), 1) * default_mask.to(t.dtype)


class RandomStructured(_Structured):
    """Prunes whole slices along `dim` at random."""

    def _rate(self, slices: Tensor) -> Tensor:
        return flow.rand(len(slices))


class LnStructured(_Structured):
    """Prunes the slices along `dim` that have the least `n`-norm."""

    def __init__(self, amount: float, n: float | str, dim: int = -1) -> None:
        super().__init__(amount, dim)
        self.n = n

    def _rate(self, slices: Tensor) -> Tensor:
        return flow.norm(slices, p=self.n, dim=1)


class CustomFromMask(BasePruningMethod):
    """Prunes by a given mask."""

    PRUNING_TYPE = "global"

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        if self.mask.shape != default_mask.shape:
            raise AssertionError(f"mask has shape {self.mask.shape}, but the tensor has {default_mask.shape}")
        return default_mask * self.mask.to(default_mask.dtype)


def identity(module: Module, name: str) -> Any:
    """Set pruning up on a parameter, without pruning anything."""
    Identity.apply(module, name)
    return module


def random_unstructured(module: Module, name: str, amount: float) -> Any:
    """Prune `amount` of the remaining entries, at random."""
    RandomUnstructured.apply(module, name, amount)
    return module


def l1_unstructured(module: Module, name: str, amount: float, importance_scores: Tensor | None = None) -> Any:
    """Prune the `amount` remaining entries of least magnitude."""
    L1Unstructured.apply(module, name, amount, importance_scores=importance_scores)
    return module


def random_structured(module: Module, name: str, amount: float, dim: int) -> Any:
    """Prune `amount` of the remaining slices along `dim`, at random."""
    RandomStructured.apply(module, name, amount, dim)
    return module


def ln_structured(
    module: Module, name: str, amount: float, n: float | str, dim: int, importance_scores: Tensor | None = None
) -> Any:
    """Prune the `amount` remaining slices along `dim` of least `n`-norm."""
    LnStructured.apply(module, name, amount, n, dim, importance_scores=importance_scores)
    return module


def custom_from_mask(module: Module, name: str, mask: Tensor) -> Any:
    """Prune wherever `mask` is zero."""
    CustomFromMask.apply(module, name, mask)
    return module


def global_unstructured(
    parameters: Iterable[tuple[Module, str]],
    pruning_method: type[BasePruningMethod],
    importance_scores: dict[tuple[Module, str], Tensor] | None = None,
    **kwargs: Any,
) -> None:
    """Prune several tensors, given as (module, name), as if they were one."""
    method = pruning_method(**kwargs)
    if method.PRUNING_TYPE != "unstructured":
        raise TypeError(f'Only "unstructured" PRUNING_TYPE supported, but {pruning_method} is "{method.PRUNING_TYPE}"')
    method._tensor_name = "all"
    tensors = {(module, name): getattr(module, name) for module, name in parameters}
    scores = [(importance_scores or {}).get(key, tensor) for key, tensor in tensors.items()]
    masks = [getattr(module, f"{name}_mask", flow.ones_like(tensor)) for (module, name), tensor in tensors.items()]
    joint_mask = PruningContainer(method).compute_mask(parameters_to_vector(scores), parameters_to_vector(masks))
    stretches = joint_mask.split([mask.numel() for mask in masks])
    for (module, name), stretch, mask in zip(tensors, stretches, masks):
        custom_from_mask(module, name, stretch.view(mask.shape))


def remove(module: Module, name: str) -> Any:
    """Make the pruning of a parameter permanent, and drop its mask and hook."""
    remove_hook(module, BasePruningMethod, name, "pruning")
    return module


def is_pruned(module: Module) -> bool:
    """Whether any tensor in the module's tree is being pruned."""
    hooks = (hook for layer in module.modules() for hook in layer._forward_pre_hooks.values())
    return any(isinstance(hook, BasePruningMethod) for hook in hooks)
