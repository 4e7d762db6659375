"""The operators of `ops.torchvision`. torchvision registers their gradients and meta kernels itself.

All but deformable convolution compute on the host, whatever the device.
"""

from typing import Any

import numpy as np

import flowcompat as flow
from flowcompat import Tensor
from flowcompat._compat.vision.deform import deform_conv2d
from flowcompat._compat.vision.regions import Array, Averaging, region_maxima, sampled_taps, whole_cell_taps
from flowcompat._ops import operator_in

_operator = operator_in("torchvision")


def _host(tensor: Tensor) -> Array:
    return tensor.detach().to("cpu", flow.promote_types(tensor.dtype, flow.float32)).numpy()


def _like(array: Array, tensor: Tensor, dtype: flow.dtype | None = None) -> Tensor:
    return flow.from_numpy(np.ascontiguousarray(array)).to(tensor.device, dtype or tensor.dtype)


@_operator
def _cuda_version() -> int:
    return -1  # torchvision's way of saying that there is no CUDA build to check


@_operator
def nms(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The boxes, best first, that no better kept box overlaps by more than the threshold."""
    if dets.ndim != 2 or dets.shape[1] != 4 or scores.shape != dets.shape[:1]:
        raise RuntimeError(f"nms needs boxes (N, 4) and scores (N,), got {list(dets.shape)} and {list(scores.shape)}")
    waiting = scores.sort(descending=True, stable=True).indices.cpu().numpy()
    boxes = _host(dets)[waiting].T
    kept = []
    with np.errstate(all="ignore"):
        boxes = np.vstack([boxes, (boxes[2] - boxes[0]) * (boxes[3] - boxes[1])])
        while len(waiting):
            kept.append(waiting[0])
            best, rest = boxes[:, :1], boxes[:, 1:]
            sides = np.maximum(np.minimum(best[2:4], rest[2:4]) - np.maximum(best[:2], rest[:2]), 0)
            shared = sides[0] * sides[1]
            survives = ~(shared / (best[4] + rest[4] - shared) > np.float64(iou_threshold))
            waiting, boxes = waiting[1:][survives], rest[:, survives]
    return _like(np.array(kept, np.int64), dets, flow.int64)


def _regions(rois: Tensor, like: Tensor, shape: tuple[int, ...], scale: float) -> tuple[Array, Array]:
    """The image of each region, and its corners in cells."""
    if len(shape) != 4 or rois.ndim != 2 or rois.shape[1] != 5:
        raise RuntimeError(f"expected input (N, C, H, W) and rois (K, 5), got {list(shape)} and {list(rois.shape)}")
    if rois.dtype != like.dtype or not rois.is_floating_point():
        raise RuntimeError(f"expected input and rois of the same floating type, got {like.dtype} and {rois.dtype}")
    table = _host(rois)
    if not np.isfinite(table).all() or ((table[:, 0] < 0) | (table[:, 0] >= shape[0])).any():
        raise RuntimeError(f"each of the rois must be finite, and start with an image index below {shape[0]}")
    return table[:, 0].astype(np.int64), table[:, 1:] * scale


def _aligning(
    rois: Tensor, like: Tensor, shape: Any, scale: float, bins: tuple[int, int], ratio: int, aligned: bool, groups: int
) -> Averaging:
    images, corners = _regions(rois, like, shape, scale)
    taps = sampled_taps(corners - 0.5 * aligned, bins, shape[2:], ratio, least=-np.inf if aligned else 1.0)
    return Averaging(taps, images, tuple(shape), bins, groups)


def _cell_averaging(
    rois: Tensor, like: Tensor, shape: Any, scale: float, bins: tuple[int, int], margin: int
) -> Averaging:
    images, corners = _regions(rois, like, shape, scale)
    taps = whole_cell_taps(corners, bins, shape[2:], inclusive=False, margin=margin)
    return Averaging(taps, images, tuple(shape), bins, bins[0] * bins[1])


def _position_sensitive(averaging: Averaging, input: Tensor) -> tuple[Tensor, Tensor]:
    """The pooled regions, and the input channel that each value came from."""
    if input.shape[1] % averaging.groups:
        raise RuntimeError("input channels must be a multiple of pooling height * pooling width")
    output = averaging.forward(_host(input))
    channels = np.broadcast_to(np.arange(input.shape[1]).reshape(output.shape[1:]), output.shape)
    return _like(output, input), _like(channels.copy(), input, flow.int32)


@_operator
def roi_align(
    input: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """Average bilinear samples in each bin of each region."""
    bins = (pooled_height, pooled_width)
    averaging = _aligning(rois, input, input.shape, spatial_scale, bins, sampling_ratio, aligned, 1)
    return _like(averaging.forward(_host(input)), input)


@_operator
def _roi_align_backward(grad: Tensor, rois: Tensor, scale: float, rows: int, columns: int, *rest: Any) -> Tensor:
    *shape, ratio, aligned = rest
    return _like(_aligning(rois, grad, shape, scale, (rows, columns), ratio, aligned, 1).backward(_host(grad)), grad)


@_operator
def ps_roi_align(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int, sampling_ratio: int
) -> tuple[Tensor, Tensor]:
    """`roi_align` in which each bin reads channels of its own."""
    bins = (pooled_height, pooled_width)
    averaging = _aligning(rois, input, input.shape, spatial_scale, bins, sampling_ratio, True, bins[0] * bins[1])
    return _position_sensitive(averaging, input)


@_operator
def _ps_roi_align_backward(
    grad: Tensor, rois: Tensor, channels: Tensor, scale: float, rows: int, columns: int, ratio: int, *shape: int
) -> Tensor:
    averaging = _aligning(rois, grad, shape, scale, (rows, columns), ratio, True, rows * columns)
    return _like(averaging.backward(_host(grad)), grad)


@_operator
def ps_roi_pool(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int
) -> tuple[Tensor, Tensor]:
    """Average whole cells in each bin, each bin reading channels of its own."""
    averaging = _cell_averaging(rois, input, input.shape, spatial_scale, (pooled_height, pooled_width), margin=1)
    return _position_sensitive(averaging, input)


@_operator
def _ps_roi_pool_backward(
    grad: Tensor, rois: Tensor, channels: Tensor, scale: float, rows: int, columns: int, *shape: int
) -> Tensor:
    # torchvision sends gradients to the last row and column, although its forward pass never reads them.
    return _like(_cell_averaging(rois, grad, shape, scale, (rows, columns), margin=0).backward(_host(grad)), grad)


@_operator
def roi_pool(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int
) -> tuple[Tensor, Tensor]:
    """The largest value in each bin of each region, and the cell that holds it."""
    images, corners = _regions(rois, input, input.shape, spatial_scale)
    planes, bins = _host(input.flatten(2)), (pooled_height, pooled_width)
    values = np.empty((len(images), input.shape[1], bins[0] * bins[1]), planes.dtype)
    cells = np.empty(values.shape, np.int32)
    for region, image in enumerate(images):  # one at a time, since each gathers all its cells
        taps = whole_cell_taps(corners[region : region + 1], bins, (input.shape[2], input.shape[3]), inclusive=True)
        values[region], cells[region] = region_maxima(planes[image], taps, values.shape[2])
    return _like(values, input).unflatten(2, bins), _like(cells, input, flow.int32).unflatten(2, bins)


@_operator
def _roi_pool_backward(
    grad: Tensor, rois: Tensor, argmax: Tensor, scale: float, rows: int, columns: int, *shape: int
) -> Tensor:
    _, channels, height, width = shape
    planes = rois[:, :1].long() * channels + flow.arange(channels, device=grad.device)
    places, found = planes[:, :, None, None] * (height * width) + argmax, argmax >= 0
    return grad.new_zeros(shape).flatten().index_add(0, places[found], grad[found]).view(shape)


_operator(deform_conv2d)


@_operator
def _deform_conv2d_backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    tensors = [tensor.detach().requires_grad_() for tensor in arguments[:5]]
    with flow.enable_grad():
        output = deform_conv2d(*tensors, *arguments[5:])
    return flow.autograd.grad(output, tensors, grad, allow_unused=True, materialize_grads=True)


def _declare_unsupported(name: str, feature: str) -> None:
    def refuse(*args: object) -> None:
        raise NotImplementedError(f"torchvision::{name} cannot be used: flowcompat does not support {feature}.")

    refuse.__name__ = name
    _operator(refuse)


_declare_unsupported("qnms", "quantized tensors")
_declare_unsupported("qroi_align", "quantized tensors")
_declare_unsupported("box_iou_rotated", "rotated boxes")
