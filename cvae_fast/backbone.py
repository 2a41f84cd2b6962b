"""The encoder, decoder and training budget that CausalVAE shares with the baselines."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from cvae_fast import nets
from cvae_fast.concept_model import ConceptModel, Latents, Options, Recipe
from cvae_fast.data.dataset import Data, Split
from cvae_fast.data.images import ImageShape, as_floats
from cvae_fast.discovery.regression import Mechanism
from cvae_fast.errors import InputError
from cvae_fast.graph import Graph
from cvae_fast.interventions import retoned
from cvae_fast.losses import ramp
from cvae_fast.nets.choice import Networks, choose_networks

_STEPS, _EPOCHS = 4000, 3
_CALIBRATION_PIXELS = 1 << 24
_LOCAL_CHANNELS = 8
_LOCAL_STARTS = 0.1  # as a share of training
_NO_LOCAL_ONE_IN = 4


@dataclass(frozen=True)
class Architecture:
    image_shape: ImageShape
    networks: Networks  # scene or natural
    patches: list[int]  # those that a scene's decoder draws
    d: int  # latents for each concept
    extra: int  # latents for what the labels do not describe
    local: int  # further ones for each cell of a natural picture
    mechanism: Mechanism


class BackboneModel(ConceptModel):
    """`encoder` is any module from images `[B,C,H,W]` in 0..1 to features `[B,...]`, and `decoder` any module
    from latents `[B, n·d + extra]` to logits `[B,C,H,W]`."""

    architecture: Architecture
    guards_effects: ClassVar[bool] = False  # against being drawn from their causes, and read from them

    def __init__(
        self,
        graph: Graph,
        architecture: Architecture,
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
    ) -> None:
        super().__init__(graph, architecture.image_shape)
        self.architecture, shape, extra = architecture, architecture.image_shape, architecture.extra
        self.concept_latents = size = len(graph) * architecture.d
        self.extra_latents = extra + architecture.local * math.prod(nets.CellGrid(shape).coarse)
        natural = architecture.networks == "natural"
        self.encoder: nets.Encoder = (
            nets.NaturalEncoder(shape, size, extra, architecture.local)
            if natural and encoder is None
            else nets.ModuleEncoder(nets.SceneFeatures(shape) if encoder is None else encoder, shape, size, extra)
        )
        self.decoder: nets.Decoder
        if decoder is not None:
            self.decoder = nets.ModuleDecoder(decoder, shape, size + extra)
        elif natural:
            self.decoder = nets.NaturalDecoder(shape, size, extra, architecture.local)
        elif self.guards_effects:
            self.decoder = nets.GatedPatchDecoder(shape, size, extra, architecture.patches)
        else:
            self.decoder = nets.PatchDecoder(shape, size + extra, architecture.patches)
        self.build()

    @abstractmethod
    def build(self) -> None:
        """Adds the method's own layers."""

    @classmethod
    def calibrated(cls, data: Data, graph: Graph, options: Options) -> Self:
        """A new model whose networks suit the training pictures."""
        shape, split = data.image_shape, data.train
        patches = nets.PatchGrid(shape).varying(split.chunks())
        if not patches:
            raise InputError("all the training images are the same")
        networks = choose_networks(split) if options.networks == "auto" else options.networks
        natural = networks == "natural" and options.decoder is None
        extra = (32 if natural else 16) if options.extra is None else options.extra
        local = _LOCAL_CHANNELS if natural and extra and options.encoder is None else 0
        architecture = Architecture(shape, networks, patches, options.d or 1, extra, local, options.mechanism)
        model = cls(graph, architecture, options.encoder, options.decoder).cpu()
        model.units.calibrate(split.labels)
        sample = as_floats(split.sample(min(1024, _CALIBRATION_PIXELS // math.prod(shape)))[0])
        model.encoder.calibrate(sample)
        model.decoder.calibrate(sample)
        return model

    @classmethod
    def from_config(
        cls, graph: Graph, architecture: dict[str, Any], encoder: nn.Module | None, decoder: nn.Module | None
    ) -> Self:
        return cls(graph, Architecture(**architecture), encoder, decoder)

    def recipe(self, rows: int) -> Recipe:
        groups = [*self.encoder.parameter_groups(), *self.decoder.parameter_groups(), *self.parameter_groups()]
        return Recipe(groups, max(_STEPS, _EPOCHS * rows // 64))

    @abstractmethod
    def parameter_groups(self) -> list[dict[str, Any]]:
        """Those beside the encoder's and the decoder's."""

    def extras_in_use(self, rows: int, progress: Tensor) -> Tensor:
        """`[rows,extra_latents]`, in 0..1. Local latents come later, and some rows go without. Otherwise they
        would take over from the others, which are all that a new sample has."""
        is_local = torch.arange(self.extra_latents, device=progress.device) >= self.architecture.extra
        has_local = torch.arange(1, rows + 1, device=progress.device)[:, None] % _NO_LOCAL_ONE_IN > 0
        return torch.where(is_local, has_local * ramp(progress, _LOCAL_STARTS), 1)

    def with_no_local_detail(self, extra: Tensor) -> Tensor:
        return nn.functional.pad(extra, (0, self.extra_latents - self.architecture.extra))

    @torch.no_grad()
    def latents_of(self, split: Split, count: int) -> tuple[Latents, Tensor]:
        """For up to `count` pictures, the labelled ones first; and their labels."""
        rows = split.best_labelled(count)
        parts = (self.infer(x) for chunk in split.chunks(rows) for x in self._chunks(chunk))
        return Latents(*map(torch.cat, zip(*parts, strict=True))), split.labels[rows]

    def keep_detail(self, images: Tensor, before: Tensor, after: Tensor) -> Tensor:
        if self.architecture.networks == "natural":
            images, before = retoned(images, before, after)
        return super().keep_detail(images, before, after)

    def draw(self, latents: Latents) -> Tensor:
        return self.decoder(torch.cat([latents.z.flatten(1), latents.extra], 1))
