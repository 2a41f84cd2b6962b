"""Pictures to features."""

import math

import torch
from torch import Tensor, nn


class ConvEncoder(nn.Module):
    """Images `[B,C,H,W]` in 0..1 to `[B,256]`: a patch embedding, a strided convolution and dense layers."""

    average: Tensor
    contrast: Tensor

    def __init__(self, image_shape: tuple[int, int, int], channels: int = 48, features: int = 256) -> None:
        super().__init__()
        colours, height, width = image_shape
        stride = max(2, math.ceil(max(height, width) / 12))
        cells = math.prod(math.ceil(side / (2 * stride)) for side in (height, width))
        self._padding = (0, -width % stride, 0, -height % stride)
        self.register_buffer("average", torch.zeros(image_shape))
        self.register_buffer("contrast", torch.ones(()))
        self.embedding = nn.Conv2d(colours, channels, stride, stride)
        self.convolution = nn.Conv2d(channels, channels, 3, stride=2, padding=1)
        self.dense = nn.Linear(channels * cells, features)
        # Brightness, colour and texture are the same wherever they appear, so pooling finds them sooner.
        self.pooled = nn.Sequential(
            nn.Linear(4 * channels, features), nn.ReLU(inplace=True), nn.Linear(features, features)
        )
        self.top = nn.Sequential(
            nn.LayerNorm(features), nn.ReLU(inplace=True), nn.Linear(features, features), nn.ReLU(inplace=True)
        )

    def calibrate(self, images: Tensor) -> None:
        """Centres and scales the input on a sample, so that a small object on a plain ground is not faint."""
        self.average.copy_(images.mean(0))
        self.contrast.copy_((images - self.average).std().clamp(min=1e-3))

    def forward(self, images: Tensor) -> Tensor:
        centred = torch.addcmul(-self.average / self.contrast, images, 1 / self.contrast)
        fine = self.embedding(nn.functional.pad(centred, self._padding) if any(self._padding) else centred).relu_()
        coarse = self.convolution(fine).relu_()
        pools = [pool for x in (fine, coarse) for pool in (x.mean((2, 3)), x.flatten(2).max(2).values)]
        return self.top(self.dense(coarse.flatten(1)) + self.pooled(torch.cat(pools, 1)))
