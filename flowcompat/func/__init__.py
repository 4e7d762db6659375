"""Transforms of functions: derivatives and batching, which compose with each other."""

from flowcompat._compat.modules import module_getattr
from flowcompat.func._derivatives import grad, grad_and_value, hessian, jacfwd, jacrev, jvp, linearize, vjp
from flowcompat.func._modules import functional_call, replace_all_batch_norm_modules_, stack_module_state
from flowcompat.func._vmap import vmap

__getattr__ = module_getattr(__name__)
