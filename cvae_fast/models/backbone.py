"""The encoder, decoder and training budget that CausalVAE shares with the baselines."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from cvae_fast.causal.graph import Graph
from cvae_fast.data.dataset import Data, Split
from cvae_fast.data.pixels import as_floats
from cvae_fast.errors import InputError
from cvae_fast.models.config import Config, from_record
from cvae_fast.models.interface import ConceptModel, Latents, Options, Subject
from cvae_fast.models.recipe import Recipe
from cvae_fast.nets.decoder import ModuleDecoder, TrainableDecoder
from cvae_fast.nets.encoder import TwoTowers
from cvae_fast.nets.parts import Groups, blurred
from cvae_fast.nets.patches import PatchGrid
from cvae_fast.nets.settings import NARROW, Networks, Widths
from cvae_fast.nets.standard import StandardDecoder

_CALIBRATION_PIXELS, _DETAIL_PIXELS = 1 << 24, 1 << 22
_EXTRA, _EXTRA_FOR_OWN_DECODER = 64, 16
_SMALL_PICTURE = 24 * 24  # up to this many pixels, the decoder and the denoiser are half as wide


class BackboneModel(ConceptModel):
    """`encoder` is any module from images `[B,C,H,W]` in 0..1 to features `[B,...]`, and `decoder` any module
    from the concepts' latents and then the extra ones to logits `[B,C,H,W]`."""

    config: Config
    config_type: ClassVar[type[Config]] = Config
    guards_effects: ClassVar[bool] = False  # against being decoded from their causes, and read from them

    def __init__(
        self, subject: Subject, config: Config, encoder: nn.Module | None = None, decoder: nn.Module | None = None
    ) -> None:
        super().__init__(subject)
        self.config = config
        self.concept_latents = self.build()
        self.encoder, self.decoder = self.networks(encoder, decoder)

    @abstractmethod
    def build(self) -> int:
        """Adds the method's own layers, and returns the number of the concepts' latents."""

    def networks(self, encoder: nn.Module | None, decoder: nn.Module | None) -> tuple[TwoTowers, TrainableDecoder]:
        shape, size, config = self.image_shape, self.concept_latents, self.config
        return (
            TwoTowers(shape, PatchGrid(shape).box(config.patches), size, config.extra, config.networks, encoder),
            StandardDecoder(shape, size, config.extra, config.patches, self.guards_effects, config.networks)
            if decoder is None
            else ModuleDecoder(decoder, shape, size + config.extra, config.networks.rates.own_module),
        )

    @classmethod
    def calibrated(cls, data: Data, graph: Graph, options: Options) -> Self:
        """A new model whose networks suit the training pictures."""
        shape, split = data.image_shape, data.train
        patches = PatchGrid(shape).varying(split.chunks())
        if not patches:
            raise InputError("all the training images are the same")
        extra = (
            (_EXTRA if options.decoder is None else _EXTRA_FOR_OWN_DECODER) if options.extra is None else options.extra
        )
        networks = Networks(NARROW if shape[1] * shape[2] <= _SMALL_PICTURE else Widths())
        config = cls.config_type(
            patches, options.d or 1, extra, options.mechanism or "nonlinear", options.networks, networks
        )
        model = cls(Subject(data.variables, graph, data.preparation), config, options.encoder, options.decoder).cpu()
        model.units.calibrate(split.labels)
        sample = as_floats(split.sample(min(1024, _CALIBRATION_PIXELS // math.prod(shape)))[0])
        model.encoder.calibrate(sample)
        model.decoder.calibrate(sample)
        return model

    @classmethod
    def from_config(
        cls, subject: Subject, config: dict[str, Any], encoder: nn.Module | None, decoder: nn.Module | None
    ) -> Self:
        return cls(subject, from_record(cls.config_type, config), encoder, decoder)

    def recipe(self, rows: int) -> Recipe:
        budget = self.config.budget
        networks = [*self.encoder.concept_groups(), *self.encoder.extra_groups(), *self.decoder.parameter_groups()]
        groups, ramps = [*networks, *self.parameter_groups()], (budget.warm_up, budget.decay)
        steps = budget.steps_for(rows)
        return Recipe(self, groups, steps, self.noise_size, budget.batch_size, budget.betas, ramps, self._error)

    def parameter_groups(self) -> Groups:
        """Those beside the encoder's and the decoder's."""
        return []

    @property
    @abstractmethod
    def noise_size(self) -> int: ...

    @abstractmethod
    def forward(self, images: Tensor, labels: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        """The objective, as `recipe.Terms` describes it."""

    @torch.no_grad()
    def finish(self, split: Split, steps: int) -> Recipe | None:
        rows = split.by_labels()[: min(500, max(16, _DETAIL_PIXELS // math.prod(self.image_shape)))]
        self.decoder.finish(x - self.decode(self.infer(x)) for x in self._pictures(split, rows))
        return None

    @torch.no_grad()
    def latents_of(self, split: Split, count: int) -> tuple[Latents, Tensor]:
        """For up to `count` pictures, the labelled ones first; and their labels."""
        rows = split.by_labels()[:count].sort().values
        parts = map(self.infer, self._pictures(split, rows))
        return Latents(*map(torch.cat, zip(*parts, strict=True))), split.labels[rows].to(self.device)

    def autoencode(self, images: Tensor) -> Tensor:
        return self.decoder.reconstruct(images, super().autoencode(images))

    def edit(self, images: Tensor, before: Latents, after: Latents) -> Tensor:
        return self.decoder.edit(images, self.decode(before), self.decode(after))

    def decode(self, latents: Latents) -> Tensor:
        return self.decoder(torch.cat([latents.z.flatten(1), latents.extra], 1))

    def squared_error(self, images: Tensor) -> Tensor:
        return self._errors(images)[0]

    def _error(self, images: Tensor) -> Tensor:
        """The geometric mean of both. Learning pictures by heart first shows as wrong fine detail in others, which
        the whole error hardly sees."""
        return self._errors(images).prod().sqrt()

    def _errors(self, images: Tensor) -> Tensor:
        """The mean squared error of the decodings, and of their fine detail."""
        residues, size = (self.decode(self.infer(x)) - x for x in self._chunks(images)), self.config.budget.fine_detail
        sums = [torch.stack([x, x - blurred(x, size)]).square().sum((1, 2, 3, 4)) for x in residues]
        return torch.stack(sums).sum(0) / images.numel()

    def _pictures(self, split: Split, rows: Tensor) -> Iterator[Tensor]:
        return (x for chunk in split.chunks(rows) for x in self._chunks(chunk))
