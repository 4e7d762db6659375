"""Other kinds of model, with seeded random weights, to show what happens away from the cases that were tuned."""

from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.programs import Step, changing, inference, noise, tokens, training


def _step(model: Any, input: Any, train: bool) -> Step:
    import torch

    inputs = changing(input)

    def forward() -> Any:
        output = model(next(inputs))
        return (output if isinstance(output, torch.Tensor) else output[0]).float()

    if not train:
        model.eval()
        return inference(forward)
    return training(torch.optim.SGD(model.parameters(), lr=1e-4), lambda: forward().square().mean())


def vision(device: str, name: str, shape: tuple[int, ...], train: bool = False, channels_last: bool = False) -> Step:
    import torch
    import torchvision

    model, images = torchvision.models.get_model(name).to(device), noise(device, *shape)
    if channels_last:
        model, images = (each.to(memory_format=torch.channels_last) for each in (model, images))
    return _step(model, images, train)


def transformer(device: str, kind: str, shape: tuple[int, ...], dtype: str = "float32", **sizes: int) -> Step:
    import torch
    from transformers import AutoConfig, AutoModel

    model = AutoModel.from_config(AutoConfig.for_model(kind, **sizes)).to(device, getattr(torch, dtype))
    return _step(model, noise(device, *shape) if kind == "wav2vec2" else tokens(device, *shape), False)


def generator(device: str, train: bool) -> Step:
    from torch import nn

    layers: list[Any] = []
    for width in (512, 256, 128, 64):
        layers += [nn.ConvTranspose2d(width, width // 2, 4, 2, 1), nn.BatchNorm2d(width // 2), nn.ReLU()]
    return _step(nn.Sequential(*layers).to(device), noise(device, 16, 512, 4, 4), train)


def recurrent(device: str, kind: str, train: bool) -> Step:
    from torch import nn

    return _step(getattr(nn, kind)(256, 512, 2).to(device), noise(device, 64, 16, 256), train)


_DECODER = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4, "num_attention_heads": 8}

CASES: dict[str, Callable[[str], Step]] = {
    "resnext50_grouped": partial(vision, name="resnext50_32x4d", shape=(4, 3, 224, 224)),
    "mobilenet_v2": partial(vision, name="mobilenet_v2", shape=(8, 3, 224, 224)),
    "mobilenet_v2_train": partial(vision, name="mobilenet_v2", shape=(8, 3, 160, 160), train=True),
    "convnext_tiny": partial(vision, name="convnext_tiny", shape=(4, 3, 224, 224)),
    "swin_t": partial(vision, name="swin_t", shape=(4, 3, 224, 224)),
    "densenet121_odd_size": partial(vision, name="densenet121", shape=(3, 3, 171, 235)),
    "resnet34_channels_last": partial(vision, name="resnet34", shape=(8, 3, 224, 224), channels_last=True),
    "r3d_18_video": partial(vision, name="r3d_18", shape=(1, 3, 8, 112, 112)),
    "wav2vec2_audio": partial(transformer, kind="wav2vec2", shape=(1, 48000), num_hidden_layers=4),
    "mixtral_experts": partial(transformer, kind="mixtral", shape=(2, 128), num_key_value_heads=2, **_DECODER),
    "llama_bfloat16": partial(transformer, kind="llama", shape=(1, 256), dtype="bfloat16", **_DECODER),
    "transposed_generator": partial(generator, train=False),
    "transposed_generator_train": partial(generator, train=True),
    "lstm": partial(recurrent, kind="LSTM", train=False),
    "gru_train": partial(recurrent, kind="GRU", train=True),
}
