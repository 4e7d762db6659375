"""Plain PyTorch programs, most on real weights. Each returns one step, whose result the engines must agree on."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

Step = Callable[[], Any]


def noise(device: str, *shape: int) -> Any:
    import torch

    return torch.from_numpy(np.random.default_rng(shape).standard_normal(shape, np.float32)).to(device)


def tokens(device: str, *shape: int) -> Any:
    import torch

    return torch.from_numpy(np.random.default_rng(shape).integers(1000, 20000, shape)).to(device)


def changing(x: Any) -> Iterator[Any]:
    """Two inputs in turn, so that a remembered answer is a wrong one."""
    return cycle([x, x.flip(-1)])


def inference(call: Step) -> Step:
    import torch

    return torch.no_grad()(call)


def training(optimizer: Any, loss: Step) -> Step:
    def step() -> Any:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        return value

    return step


def resnet50(device: str, batch: int, train: bool) -> Step:
    import timm
    import torch

    model = timm.create_model("resnet50.a1_in1k", pretrained=True).train(train).to(device)
    images, labels = changing(noise(device, batch, 3, 224, 224)), tokens(device, batch) % 1000
    if not train:
        return inference(lambda: model(next(images)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    return training(optimizer, lambda: torch.nn.functional.cross_entropy(model(next(images)), labels))


def bert(device: str, batch: int, length: int) -> Step:
    from transformers import AutoModel

    model, ids = (
        AutoModel.from_pretrained("google-bert/bert-base-uncased").to(device),
        changing(tokens(device, batch, length)),
    )
    return inference(lambda: model(next(ids)).last_hidden_state)


def smollm2_generate(device: str) -> Step:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    prompt = AutoTokenizer.from_pretrained(name)("The three laws of motion say that", return_tensors="pt").to(device)
    return lambda: model.generate(**prompt, min_new_tokens=32, max_new_tokens=32, do_sample=False)


def gpt2_finetune(device: str) -> Step:
    import torch
    from transformers import AutoModelForCausalLM

    model, ids = (
        AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device),
        changing(tokens(device, 4, 128)),
    )
    return training(
        torch.optim.AdamW(model.parameters(), lr=1e-5), lambda: model(batch := next(ids), labels=batch).loss
    )


def ddpm_unet(device: str) -> Step:
    from diffusers import UNet2DModel

    model, sample = (
        UNet2DModel.from_pretrained("google/ddpm-cifar10-32").to(device),
        changing(noise(device, 4, 3, 32, 32)),
    )
    return inference(lambda: model(next(sample), 500).sample)


def vae_decode(device: str) -> Step:
    from diffusers import AutoencoderKL

    decoder = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse").decoder.to(device)
    latents = changing(noise(device, 1, 4, 32, 32))
    return inference(lambda: decoder(next(latents)))


def small_mlp_train(device: str) -> Step:
    import torch
    from torch import nn

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    model.load_state_dict({key: noise("cpu", *value.shape) * 0.1 for key, value in model.state_dict().items()})
    model, x, y = model.to(device), changing(noise(device, 32, 64)), tokens(device, 32) % 10
    return training(torch.optim.Adam(model.parameters()), lambda: nn.functional.cross_entropy(model(next(x)), y))


def tiny_ops(device: str) -> Step:
    import torch

    a, b = noise(device, 4, 8), noise(device, 8)

    def step() -> Any:
        for _ in range(200):
            result = torch.minimum(torch.maximum(a, b) * 2 + a, b).view(8, 4)[1:].sum(0)
        return result

    return step


def swin_loader(device: str, workers: int) -> Step:
    """One epoch of JPEGs through Swin's training transform."""
    import torch
    from PIL import Image
    from timm.data import create_transform
    from torchvision.datasets import ImageFolder

    folder, rng = tempfile.TemporaryDirectory(), np.random.default_rng(0)
    for number in range(256):
        path = Path(folder.name, str(number % 4), f"{number}.jpg")
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (47, 63, 3), np.uint8)).resize((500, 375)).save(path)
    recipe = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel", "interpolation": "bicubic"}
    images = ImageFolder(folder.name, create_transform(224, is_training=True, color_jitter=0.4, **recipe))
    loader = torch.utils.data.DataLoader(images, batch_size=32, shuffle=True, num_workers=workers)

    def epoch(keep: object = folder) -> Any:
        seen = []
        for batch, labels in loader:
            assert batch.shape == (32, 3, 224, 224) and 0.3 < batch[:, :, ::32, ::32].std() < 3
            seen.append(labels)
        return torch.cat(seen).sort().values

    return epoch


def load_checkpoint(device: str) -> Step:
    """Load 400 MB and read every value, so that a lazy load gains nothing."""
    import torch

    folder = tempfile.TemporaryDirectory()
    path = Path(folder.name, "weights.pt")
    torch.save({f"layer{i}.weight": noise("cpu", 10240, 1024) + i for i in range(10)}, path)
    return lambda keep=folder: torch.stack([t.max() for t in torch.load(path, map_location=device).values()])


CASES: dict[str, Callable[[str], Step]] = {
    **{f"resnet50_train_{n}": partial(resnet50, batch=n, train=True) for n in (1, 2, 4, 8, 16)},
    **{f"resnet50_infer_{n}": partial(resnet50, batch=n, train=False) for n in (1, 16)},
    "bert_1x128": partial(bert, batch=1, length=128),
    "bert_8x256": partial(bert, batch=8, length=256),
    "smollm2_generate": smollm2_generate,
    "gpt2_finetune": gpt2_finetune,
    "ddpm_unet": ddpm_unet,
    "vae_decode": vae_decode,
    "small_mlp_train": small_mlp_train,
    "tiny_ops": tiny_ops,
    **{f"swin_loader_{n}": partial(swin_loader, workers=n) for n in (1, 4)},
    "load_checkpoint": load_checkpoint,
}
