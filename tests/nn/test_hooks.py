"""Forward, backward and registration hooks, on one module and on all."""

import copy

from tests.nn.scenarios import each_like_torch, failure, like_torch


def product(flow):
    class Product(flow.nn.Module):
        def forward(self, left, right, factor=1):
            return left * right * factor, left + 1, "label"

    return Product()


@like_torch
def test_forward_hooks_replace_values_in_order(flow):
    module, x = product(flow), flow.randn(2)
    every = flow.nn.modules.module
    with (
        module.register_forward_pre_hook(lambda _, args: (args[0] + 1, args[1])),
        module.register_forward_pre_hook(lambda _, args: (args[0] * 2, args[1]), prepend=True),
        module.register_forward_pre_hook(lambda _, args, kwargs: (args, {"factor": 3}), with_kwargs=True),
        module.register_forward_hook(lambda _, args, kwargs, out: out[0] + kwargs["factor"], with_kwargs=True),
        module.register_forward_hook(lambda _, args, out: out[::-1][1:], prepend=True),
        every.register_module_forward_pre_hook(lambda _, args: (args[0].exp(), args[1])),
        every.register_module_forward_hook(lambda _, args, out: (-out[0], -out[1], None)),
    ):
        yield module(x, x), copy.deepcopy(module)(x, x)
    yield module(x, x), module._forward_hooks_with_kwargs, module._forward_pre_hooks_with_kwargs


@like_torch
def test_hook_tables_may_be_edited(flow):
    module, x = flow.nn.Identity(), flow.ones(1)
    module._forward_hooks[-1] = lambda _, args, out: out + 1
    handle = module.register_forward_pre_hook(lambda _, args: handle.remove() or args[0] * 5)
    yield module(x), module(x)
    module._forward_hooks = type(module._forward_hooks)()
    yield module(x)
    module.register_forward_pre_hook(lambda *_: 1, with_kwargs=True)
    yield failure(module, x)


@like_torch
def test_always_call_runs_once_after_a_failure(flow):
    module, seen = flow.nn.Linear(2, 2), []
    module.register_forward_hook(lambda _, args, out: seen.append(("first", out is None)), always_call=True)
    module.register_forward_hook(lambda *_: 1 / 0)
    module.register_forward_hook(lambda _, args, out: seen.append(("last", out is None)), always_call=True)
    yield failure(module, flow.ones(3)), failure(module, flow.ones(2)), seen


@like_torch
def test_a_copied_handle_removes_the_copied_hook(flow):
    module = flow.nn.Identity()
    twin, handle = copy.deepcopy((module, module.register_forward_hook(lambda *_: 1)))
    handle.remove()
    yield module(0), twin(0)


@each_like_torch((True, True), (False, True), (False, False))
def test_full_backward_hooks(flow, needs_grad):
    module, seen = product(flow), []
    inputs = [flow.randn(2, requires_grad=needed) for needed in needs_grad]
    module.register_full_backward_pre_hook(lambda _, grads: (grads[0] * 2, *grads[1:]))
    module.register_full_backward_hook(lambda _, *grads: seen.append(grads))
    module.register_full_backward_hook(lambda _, grads, __: tuple(g if g is None else -g for g in grads), prepend=True)
    with flow.nn.modules.module.register_module_full_backward_hook(lambda *_: seen.append("global")):
        output = module(*inputs, factor=flow.randn(2, requires_grad=True))
    output[0].sum().backward()
    yield output[0], output[2], seen, [each.grad for each in inputs]
    with flow.no_grad():
        yield module(*inputs)


@like_torch
def test_hook_on_the_last_operation(flow):
    module, x, seen = flow.nn.Tanh(), flow.randn(3, requires_grad=True), []
    module.register_backward_hook(lambda _, grads, output_grads: seen.append(output_grads) or (grads[0] * 3,))
    module(x).sum().backward()
    yield seen, x.grad, failure(module.register_full_backward_hook, print)


@each_like_torch("register_full_backward_hook", "register_full_backward_pre_hook")
def test_wrong_number_of_gradients(flow, register):
    module = flow.nn.Tanh()
    getattr(module, register)(lambda _, grads, *__: grads * 2)
    yield failure(module(flow.ones(1, requires_grad=True)).backward)


@like_torch
def test_registration_hooks(flow):
    nn, every = flow.nn, flow.nn.modules.module
    with (
        every.register_module_parameter_registration_hook(lambda _, name, value: nn.Parameter(value.double())),
        every.register_module_buffer_registration_hook(lambda _, name, value: value[None]),
        every.register_module_module_registration_hook(lambda _, name, value: nn.Tanh() if name == "0" else None),
    ):
        yield nn.Sequential(nn.ReLU(), nn.BatchNorm1d(2))
