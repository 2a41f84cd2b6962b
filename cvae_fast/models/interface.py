"""What every model offers its users and the training loop, given a few operations on its latents."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import pandas as pd
import torch
from torch import Tensor, nn

from cvae_fast.causal.discovery.regression import Mechanism
from cvae_fast.causal.graph import Graph, Knowledge
from cvae_fast.causal.interventions import Settings, labels_table, settings_table, table_of
from cvae_fast.causal.units import Units
from cvae_fast.causal.variables import Level, Variable, levels_of
from cvae_fast.data.dataset import Data, Split
from cvae_fast.data.pixels import as_floats
from cvae_fast.data.preparation import Images, Preparation
from cvae_fast.data.splits import Keys
from cvae_fast.errors import InputError
from cvae_fast.models.config import Pictured
from cvae_fast.models.recipe import Recipe
from cvae_fast.nets.decoder import with_own_detail

_PIXELS_PER_CHUNK, _MOST_IN_CHUNK = 1 << 20, 128  # inference goes through this many at a time, which stay in cache

GraphLearner = Callable[[Mechanism], Graph]
HeldBackError = Callable[[Recipe], float]


class Latents(NamedTuple):
    z: Tensor  # [B,n,...], the concepts
    extra: Tensor  # [B,...], everything else


class Pictures(NamedTuple):
    images: Tensor  # [B,C,H,W] in 0..1
    values: Tensor  # [B,n] in the labels' units


class Subject(NamedTuple):
    """What a model is of."""

    variables: list[Variable]
    graph: Graph
    preparation: Preparation


class Options(NamedTuple):
    """What the user may choose of a model. None leaves it to the method."""

    d: int | None = None
    extra: int | None = None
    encoder: nn.Module | None = None
    decoder: nn.Module | None = None
    networks: Pictured = "auto"
    mechanism: Mechanism | None = None
    knowledge: Knowledge | None = None

    def refuse(self, *names: str, **allowed: tuple[object, ...]) -> None:
        """The options that a method would ignore, and those that it can honour only with the `allowed` values."""
        for name, values in ({name: (None,) for name in names} | allowed).items():
            if getattr(self, name) not in values:
                value = "" if name in names else f"={getattr(self, name)!r}"
                raise InputError(f"this method would ignore the option {name}{value}")


class ConceptModel(nn.Module, ABC):
    """Results come back on the CPU, wherever the model is."""

    config: Any  # a dataclass, which is saved with the weights
    takes_prior_knowledge: ClassVar[bool] = False
    unsupervised: ClassVar[bool] = False

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.variables, self.graph, self.preparation = subject
        self.concepts, self.image_shape = list(self.graph), self.preparation.shape
        self.seen: Keys | None = None  # the pictures that it has trained or validated on, if it knows
        self.origin: dict[str, Any] = {}  # how it was made, for config.json

    @property
    def levels(self) -> dict[str, list[Level]]:
        return levels_of(self.variables)

    def table(self, values: Any) -> pd.DataFrame:
        """Values `[B,n]` under the concepts' names, with words for words."""
        return table_of(values, self.variables)

    @torch.no_grad()
    def encode(self, images: Images) -> Tensor:
        """The concepts' values `[B,n]`, in the labels' units. A binary one lies between its two levels."""
        values = torch.cat([self.read(x).cpu() for x in self._chunks(self.preparation.batch_of(images))])
        return self._on_levels(values, keep_binary=True)

    @torch.no_grad()
    def noise(self, images: Images) -> Tensor:
        """Each concept's exogenous ε `[B,n]`: what its causes do not explain of it."""
        return torch.cat([self.noise_in(x).float().cpu() for x in self._chunks(self.preparation.batch_of(images))])

    @torch.no_grad()
    def reconstruct(self, images: Images) -> Tensor:
        """The pictures from their latents alone, `[B,C,H,W]` in 0..1."""
        batch = self.preparation.batch_of(images)
        result = torch.empty(batch.shape)
        for part, x in zip(result.split(self.chunk_size), self._chunks(batch), strict=True):
            part.copy_(self.autoencode(x))
        return result

    @torch.no_grad()
    def counterfactual(self, images: Images, do: Settings, labels: Any = None) -> Pictures:
        """What the pictures would be with the concepts in `do` set, each to one value or to one for each image.
        Any `labels` that are known replace what the encoder reads."""
        batch = self.preparation.batch_of(images)
        pictures, values = torch.empty(batch.shape), settings_table(do, self.variables, len(batch))
        known = labels_table({} if labels is None else labels, self.variables, len(batch))
        parts = (x.split(self.chunk_size) for x in (pictures, values, known))
        for result, table, given, x in zip(*parts, self._chunks(batch), strict=True):
            latents = self.infer(x) if labels is None else self.infer_given(x, *self._targets(given))
            changed = self.intervene(latents, *self._targets(table))
            result.copy_(self.edit(x, latents, changed))
            self._complete(table, changed)
        return Pictures(pictures, self._on_levels(values))

    @torch.no_grad()
    def sample(self, count: int, do: Settings | None = None, seed: int | torch.Generator | None = None) -> Pictures:
        """New pictures, from the distribution in which the concepts in `do` are set. A generator goes on from
        one call to the next."""
        if count < 0:
            raise InputError(f"count must not be negative, got {count}")
        generator = seed if seed is None or isinstance(seed, torch.Generator) else torch.Generator().manual_seed(seed)
        pictures, values = torch.empty(count, *self.image_shape), settings_table(do or {}, self.variables, count)
        for result, table in zip(*(x.split(self.chunk_size) for x in (pictures, values)), strict=True):
            latents = self.generate(*self._targets(table), generator)
            result.copy_(self.render(latents))
            self._complete(table, latents)
        return Pictures(pictures, self._on_levels(values))

    def save(self, run: str | Path, overwrite: bool = False) -> None:
        """Writes a run folder that `cf.load` opens, without scores or a report."""
        from cvae_fast.runs.folder import save_as_run  # which imports every model

        save_as_run(self, Path(run), overwrite)

    @classmethod
    @abstractmethod
    def for_data(cls, data: Data, learn_graph: GraphLearner, options: Options) -> Self:
        """A model that is ready to train, drawn from torch's global generator."""

    @classmethod
    @abstractmethod
    def from_config(
        cls, subject: Subject, config: dict[str, Any], encoder: nn.Module | None, decoder: nn.Module | None
    ) -> Self:
        """A model that is ready for its saved weights."""

    @abstractmethod
    def recipe(self, rows: int) -> Recipe: ...

    def rounds(self, whole: Recipe, split: Split, error_of: HeldBackError | None) -> Iterator[Recipe]:
        """The `whole` recipe in parts, each of which is trained before the next is asked for. With `error_of` to
        judge by, they may end early."""
        yield whole

    def finish(self, split: Split, steps: int) -> Recipe | None:
        """Whatever is left to fit after `steps` of training, and any further training that this shows the need for."""
        return None

    def read(self, images: Tensor) -> Tensor:
        return self.values_of(self.infer(images))

    def noise_in(self, images: Tensor) -> Tensor:
        raise InputError("this method has no structural causal model, and so no noise")

    def autoencode(self, images: Tensor) -> Tensor:
        return self.decode(self.infer(images))

    def render(self, latents: Latents) -> Tensor:
        """The pictures of latents that `generate` drew."""
        return self.decode(latents)

    def infer_given(self, images: Tensor, known: Tensor, labels: Tensor) -> Latents:
        return self.intervene(self.infer(images), known, labels)

    def edit(self, images: Tensor, before: Latents, after: Latents) -> Tensor:
        """The counterfactual pictures, from the given ones and their latents before and after the intervention."""
        return with_own_detail(images, self.decode(before), self.decode(after))

    @property
    @abstractmethod
    def units(self) -> Units: ...

    @abstractmethod
    def infer(self, images: Tensor) -> Latents: ...

    @abstractmethod
    def values_of(self, latents: Latents) -> Tensor:
        """`[B,n]`, in the labels' units."""

    @abstractmethod
    def decode(self, latents: Latents) -> Tensor: ...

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
    def chunk_size(self) -> int:
        """How many pictures go through the networks together."""
        most = max(1, _PIXELS_PER_CHUNK // math.prod(self.image_shape))
        return min(_MOST_IN_CHUNK, most) if self.device.type == "cpu" else 8 * most

    def _chunks(self, batch: Tensor) -> Iterator[Tensor]:
        return (as_floats(chunk.to(self.device)) for chunk in batch.split(self.chunk_size))

    def _targets(self, table: Tensor) -> tuple[Tensor, Tensor]:
        return ~table.isnan().to(self.device), table.to(self.device).where(
            ~table.isnan().to(self.device), self.units.low
        )

    def _complete(self, table: Tensor, latents: Latents) -> None:
        table.copy_(table.where(~table.isnan(), self.values_of(latents).cpu()))

    def _on_levels(self, values: Tensor, keep_binary: bool = False) -> Tensor:
        for column, variable in zip(values.T, self.variables, strict=True):
            if keep_binary and len(variable.levels) == 2:
                column.clamp_(*variable.numbers.tolist())
            elif variable.levels:
                column.copy_(torch.from_numpy(variable.nearest(column.numpy())))
        return values.to(self.units.dtype)
