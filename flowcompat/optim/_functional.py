"""Optimizer steps as functions of lists of tensors."""

from flowcompat.optim._descent import sgd
from flowcompat.optim._moments import adam, adamw

__all__ = ["adam", "adamw", "sgd"]
