"""Automatic differentiation."""

from flowcompat._compat.modules import module_getattr
from flowcompat._core.autograd.entry import backward, grad
from flowcompat._core.autograd.modes import enable_grad, inference_mode, no_grad, set_grad_enabled
from flowcompat.autograd import grad_mode, graph
from flowcompat.autograd.anomaly_mode import detect_anomaly, set_detect_anomaly
from flowcompat.autograd.function import Function
from flowcompat.autograd.grad_mode import set_multithreading_enabled
from flowcompat.autograd.gradcheck import gradcheck, gradgradcheck
from flowcompat.autograd.variable import Variable

__getattr__ = module_getattr(__name__)
