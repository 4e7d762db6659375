"""Optimizers and learning-rate schedules."""

from flowcompat._compat.modules import module_getattr
from flowcompat._submodules import publish_submodules
from flowcompat.optim import lr_scheduler
from flowcompat.optim._adaptive import Adadelta, Adagrad, RMSprop, Rprop
from flowcompat.optim._descent import ASGD, SGD
from flowcompat.optim._matrix import Adafactor, Muon
from flowcompat.optim._moments import Adam, Adamax, AdamW, NAdam, RAdam, SparseAdam
from flowcompat.optim._stateless import swap_in_optimizer_params_and_state
from flowcompat.optim.lbfgs import LBFGS
from flowcompat.optim.optimizer import Optimizer

__all__ = [
    "ASGD", "LBFGS", "SGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "NAdam",
    "Optimizer", "RAdam", "RMSprop", "Rprop", "SparseAdam", "lr_scheduler", "swap_in_optimizer_params_and_state",
]  # fmt: skip

_NAMED_AFTER_THEIR_CLASS = (Adadelta, Adagrad, Adam, Adamax, AdamW, ASGD, NAdam, RAdam, RMSprop, Rprop, SGD)
publish_submodules(__name__, {cls.__name__.lower(): [cls] for cls in _NAMED_AFTER_THEIR_CLASS})
publish_submodules(__name__, {"sparse_adam": [SparseAdam], "_adafactor": [Adafactor], "_muon": [Muon]})

__getattr__ = module_getattr(__name__)
