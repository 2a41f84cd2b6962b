"""What every model offers its users and the training loop, given a few operations on its latents."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cvae_fast.causal.discovery.regression import Mechanism
from cvae_fast.causal.graph import Graph
from cvae_fast.causal.units import Units
from cvae_fast.data.dataset import Data, Split
from cvae_fast.data.images import Images, ImageShape, as_batch, as_floats
from cvae_fast.errors import InputError
from cvae_fast.models.interventions import Pictures, Settings, settings_table, with_own_detail
from cvae_fast.nets.choice import Networks

_PIXELS_PER_CHUNK = 1 << 21  # inference goes through this many at a time, which stay in cache

GraphLearner = Callable[[Mechanism], Graph]
RowChooser = Callable[[NDArray[np.int64], NDArray[np.float32], np.random.Generator], NDArray[np.int64]]


class Latents(NamedTuple):
    z: Tensor  # [B,n,d], the concepts
    extra: Tensor  # [B,...], everything else


@dataclass(frozen=True)
class Recipe:
    """How a model wants to be trained, by AdamW."""

    groups: list[dict[str, Any]]  # parameters, each with its peak "lr"
    steps: int
    betas: tuple[float, float] = (0.9, 0.99)
    constant_rate: bool = False  # otherwise the rates warm up, and later fall to zero
    # A faster equivalent for one process on the CPU, where gradients need not be shared or captured.
    local_optimiser: Callable[[], torch.optim.Optimizer] | None = None
    choose_rows: RowChooser | None = None  # a batch's rows, given random ones and the batch's noise


class Options(NamedTuple):
    """What the user may choose of a model. None leaves it to the method."""

    d: int | None = None
    extra: int | None = None
    encoder: nn.Module | None = None
    decoder: nn.Module | None = None
    networks: Networks = "auto"
    mechanism: Mechanism = "nonlinear"


class ConceptModel(nn.Module, ABC):
    """Results come back on the CPU, wherever the model is."""

    architecture: Any  # a dataclass, which is saved with the weights
    takes_prior_knowledge: ClassVar[bool] = False
    unsupervised: ClassVar[bool] = False

    def __init__(self, graph: Graph, image_shape: ImageShape) -> None:
        super().__init__()
        self.graph, self.concepts, self.image_shape = graph, list(graph), image_shape

    @torch.no_grad()
    def encode(self, images: Images) -> Tensor:
        """The concepts' values `[B,n]`, in the labels' units."""
        chunks = self._chunks(as_batch(images, self.image_shape))
        return torch.cat([self.values_of(self.infer(x)).cpu() for x in chunks])

    @torch.no_grad()
    def reconstruct(self, images: Images) -> Tensor:
        """The pictures as the decoder draws them from their latents alone, `[B,C,H,W]` in 0..1."""
        batch = as_batch(images, self.image_shape)
        drawn = torch.empty(batch.shape)
        for part, x in zip(drawn.split(self._chunk_size), self._chunks(batch), strict=True):
            part.copy_(self.redraw(x))
        return drawn

    @torch.no_grad()
    def counterfactual(self, images: Images, do: Settings) -> Pictures:
        """What the pictures would be with the concepts in `do` set, each to a number or to one for each image."""
        batch = as_batch(images, self.image_shape)
        result = Pictures(torch.empty(batch.shape), settings_table(do, self.concepts, len(batch)))
        for pictures, table, x in zip(*(x.split(self._chunk_size) for x in result), self._chunks(batch), strict=True):
            latents = self.infer(x)
            changed = self.intervene(latents, *self._targets(table))
            pictures.copy_(self.keep_detail(x, self.draw(latents), self.draw(changed)))
            self._complete(table, changed)
        return result

    @torch.no_grad()
    def sample(self, count: int, do: Settings | None = None, seed: int | None = None) -> Pictures:
        """New pictures, from the distribution in which the concepts in `do` are set."""
        if count < 0:
            raise InputError(f"count must not be negative, got {count}")
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        result = Pictures(torch.empty(count, *self.image_shape), settings_table(do or {}, self.concepts, count))
        for pictures, table in zip(*(x.split(self._chunk_size) for x in result), strict=True):
            latents = self.generate(*self._targets(table), generator)
            pictures.copy_(self.draw(latents))
            self._complete(table, latents)
        return result

    @classmethod
    @abstractmethod
    def for_data(cls, data: Data, learn_graph: GraphLearner, options: Options) -> Self:
        """A model that is ready to train, drawn from torch's global generator."""

    @classmethod
    @abstractmethod
    def from_config(
        cls, graph: Graph, architecture: dict[str, Any], encoder: nn.Module | None, decoder: nn.Module | None
    ) -> Self:
        """A model that is ready for its saved weights."""

    def finish(self, split: Split) -> None:
        """Whatever is left to do after the last training step."""

    def redraw(self, images: Tensor) -> Tensor:
        return self.draw(self.infer(images))

    def keep_detail(self, images: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """The counterfactual picture, from the given one and its drawings before and after the intervention."""
        return with_own_detail(images, before, after)

    @property
    @abstractmethod
    def units(self) -> Units: ...

    @property
    @abstractmethod
    def noise_size(self) -> int: ...

    @abstractmethod
    def forward(self, images: Tensor, labels: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        """The terms of the objective, weighted, as batch means.

        `images` are in 0..1; `labels` are in their own units, NaN where unknown; `noise` is standard normal
        `[B,noise_size]`; `progress` runs from 0 to 1 over training. It must draw no random numbers, keep no
        batch statistics and never wait for the device: then a run can be resumed, shared out and captured.
        """

    @abstractmethod
    def recipe(self, rows: int) -> Recipe: ...

    @abstractmethod
    def infer(self, images: Tensor) -> Latents: ...

    @abstractmethod
    def values_of(self, latents: Latents) -> Tensor:
        """`[B,n]`, in the labels' units."""

    @abstractmethod
    def draw(self, latents: Latents) -> Tensor: ...

    @abstractmethod
    def intervene(self, latents: Latents, chosen: Tensor, values: Tensor) -> Latents:
        """Sets the concepts marked in `chosen` `[B,n]` to `values` `[B,n]`, which are in the labels' units."""

    @abstractmethod
    def generate(self, chosen: Tensor, values: Tensor, generator: torch.Generator | None) -> Latents:
        """New latents, with concepts set as for `intervene`."""

    @property
    def device(self) -> torch.device:
        return self.units.centre.device

    @property
    def _chunk_size(self) -> int:
        return max(1, _PIXELS_PER_CHUNK // math.prod(self.image_shape))

    def _chunks(self, batch: Tensor) -> Iterator[Tensor]:
        return (as_floats(chunk.to(self.device)) for chunk in batch.split(self._chunk_size))

    def _targets(self, table: Tensor) -> tuple[Tensor, Tensor]:
        return ~table.isnan().to(self.device), table.nan_to_num().to(self.device)

    def _complete(self, table: Tensor, latents: Latents) -> None:
        table.copy_(table.where(~table.isnan(), self.values_of(latents).cpu()))
