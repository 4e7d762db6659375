"""Deformable convolution, in public ops."""

import itertools

import flowcompat as flow
from flowcompat import Tensor


def deform_conv2d(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor,
    bias: Tensor,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Tensor:
    """Convolve with each tap moved by `offset` and, with `use_mask`, scaled by `mask`."""
    batch, channels, height, width = input.shape
    filters, _, kernel_h, kernel_w = weight.shape
    rows = _tap_positions(height, kernel_h, stride_h, pad_h, dilation_h, input)
    columns = _tap_positions(width, kernel_w, stride_w, pad_w, dilation_w, input)
    out_h, out_w = rows.shape[1], columns.shape[1]
    taps = offset_groups * kernel_h * kernel_w
    expected = [("offset", offset, (batch, 2 * taps, out_h, out_w))]
    expected += [("mask", mask, (batch, taps, out_h, out_w))] if use_mask else []
    for name, tensor, shape in expected:
        if tensor.shape != shape:
            raise RuntimeError(
                f"deform_conv2d: {name}.shape is not valid: got {list(tensor.shape)}, expected {list(shape)}"
            )
    if weight.shape[1] * groups != channels or channels % offset_groups or filters % groups:
        raise RuntimeError(
            f"deform_conv2d: {channels} channels and a weight of shape {list(weight.shape)} do not divide into "
            f"{groups} groups and {offset_groups} offset groups"
        )

    moves = offset.reshape(batch, offset_groups, kernel_h, kernel_w, 2, out_h, out_w)
    y = (moves[:, :, :, :, 0] + rows[:, None, :, None]).flatten(2).unsqueeze(2)
    x = (moves[:, :, :, :, 1] + columns[:, None, :]).flatten(2).unsqueeze(2)
    samples = _bilinear(input.unflatten(1, (offset_groups, channels // offset_groups)), y, x)
    if use_mask:
        samples = samples * mask.reshape(y.shape)
    depth = weight[0].numel()
    output = weight.reshape(groups, filters // groups, depth) @ samples.reshape(batch, groups, depth, out_h * out_w)
    return output.reshape(batch, filters, out_h, out_w) + bias[:, None, None]


def _tap_positions(size: int, kernel: int, stride: int, pad: int, dilation: int, like: Tensor) -> Tensor:
    """Where an ordinary convolution reads along one axis, by tap and output position."""
    reach = size + 2 * pad - dilation * (kernel - 1)
    if reach <= 0 or stride <= 0:
        raise RuntimeError(f"deform_conv2d: no output for size {size}, kernel {kernel} and stride {stride}")
    origins = flow.arange(-pad, reach - pad, stride, device=like.device)
    return (flow.arange(kernel, device=like.device)[:, None] * dilation + origins).to(like.dtype)


def _bilinear(images: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Sample (N, G, C, H, W) at positions (N, G, 1, P), with zeros outside."""
    *leading, height, width = images.shape
    cells = images.flatten(3)
    top, left = y.detach().floor(), x.detach().floor()
    total = images.new_zeros(())
    for down, right in itertools.product((0, 1), repeat=2):
        row, column = (top + down).long(), (left + right).long()
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        share = (y - top if down else 1 - (y - top)) * (x - left if right else 1 - (x - left))
        values = cells.gather(3, ((row * width + column) * inside).expand(*leading, y.shape[3]))
        total = total + values.masked_fill(~inside, 0) * share
    return total
