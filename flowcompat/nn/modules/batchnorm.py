"""Batch normalisation, and the running statistics that it shares with instance normalisation."""

from __future__ import annotations

from typing import Any

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.nn import functional as F
from flowcompat.nn.common_types import Device, DType
from flowcompat.nn.modules._layer import add_parameter, check_rank, describe, reset_to_identity
from flowcompat.nn.modules.lazy import LazyModuleMixin
from flowcompat.nn.modules.module import Module
from flowcompat.nn.parameter import is_lazy

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "LazyBatchNorm1d",
    "LazyBatchNorm2d",
    "LazyBatchNorm3d",
    "SyncBatchNorm",
]

_PER_CHANNEL = ("weight", "bias", "running_mean", "running_var")


class _NormBase(Module):
    """A scale, a shift and running statistics per channel, each optional."""

    _version = 2
    _input_ranks: tuple[int, ...] = ()

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device = None,
        dtype: DType = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_features = num_features
        self.eps = eps
        self.momentum = momentum
        self.affine = affine
        self.track_running_stats = track_running_stats
        add_parameter(self, "weight", (num_features,), device, dtype, affine)
        add_parameter(self, "bias", (num_features,), device, dtype, affine and bias)
        mean = variance = count = None
        if track_running_stats:
            mean = flow.zeros(num_features, device=device, dtype=dtype)
            variance = flow.ones(num_features, device=device, dtype=dtype)
            count = flow.zeros((), device=device, dtype=flow.int64)
        self.register_buffer("running_mean", mean)
        self.register_buffer("running_var", variance)
        self.register_buffer("num_batches_tracked", count)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        """Forget the batches seen so far."""
        if self.track_running_stats:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        reset_to_identity(self)

    def _check_input_dim(self, input: Tensor) -> None:
        if not self._input_ranks:
            raise NotImplementedError(f"{type(self).__name__} must define _check_input_dim")
        check_rank(input, *self._input_ranks)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        # Many published checkpoints have no batch counter, and formats without metadata cannot promise one.
        if self.track_running_stats and (local_metadata.get("version") or 1) < 2:
            count = self.num_batches_tracked
            if count is None or count.is_meta:
                count = flow.zeros((), dtype=flow.int64)
            state_dict.setdefault(prefix + "num_batches_tracked", count)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)

    extra_repr = describe("eps", "momentum", "affine", "bias", "track_running_stats", lead=["num_features"])


class _BatchNorm(_NormBase):
    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        mean, variance, momentum = self.running_mean, self.running_var, self.momentum
        if self.training and not self.track_running_stats:
            mean = variance = None
        elif self.training and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if momentum is None:  # Weigh all batches equally.
                momentum = 1 / float(self.num_batches_tracked)
        from_batch = self.training or (mean is None and variance is None)
        return F.batch_norm(input, mean, variance, self.weight, self.bias, from_batch, momentum or 0.0, self.eps)


class BatchNorm1d(_BatchNorm):
    """Normalises each channel of (batch, channels) or (batch, channels, length) over the batch."""

    _input_ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Normalises each channel of a batch of images."""

    _input_ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """Normalises each channel of a batch of volumes."""

    _input_ranks = (5,)


class _LazyNormBase(LazyModuleMixin, _NormBase):
    def __init__(
        self,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device = None,
        dtype: DType = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(0, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self._defer(*_PER_CHANNEL)

    def reset_parameters(self) -> None:
        if self.num_features and not self.has_uninitialized_params():
            super().reset_parameters()

    def _channels_of(self, input: Tensor) -> int:
        return input.shape[1]

    def initialize_parameters(self, input: Tensor) -> None:
        tensors = [getattr(self, name) for name in _PER_CHANNEL]
        loaded = [tensor for tensor in tensors if tensor is not None and not is_lazy(tensor)]
        self.num_features = len(loaded[0]) if loaded else self._channels_of(input)
        self._materialize(**dict.fromkeys(_PER_CHANNEL, (self.num_features,)))


class LazyBatchNorm1d(_LazyNormBase, _BatchNorm):
    """A `BatchNorm1d` that takes `num_features` from its first input."""

    cls_to_become, _input_ranks = BatchNorm1d, BatchNorm1d._input_ranks


class LazyBatchNorm2d(_LazyNormBase, _BatchNorm):
    """A `BatchNorm2d` that takes `num_features` from its first input."""

    cls_to_become, _input_ranks = BatchNorm2d, BatchNorm2d._input_ranks


class LazyBatchNorm3d(_LazyNormBase, _BatchNorm):
    """A `BatchNorm3d` that takes `num_features` from its first input."""

    cls_to_become, _input_ranks = BatchNorm3d, BatchNorm3d._input_ranks


class SyncBatchNorm(_BatchNorm):
    """Batch normalisation over a process group. flowcompat runs in one process, whose batch is the whole batch."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Device = None,
        dtype: DType = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"expected at least 2D input (got {input.ndim}D input)")
        if input.shape[1] == 0:
            raise ValueError("SyncBatchNorm number of input channels should be non-zero")

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: Any = None) -> Module:
        """`module` with every batch-norm layer replaced by a `SyncBatchNorm` that shares its tensors."""
        result = module
        if isinstance(module, _BatchNorm):
            settings = module.num_features, module.eps, module.momentum, module.affine, module.track_running_stats
            result = SyncBatchNorm(*settings, process_group).train(module.training)
            for name in (*_PER_CHANNEL, "num_batches_tracked"):
                setattr(result, name, getattr(module, name))
        for name, child in module.named_children():
            result.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return result
