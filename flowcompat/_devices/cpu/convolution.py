"""Chooses how to run a convolution, its transpose and its weight gradient. Max pooling shares the depthwise loop."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flowcompat._codegen.ir import I64
from flowcompat._codegen.target import Target
from flowcompat._core import dtypes
from flowcompat._core.autograd.engine import running
from flowcompat._core.backend import CPU, Array, Shape
from flowcompat._core.device import channels_last
from flowcompat._core.geometry import contiguous_strides
from flowcompat._core.mutation import assign
from flowcompat._core.primitive import Spec
from flowcompat._core.sliding import Sliding
from flowcompat._core.state import policy, setting, state
from flowcompat._core.tensor import Tensor, allocate, wrap
from flowcompat._devices.cpu import gemm, planes, winograd
from flowcompat._devices.cpu.derived import derived
from flowcompat._devices.cpu.gemm import Matrix, Product
from flowcompat._devices.cpu.kernel import Kernel, Launch, divide_up, is_single_or_half, planned, setup, split_index
from flowcompat._devices.cpu.patches import Patches
from flowcompat._devices.cpu.products import as_float32, as_specified, float32_array, plan_either_way

_LONGEST = 1 << 30  # positions along a row are 32-bit in the kernels
_FEW_POSITIONS = 256  # up to here, transposing a weight as it is packed beats doing so once beforehand
_SMALL_IMAGE = 100  # positions
_SWAPPED = 16
_NO_LOOP = (1, 0, 0, 0, 0)


def _is_worth_it(spec: Spec, how: Sliding, *tensors: Tensor) -> bool:
    """`tensors` are the two factors."""
    shapes = [spec.shape, *(tensor._array.shape for tensor in tensors)]
    sizes = [math.prod(shape) for shape in shapes]
    return (
        is_single_or_half(spec.dtype)
        and len(spec.shape) <= 5
        and min(sizes) > 0
        and sum(sizes) >= policy.layers
        and max(shape[-1] for shape in shapes) * (how.stride[-1] + how.dilation[-1]) + how.padding[-1] < _LONGEST
    )


def _patch_matrix(input: Shape, output: Shape, kernel: Shape, how: Sliding) -> Matrix:
    if input == output and math.prod(kernel) == 1 and max(how.stride) == 1 and not any(how.padding):
        return Matrix(math.prod(input), 1)
    return Matrix(0, 0, patches=Patches.of(input, output, kernel, how))


@planned
def _plan_direct(
    input: Shape, weight: Shape, swapped: bool, size: Shape, how: Sliding, biased: bool, target: Target, threads: int
) -> Callable[..., None]:
    """`swapped` says that the weight, which then has one tap, lies transposed."""
    groups, volume, positions = how.groups, math.prod(input[2:]), math.prod(size)
    rows, depth = weight[0] // groups, math.prod(weight[1:])
    left, right = Matrix(1, rows) if swapped else Matrix(depth, 1), _patch_matrix(input[2:], size, weight[2:], how)
    batches = [_NO_LOOP, (input[0], 0, input[1] * volume, weight[0] * positions, 0)]
    batches.append((groups, rows * depth, weight[1] * volume, rows * positions, rows))
    product = Product(
        rows, positions, depth, left, right, Matrix(positions, 1), Matrix(1, 0) if biased else None, batches
    )
    return (right.patches is None and plan_either_way(product, target, threads)) or gemm.plan(product, target, threads)


@planned
def _plan_through_batch(
    input: Shape, weight: Shape, swapped: bool, size: Shape, how: Sliding, biased: bool, target: Target, threads: int
) -> Launch:
    """One product for all the images. Its result has the channels first, then the batch."""
    positions, rows, depth = math.prod(size), weight[0] // how.groups, math.prod(weight[1:])
    flat = Patches.of((positions,), (positions,), (1,), Sliding((1,), (0,), (1,), 1))
    patches = (_patch_matrix(input[2:], size, weight[2:], how).patches or flat).through_batch(*input[:2])
    columns, left = input[0] * positions, Matrix(1, rows) if swapped else Matrix(depth, 1)
    batches = [_NO_LOOP, _NO_LOOP, (how.groups, rows * depth, weight[1] * patches.strides[0], rows * columns, rows)]
    operands = left, Matrix(0, 0, patches=patches), Matrix(columns, 1), Matrix(1, 0) if biased else None
    return gemm.plan(Product(rows, columns, depth, *operands, batches), target, threads)


def _directly(image: Array, weight: Array, bias: Array, size: Shape, how: Sliding, swapped: bool = False) -> Tensor:
    """Of contiguous float32 arrays. The result may have any strides."""
    shape = (weight.shape[1] * how.groups, len(weight) // how.groups, *weight.shape[2:]) if swapped else weight.shape
    whole, positions = (len(image), shape[0], *size), math.prod(size)
    depthwise = shape[1] == 1 and how.groups > 1 and len(size) <= 2
    # Alone, a small image leaves lanes empty and reads all the weights for little work.
    together = (
        len(image) > 1 and positions < _SMALL_IMAGE and len(size) <= 2 and math.prod(shape[1:]) >= 64 and not depthwise
    )
    strides = (positions, len(image) * positions, *contiguous_strides(size)) if together else None
    result = allocate(whole, dtypes.float32, CPU, strides)
    if depthwise:
        planes.plan(image.shape, whole, shape[2:], how, False, *setup())(image, weight, bias, result._array)
    else:
        plan = _plan_through_batch if together else _plan_direct
        plan(image.shape, shape, swapped, size, how, bias is not None, *setup())(weight, image, result._array, bias)
    return result


def _suits_winograd(kernel: Shape, how: Sliding) -> bool:
    return kernel == (3, 3) and how.stride == how.dilation == (1, 1) and how.groups == 1


def _as_image(tensor: Tensor) -> Tensor:
    """As Winograd takes it."""
    usable = tensor._kind.dtype is dtypes.float32 and tensor.is_contiguous(channels_last)
    return tensor if usable else as_float32(tensor)


def _by_winograd(
    spec: Spec, input: Tensor, weight: Tensor, bias: Tensor | None, padding: Shape, transposed: bool
) -> Tensor | None:
    # Weights that are being trained change before their transform could be used again.
    lasting = not (weight._requires_grad and (state.grad or running.current)) and weight._settle().stamp() is not None
    target = setup()[0]
    tile = winograd.best_tile(input._array.shape, spec.shape, lasting, target)
    if tile is None:
        return None

    def transform() -> Array:
        return winograd.transform_weights(float32_array(weight), transposed, tile, target)

    weights = derived(weight, ("winograd", transposed, tile, target), transform) if lasting else transform()
    result = allocate(spec.shape, dtypes.float32, CPU, spec.strides)
    usable = winograd.convolve(_as_image(input), weights, float32_array(bias), result, padding, tile)
    return as_specified(result, spec) if usable else None


def convolve(
    spec: Spec, input: Tensor, weight: Tensor, bias: Tensor | None, size: Shape, how: Sliding
) -> Tensor | None:
    if not _is_worth_it(spec, how, input, weight):
        return None
    kernel = weight._array.shape[2:]
    if (
        _suits_winograd(kernel, how)
        and (result := _by_winograd(spec, input, weight, bias, how.padding, False)) is not None
    ):
        return result
    if (
        spec.strides is not None
        and how.groups == 1
        and _patch_matrix(input.shape[2:], size, kernel, how).patches is None
    ):
        with setting(grad=False, handlers=False, autocast=None):  # channels-last, so a linear layer on each pixel
            rows = input.movedim(1, -1) @ weight.flatten(1).t()
            return (rows if bias is None else rows.add_(bias)).movedim(-1, 1).detach()
    return as_specified(_directly(float32_array(input), float32_array(weight), float32_array(bias), size, how), spec)


def _phases(size: int, taps: int, stride: int, padding: int, dilation: int) -> list[tuple[Any, ...]]:
    """Along one dimension, the transpose is an ordinary convolution for each remainder of the position by the stride.

    For each that any tap reaches: its positions, its taps, how many positions there are, its padding and its dilation.
    """
    phases, apart = [], dilation // math.gcd(stride, dilation)
    for remainder in range(min(stride, size)):
        reaching = [tap for tap in reversed(range(taps)) if (remainder + padding - tap * dilation) % stride == 0]
        if reaching:
            shift, count = (reaching[0] * dilation - remainder - padding) // stride, len(range(remainder, size, stride))
            phases.append((slice(remainder, None, stride), tuple(reaching), count, shift, apart))
    return phases


@functools.cache
def _swapping_kernel() -> Kernel:
    """From (group, a, b, all taps) to (group, b, a, chosen taps). A task is a few of a: whole cache lines."""
    k = Kernel("swap_channels")
    weight, out = k.array(), k.array()
    first, second, taps, chosen = k.sizes("first second taps chosen")
    picks = k.array(I64)
    group, start = split_index(k.task, [first.divided_up(_SWAPPED)])
    start, count = start * _SWAPPED, (first - start * _SWAPPED).at_most(_SWAPPED)
    with k.loop(second) as b, k.loop(chosen) as tap:
        source = weight + (((group * first + start) * second + b) * taps + picks[tap])
        place = out + (((group * second + b) * first + start) * chosen + tap)
        (place + 4 * first * chosen + tap * _SWAPPED).prefetch()
        with k.loop(count) as a:
            place[a * chosen] = source[a * second * taps]
    return k


@planned
def _plan_swap(shape: Shape, groups: int, taps: tuple[Shape, ...]) -> tuple[Launch, Array]:
    picks = np.ravel_multi_index(np.ix_(*taps), shape[2:]).astype(np.int64).ravel()
    sizes = {"first": shape[0] // groups, "second": shape[1], "taps": math.prod(shape[2:]), "chosen": picks.size}
    return _swapping_kernel().launch(groups * divide_up(shape[0] // groups, _SWAPPED), **sizes), picks


def _tensor(array: Array) -> Tensor:
    return wrap(array, CPU.kinds[dtypes.float32])


def _phase(image: Array, weight: Array, bias: Array, groups: int, taps: Any, size: Shape, *spacing: Shape) -> Tensor:
    how = Sliding((1,) * len(size), spacing[0], spacing[1], groups)
    if weight.size == len(weight) * weight.shape[1] and len(image) * math.prod(size) <= _FEW_POSITIONS:
        return _directly(image, weight, bias, size, how, swapped=True)
    swapped = allocate((weight.shape[1] * groups, len(weight) // groups, *map(len, taps)), dtypes.float32)._array
    if weight.size == len(weight) * weight.shape[1]:
        shape = (groups, len(weight) // groups, weight.shape[1])
        assign(_tensor(swapped.reshape(groups, *shape[:0:-1])), _tensor(weight.reshape(shape)).transpose(1, 2))
    else:
        launch, picks = _plan_swap(weight.shape, groups, taps)
        launch(weight, swapped, picks)
    return _directly(image, swapped, bias, size, how)


def convolve_transposed(
    spec: Spec, input: Tensor, weight: Tensor, bias: Tensor | None, size: Shape, how: Sliding
) -> Tensor | None:
    if not _is_worth_it(spec, how, input, weight):
        return None
    kernel = weight._array.shape[2:]
    if _suits_winograd(kernel, how):
        result = _by_winograd(spec, input, weight, bias, tuple(2 - pad for pad in how.padding), True)
        if result is not None:
            return result
    phases = list(itertools.product(*map(_phases, size, kernel, *how[:3])))
    arrays = float32_array(input), float32_array(weight), float32_array(bias)
    with setting(grad=False, handlers=False, autocast=None):
        if max(how.stride) == 1:
            return as_specified(_phase(*arrays, how.groups, *list(zip(*phases[0]))[1:]), spec)
        result = spec.allocate(CPU)
        if len(phases) < math.prod(map(min, how.stride, size)):
            assign(result, result.new_zeros(()) if bias is None else bias.view(-1, *[1] * len(size)))
        for phase in phases:
            positions, *rest = zip(*phase)
            assign(result[(..., *positions)], _phase(*arrays, how.groups, *rest))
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
    tile = winograd.best_tile(*shapes[:2], False, target) if _suits_winograd(size, how) else None
    if tile and winograd.correlate(_as_image(input), _as_image(output), result._array, how.padding, tile):
        return as_specified(result, spec)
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
