"""Format 1's networks for scenes."""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn.functional import elu, pad

from cvae_fast.data.pixels import ImageShape
from cvae_fast.nets.decoder import Decoder
from cvae_fast.nets.encoder import Encoder, Features
from cvae_fast.nets.parts import Head

_MULTIPLY_ADDS = 900_000


class ModuleEncoder(Encoder):
    """Any module from images to features `[B,...]`, under linear heads."""

    def __init__(self, module: nn.Module, image_shape: ImageShape, concept_latents: int, extra: int) -> None:
        with torch.no_grad():  # also gives lazy modules their sizes
            super().__init__(module.eval()(torch.zeros(2, *image_shape))[0].numel(), concept_latents)
        self.module, self.extra_head = module, Head(self.width, extra)

    def forward(self, images: Tensor) -> Features:
        return Features(self.module(images).flatten(1))

    def _extras(self, features: Features, z: Tensor) -> tuple[Tensor, Tensor]:
        return self.extra_head(features.summary)


class SceneFeatures(nn.Module):
    """Images `[B,C,H,W]` in 0..1 to `[B,256]`: a patch embedding, a strided convolution and dense layers."""

    average: Tensor
    contrast: Tensor

    def __init__(self, image_shape: ImageShape, channels: int = 48, features: int = 256) -> None:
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

    def forward(self, images: Tensor) -> Tensor:
        centred = torch.addcmul(-self.average / self.contrast, images, 1 / self.contrast)
        fine = self.embedding(nn.functional.pad(centred, self._padding) if any(self._padding) else centred).relu_()
        coarse = self.convolution(fine).relu_()
        pools = [pool for x in (fine, coarse) for pool in (x.mean((2, 3)), x.flatten(2).max(2).values)]
        return self.top(self.dense(coarse.flatten(1)) + self.pooled(torch.cat(pools, 1)))


class PatchGrid:
    """Cuts pictures into square patches of at least 8 pixels, at most 12 to a side."""

    def __init__(self, image_shape: ImageShape) -> None:
        self.channels, self.height, self.width = image_shape
        self.side = max(8, math.ceil(max(self.height, self.width) / 12))
        self.rows, self.columns = math.ceil(self.height / self.side), math.ceil(self.width / self.side)
        self.count, self.pixels = self.rows * self.columns, self.channels * self.side**2


class PatchDecoder(Decoder):
    """Draws the `patches` that vary, each from all the latents, on the average picture."""

    active: Tensor
    background: Tensor

    def __init__(self, image_shape: ImageShape, latents: int, patches: list[int]) -> None:
        super().__init__()
        self.grid, count = PatchGrid(image_shape), len(patches)
        affordable = (w for w in (128, 96, 64) if count * w * (2 * w + self.grid.pixels) <= _MULTIPLY_ADDS)
        sizes = [latents, *[next(affordable, 48)] * 3, self.grid.pixels]
        self.weights = nn.ParameterList(torch.randn(count, a, b) / a**0.5 for a, b in itertools.pairwise(sizes))
        self.biases = nn.ParameterList(torch.zeros(count, 1, size) for size in sizes[1:])
        self.register_buffer("active", torch.tensor(patches, dtype=torch.int64), persistent=False)
        self.register_buffer("background", torch.zeros(image_shape))

    def forward(self, latents: Tensor) -> Tensor:
        return self._picture(latents.expand(len(self.active), -1, -1))

    def _picture(self, inputs: Tensor) -> Tensor:
        grid, patches = self.grid, self._logits(inputs).sigmoid_()
        canvas = pad(self.background, (0, -grid.width % grid.side, 0, -grid.height % grid.side))
        canvas = canvas.repeat(inputs.shape[1], 1, 1, 1)
        places = canvas.view(-1, grid.channels, grid.rows, grid.side, grid.columns, grid.side).permute(2, 4, 0, 1, 3, 5)
        places[self.active // grid.columns, self.active % grid.columns] = patches.unflatten(2, places.shape[3:]).float()
        return canvas[..., : grid.height, : grid.width]

    def _logits(self, x: Tensor) -> Tensor:
        """From each patch's inputs `[patches,B,latents]` to `[patches,B,pixels]`."""
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, elu(x, inplace=True) if layer else x, weight)
        return x


class GatedPatchDecoder(PatchDecoder):
    """Each patch reads the first `gated` latents through gates."""

    price: Tensor
    influence: Tensor

    def __init__(self, image_shape: ImageShape, gated: int, extra: int, patches: list[int]) -> None:
        super().__init__(image_shape, gated + extra, patches)
        self.log_gates = nn.Parameter(torch.full((len(patches), 1, gated), 1.5))
        self.register_buffer("price", torch.ones(len(patches), gated))
        self.register_buffer("influence", torch.zeros(len(patches), len(patches)))

    def forward(self, latents: Tensor) -> Tensor:
        gated = self.log_gates.shape[2]
        z = latents[:, :gated] * ((self.log_gates > 0) / (1 + (-2 * self.log_gates).exp()))
        return self._picture(torch.cat([z, latents[:, gated:].expand(len(z), -1, -1)], 2))
