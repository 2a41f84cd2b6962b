"""Classifiers that are trained apart, on real pictures only, and share nothing with the models."""

from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from cvae_fast.data.pixels import as_floats
from cvae_fast.descent import Adam

Judge = Callable[[Tensor], Tensor]


def attribute_judge(images: Tensor, present: Tensor, file: Path, steps: int = 3000) -> Judge:
    """Which yes/no attributes `[N,k]` a picture of a face has. It is kept in `file`."""
    torch.manual_seed(0)
    sizes = (3, 24, 2), (24, 48, 2), (48, 48, 1), (48, 96, 2), (96, 96, 1), (96, 128, 2)
    blocks = [x for a, b, stride in sizes for x in (nn.Conv2d(a, b, 3, stride, 1), nn.BatchNorm2d(b), nn.ReLU())]
    head = nn.Flatten(), nn.Dropout(0.2), nn.Linear(2048, present.shape[1])
    network = nn.Sequential(nn.AdaptiveAvgPool2d(64), *blocks, *head)
    if file.exists():
        safetensors.torch.load_model(network, file)
    else:

        def loss(x: Tensor, rows: Tensor) -> Tensor:
            mirrored = x.flip(3) if rows[0] % 2 else x
            return binary_cross_entropy_with_logits(network(mirrored), present[rows].float())

        _train(network, images, loss, steps, reach=2)
        file.parent.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_model(network, str(file))
    return torch.no_grad()(lambda x: torch.cat([network.eval()(as_floats(part)) > 0 for part in x.split(256)]))


def ink(images: Tensor) -> Tensor:
    return images / images.amax((2, 3), keepdim=True).clamp(min=1e-3)


def digit_judge(images: Tensor, digits: Tensor, steps: int = 4000) -> Judge:
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.Flatten()
    network = nn.Sequential(*layers, nn.Linear(800, 128), nn.ReLU(), nn.Linear(128, 10))
    _train(network, images, lambda x, rows: cross_entropy(network(ink(x)), digits[rows]), steps, reach=1)
    return lambda x: network(ink(x)).argmax(1)


def _train(
    network: nn.Module, images: Tensor, loss: Callable[[Tensor, Tensor], Tensor], steps: int, reach: int
) -> None:
    """On pictures that are shifted by up to `reach` pixels."""
    adam = Adam(network.parameters(), (0.9, 0.999), 0.01)
    for step in range(steps):
        rows, shift = torch.randint(len(images), (64,)), torch.randint(-reach, reach + 1, (2,)).tolist()
        loss(as_floats(images[rows]).roll(shift, (2, 3)).contiguous(memory_format=torch.channels_last), rows).backward()
        adam.step(3e-3 * (1 - step / steps))
