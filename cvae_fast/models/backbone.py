"""The encoder, decoder and training budget that CausalVAE shares with the baselines."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from cvae_fast import nets
from cvae_fast.causal.discovery.regression import Mechanism
from cvae_fast.causal.graph import Graph
from cvae_fast.data.dataset import Data, Split
from cvae_fast.data.images import ImageShape, as_floats
from cvae_fast.errors import InputError
from cvae_fast.models.interface import ConceptModel, Latents, Options, Recipe
from cvae_fast.models.interventions import retoned
from cvae_fast.nets.choice import Networks, choose_networks

_STEPS, _EPOCHS = 4000, 3
_CALIBRATION_PIXELS = 1 << 24
_SCENE_EXTRA, _NATURAL_EXTRA = 16, 128
_DETAIL_ROWS = 500


@dataclass(frozen=True)
class Architecture:
    image_shape: ImageShape
    networks: Networks  # scene or natural
    patches: list[int]  # those that a scene's decoder draws
    d: int  # latents for each concept
    extra: int  # latents for what the labels do not describe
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
        natural = architecture.networks == "natural"
        self.encoder: nets.Encoder = (
            nets.NaturalEncoder(shape, size, extra)
            if natural and encoder is None
            else nets.ModuleEncoder(nets.SceneFeatures(shape) if encoder is None else encoder, shape, size, extra)
        )
        self.decoder: nets.Decoder
        if decoder is not None:
            self.decoder = nets.ModuleDecoder(decoder, shape, size + extra)
        elif natural:
            self.decoder = nets.NaturalDecoder(shape, size, extra)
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
        extra = (_NATURAL_EXTRA if natural else _SCENE_EXTRA) if options.extra is None else options.extra
        architecture = Architecture(shape, networks, patches, options.d or 1, extra, options.mechanism)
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

    @torch.no_grad()
    def finish(self, split: Split) -> None:
        if isinstance(self.decoder, nets.NaturalDecoder):
            images = self._pictures(split, split.best_labelled(_DETAIL_ROWS))
            self.decoder.detail.fit(x - self.draw(self.infer(x)) for x in images)

    @torch.no_grad()
    def latents_of(self, split: Split, count: int) -> tuple[Latents, Tensor]:
        """For up to `count` pictures, the labelled ones first; and their labels."""
        rows = split.best_labelled(count)
        parts = map(self.infer, self._pictures(split, rows))
        return Latents(*map(torch.cat, zip(*parts, strict=True))), split.labels[rows]

    def redraw(self, images: Tensor) -> Tensor:
        drawing = super().redraw(images)
        if not isinstance(self.decoder, nets.NaturalDecoder):
            return drawing
        return (drawing + self.decoder.detail(images - drawing)).clamp_(0, 1)

    def keep_detail(self, images: Tensor, before: Tensor, after: Tensor) -> Tensor:
        if isinstance(self.decoder, nets.NaturalDecoder):
            images, before = retoned(images, before, after)
            detail = self.decoder.detail(images - before)
            before, after = before + detail, after + detail
        return super().keep_detail(images, before, after)

    def draw(self, latents: Latents) -> Tensor:
        return self.decoder(torch.cat([latents.z.flatten(1), latents.extra], 1))

    def _pictures(self, split: Split, rows: Tensor) -> Iterator[Tensor]:
        return (x for chunk in split.chunks(rows) for x in self._chunks(chunk))
