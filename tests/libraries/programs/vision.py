"""Tiny timm models, and the operators and image codecs that torchvision has in C++."""

import io
import sys
from functools import partial

import numpy as np
import timm
import torch
from PIL import Image
from torchvision import io as image_io
from torchvision import ops

torch.manual_seed(0)
results = {}


def record(name, function, *inputs):
    """Keep a function's output, and its gradients along a random direction."""
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    output.backward(torch.rand(output.shape, dtype=output.dtype))
    results[name] = output.detach().numpy()
    results.update({f"{name} gradient {place}": tensor.grad.numpy() for place, tensor in enumerate(inputs)})


for name in ("test_resnet", "test_vit"):
    record(name, timm.create_model(name, num_classes=5).eval(), torch.randn(1, 3, 160, 160))

corners = torch.rand(200, 2) * 30
boxes, scores = torch.cat([corners, corners + torch.rand(200, 2) * 20], 1), torch.rand(200).round(decimals=1)
results["nms"] = ops.nms(boxes, scores, 0.3).numpy()
results["nms of nothing"] = ops.nms(boxes[:0], scores[:0], 0.3).numpy()
results["batched_nms"] = ops.batched_nms(boxes, scores, torch.randint(3, (200,)), 0.3).numpy()

# Some of the regions are tiny, and some reach past the image.
features, regions = torch.randn(2, 12, 9, 11), [boxes[:20] - 8, boxes[20:30]]
for ratio in (-1, 2):
    options = {"boxes": regions, "output_size": (2, 3), "spatial_scale": 0.3, "sampling_ratio": ratio}
    for aligned in (False, True):
        record(f"roi_align {ratio} {aligned}", partial(ops.roi_align, aligned=aligned, **options), features)
    record(f"ps_roi_align {ratio}", partial(ops.ps_roi_align, **options), features)
for pool in (ops.roi_pool, ops.ps_roi_pool):
    record(pool.__name__, partial(pool, boxes=regions, output_size=(2, 3), spatial_scale=0.3), features)
results["no regions"] = ops.roi_align(features, torch.zeros(0, 5), 2).numpy()


def deform(x, offset, weight, bias, mask=None):
    return ops.deform_conv2d(x, offset, weight, bias, stride=(2, 1), padding=(1, 0), dilation=(1, 2), mask=mask)


filters = torch.randn(4, 6, 3, 2), torch.randn(4)
record("deform_conv2d", deform, features, torch.randn(2, 36, 5, 9) * 2, *filters, torch.rand(2, 18, 5, 9))
record("deform_conv2d without mask", deform, features, torch.randn(2, 12, 5, 9), *filters)

pixels = torch.randint(256, (3, 10, 12), dtype=torch.uint8)
for kind in ("JPEG", "PNG", "WEBP", "GIF"):
    file = io.BytesIO()
    Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(file, kind)
    image_io.write_file("picture", torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8))
    results[kind] = image_io.decode_image("picture").numpy()
results["png round trip"] = image_io.decode_png(image_io.encode_png(pixels[:1]), "RGB").numpy()
results["jpeg as grey"] = image_io.decode_jpeg(image_io.encode_jpeg(pixels), "GRAY").numpy()

np.savez(sys.argv[1], **results)
