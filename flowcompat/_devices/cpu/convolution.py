"""Chooses how to run a convolution, its transpose and its weight gradient. Max pooling shares the depthwise loop."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

from flowcompat._codegen.target import Target
from flowcompat._core import dtypes
from flowcompat._core.backend import CPU, Shape
from flowcompat._core.mutation import assign
from flowcompat._core.primitive import Spec
from flowcompat._core.sliding import Sliding
from flowcompat._core.state import policy, setting, state
from flowcompat._core.tensor import Tensor, allocate
from flowcompat._devices.cpu import gemm, planes, winograd
from flowcompat._devices.cpu.derived import derived
from flowcompat._devices.cpu.gemm import Matrix, Product
from flowcompat._devices.cpu.kernel import is_single_or_half, planned, setup
from flowcompat._devices.cpu.patches import Patches
from flowcompat._devices.cpu.products import as_float32, as_specified, float32_array, plan_either_way

_LONGEST = 1 << 30  # positions along a row are 32-bit in the kernels
_NO_LOOP = (1, 0, 0, 0, 0)


def _is_worth_it(spec: Spec, how: Sliding, *tensors: Tensor) -> bool:
    """`tensors` are the two factors."""
    shapes = [spec.shape, *(tensor._array.shape for tensor in tensors)]
    sizes = [math.prod(shape) for shape in shapes]
    return (
        is_single_or_half(spec.dtype)
        and len(spec.shape) <= 5
        and min(sizes) > 0
        and sum(sizes) >= policy.fused
        and max(shape[-1] for shape in shapes) * (how.stride[-1] + how.dilation[-1]) + how.padding[-1] < _LONGEST
    )


def _patch_matrix(input: Shape, output: Shape, kernel: Shape, how: Sliding) -> Matrix:
    if input == output and math.prod(kernel) == 1 and max(how.stride) == 1 and not any(how.padding):
        return Matrix(math.prod(input), 1)
    return Matrix(0, 0, patches=Patches.of(input, output, kernel, how))


@planned
def _plan_direct(
    input: Shape, weight: Shape, size: Shape, how: Sliding, biased: bool, target: Target, threads: int
) -> Callable[..., None]:
    groups, volume, positions = how.groups, math.prod(input[2:]), math.prod(size)
    rows, depth = weight[0] // groups, math.prod(weight[1:])
    right = _patch_matrix(input[2:], size, weight[2:], how)
    batches = [_NO_LOOP, (input[0], 0, input[1] * volume, weight[0] * positions, 0)]
    batches.append((groups, rows * depth, weight[1] * volume, rows * positions, rows))
    product = Product(
        rows, positions, depth, Matrix(depth, 1), right, Matrix(positions, 1), Matrix(1, 0) if biased else None, batches
    )
    return (right.patches is None and plan_either_way(product, target, threads)) or gemm.plan(product, target, threads)


def _convolved(input: Tensor, weight: Tensor, bias: Tensor | None, size: Shape, how: Sliding, lasting: bool) -> Tensor:
    """Contiguous float32. `lasting` says that the weight is likely to be used again unchanged."""
    image, shift, shape = float32_array(input), float32_array(bias), weight._array.shape
    result, (target, threads) = allocate((len(image), shape[0], *size), dtypes.float32), setup()
    out = result._array
    if shape[1] == 1 and how.groups > 1 and len(size) <= 2:
        planes.plan(image.shape, out.shape, shape[2:], how, False, target, threads)(
            image, float32_array(weight), shift, out
        )
        return result
    if shape[2:] == (3, 3) and how.stride == how.dilation == (1, 1) and how.groups == 1:
        tile = winograd.best_tile(image.shape, out.shape, lasting, target)
        if tile is not None:

            def transform() -> Any:
                return winograd.transform_weights(float32_array(weight), tile, target)

            weights = derived(weight, ("winograd", tile, target), transform) if lasting else transform()
            if winograd.convolve(image, weights, shift, out, how.padding, tile, target, threads):
                return result
    _plan_direct(image.shape, shape, size, how, bias is not None, target, threads)(
        float32_array(weight), image, out, shift
    )
    return result


def convolve(
    spec: Spec, input: Tensor, weight: Tensor, bias: Tensor | None, size: Shape, how: Sliding
) -> Tensor | None:
    if not _is_worth_it(spec, how, input, weight):
        return None
    lasting = not (state.grad and weight._requires_grad) and weight._settle().stamp() is not None
    return as_specified(_convolved(input, weight, bias, size, how, lasting), spec)


def _phases(size: int, taps: int, stride: int, padding: int, dilation: int) -> list[tuple[slice, slice, int, int, int]]:
    """Along one dimension, the transpose is an ordinary convolution for each remainder of the position by the stride.

    For each that any tap reaches: its positions, its taps, how many positions there are, its padding and its dilation.
    """
    phases, every = [], stride // math.gcd(stride, dilation)
    for remainder in range(min(stride, size)):
        reaching = [tap for tap in range(taps) if (remainder + padding - tap * dilation) % stride == 0]
        if reaching:
            shift, count = (
                (reaching[-1] * dilation - remainder - padding) // stride,
                len(range(remainder, size, stride)),
            )
            phases.append(
                (
                    slice(remainder, None, stride),
                    slice(reaching[0], None, every),
                    count,
                    shift,
                    every * dilation // stride,
                )
            )
    return phases


def convolve_transposed(
    spec: Spec, input: Tensor, weight: Tensor, bias: Tensor | None, size: Shape, how: Sliding
) -> Tensor | None:
    if not _is_worth_it(spec, how, input, weight):
        return None
    kernel, input = weight.shape[2:], as_float32(input)
    phases = list(itertools.product(*map(_phases, size, kernel, *how[:3])))
    with setting(grad=False, handlers=False, autocast=None):
        swapped = weight.unflatten(0, (how.groups, -1)).transpose(1, 2)

        def part(taps: tuple[slice, ...], count: Shape, padding: Shape, dilation: Shape) -> Tensor:
            chosen = swapped[(..., *taps)]
            chosen = chosen.flip(list(range(3, chosen.ndim))) if chosen.shape[3:].numel() > 1 else chosen
            sliding = Sliding((1,) * len(size), padding, dilation, how.groups)
            return _convolved(input, chosen.flatten(0, 1), bias, count, sliding, lasting=False)

        if max(how.stride) == 1:
            return as_specified(part(*list(zip(*phases[0]))[1:]), spec)
        result = spec.allocate(CPU)
        if len(phases) < math.prod(map(min, how.stride, size)):
            assign(result, result.new_zeros(()) if bias is None else bias.view(-1, *[1] * len(size)))
        for phase in phases:
            positions, *rest = zip(*phase)
            assign(result[(..., *positions)], part(*rest))
        return result


@planned
def _plan_correlate(input: Shape, output: Shape, kernel: Shape, how: Sliding, target: Target, threads: int) -> Any:
    """The transpose of the result is the patches times the transposed output, summed over the images."""
    groups, volume, positions = how.groups, math.prod(input[2:]), math.prod(output[2:])
    channels, columns = input[1] // groups, output[1] // groups
    rows = channels * math.prod(kernel)
    left = _patch_matrix(input[2:], output[2:], kernel, how)._replace(repeat=input[1] * volume)
    right = Matrix(1, positions, repeat=output[1] * positions)
    batches = [_NO_LOOP, _NO_LOOP, (groups, channels * volume, columns * positions, columns * rows, 0)]
    product = Product(rows, columns, positions, left, right, Matrix(1, rows), None, batches, input[0])
    return plan_either_way(product, target, threads) if left.patches is None else gemm.plan(product, target, threads)


def correlate(spec: Spec, input: Tensor, output: Tensor, size: Shape, how: Sliding) -> Tensor | None:
    if not _is_worth_it(spec, how, input, output):
        return None
    result = allocate(spec.shape, dtypes.float32)
    shapes, (target, threads) = (input._array.shape, output._array.shape, size), setup()
    arrays = float32_array(input), float32_array(output), result._array
    if spec.shape[1] == 1 and how.groups > 1 and len(size) <= 2:
        planes.plan_correlation(*shapes, how, target)(*arrays)
    else:
        _plan_correlate(*shapes, how, target, threads)(*arrays, None)
    return as_specified(result, spec)


def max_pool(
    spec: Spec, input: Tensor, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil_mode: bool
) -> Tensor | None:
    how = Sliding(tuple(stride), tuple(padding), tuple(dilation), 1)
    if len(kernel) > 2 or not _is_worth_it(spec, how, input):
        return None
    result = allocate(spec.shape, dtypes.float32)
    launch = planes.plan(input._array.shape, spec.shape, tuple(kernel), how, True, *setup())
    launch(float32_array(input), None, None, result._array)
    return as_specified(result, spec)
