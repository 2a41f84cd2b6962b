"""The authors' network and recipe behind the common interface, for `--method original` and their checkpoints."""

import math
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import networkx as nx
import torch
from torch import Tensor, nn

from cvae_fast.causal.discovery.columns import check_columns
from cvae_fast.causal.graph import Graph, from_records
from cvae_fast.causal.units import Units
from cvae_fast.data.dataset import Data, Split
from cvae_fast.data.images import ImageShape
from cvae_fast.data.scenes import SCENES
from cvae_fast.errors import InputError
from cvae_fast.models.interface import ConceptModel, GraphLearner, Latents, Options, Recipe
from cvae_fast.models.original.network import LABEL_SCALES, CausalVAE
from cvae_fast.models.original.training import Adam

_EPOCHS, _BATCH, _RATE = 101, 64, 1e-3
_WEAKEST_EDGE = 0.3


@dataclass(frozen=True)
class Architecture:
    image_shape: ImageShape
    d: int
    scene: str
    label_scale: list[tuple[float, float]]


class AuthorsMethod(ConceptModel):
    def __init__(self, graph: Graph, architecture: Architecture) -> None:
        super().__init__(graph, architecture.image_shape)
        self.architecture, self._units = architecture, Units(len(graph))
        channels, height, width = architecture.image_shape
        # Their colour pictures are RGBA, and opaque.
        shape = (4 if channels == 3 else channels, height, width)
        self.network = CausalVAE(
            z1_dim=len(graph),
            z2_dim=architecture.d,
            scene=architecture.scene,
            label_scale=architecture.label_scale,
            image_shape=shape,
        )

    @classmethod
    def for_data(cls, data: Data, learn_graph: GraphLearner, options: Options) -> Self:
        labels = data.train.labels
        if options.encoder is not None or options.decoder is not None or options.networks != "auto":
            raise InputError("the method original has its own encoder and decoder")
        if labels.isnan().any():
            raise InputError("the method original needs every label of every image")
        check_columns(labels.double().numpy(), data.concepts)
        # The authors scale their own two scenes by constants. Other labels are brought to -1..1 likewise.
        scene = next((name for name, scene in SCENES.items() if list(scene.concepts) == data.concepts), None)
        low, high = labels.aminmax(dim=0)
        scales = LABEL_SCALES[scene] if scene else torch.stack([high + low, high - low], 1).div(2).tolist()
        model = cls(
            from_records(data.concepts, []),
            Architecture(data.image_shape, options.d or 4, scene or "pendulum", list(scales)),
        )
        model.units.calibrate(labels)
        return model

    @classmethod
    def from_config(
        cls, graph: Graph, architecture: dict[str, Any], encoder: nn.Module | None, decoder: nn.Module | None
    ) -> Self:
        return cls(graph, Architecture(**architecture))

    @classmethod
    def from_checkpoint(cls, path: Path, scene: str) -> Self:
        """Opens one of the authors' .pt files. Only tensors are read from it; no code in it can run."""
        if scene not in LABEL_SCALES:
            raise InputError(f"unknown scene {scene!r}; the authors' scenes are {' and '.join(LABEL_SCALES)}")
        model = cls(
            from_records(SCENES[scene].concepts, []), Architecture((3, 96, 96), 4, scene, list(LABEL_SCALES[scene]))
        )
        try:
            model.network.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
        except (pickle.UnpicklingError, RuntimeError, EOFError, TypeError, KeyError, IndexError) as error:
            raise InputError(
                f"{path} is not one of the authors' checkpoints: {' '.join(str(error).split())[:200]}"
            ) from None
        model.units.calibrate(torch.from_numpy(SCENES[scene].values()))
        model._read_graph()
        return model.eval()

    def finish(self, split: Split) -> None:
        self._read_graph()

    def _read_graph(self) -> None:
        """The graph is A's strong entries, strongest first, leaving out any that would close a cycle."""
        weights, graph = self.network.dag.A.detach().cpu(), from_records(self.concepts, [])
        for place in weights.abs().flatten().argsort(descending=True).tolist():
            cause, effect = (self.concepts[i] for i in divmod(place, len(weights)))
            weight = round(weights.flatten()[place].item(), 3)
            if abs(weight) >= _WEAKEST_EDGE and not nx.has_path(graph, effect, cause):
                graph.add_edge(cause, effect, weight=weight, confidence=None, reverse_confidence=None, uncertain=None)
        self.graph = graph

    @property
    def units(self) -> Units:
        return self._units

    @property
    def noise_size(self) -> int:
        return self.network.z_dim

    def forward(self, images: Tensor, labels: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        noise = noise.unflatten(1, (len(self.concepts), -1))
        nelbo, kl, reconstruction, _, _ = self.network.negative_elbo_bound(
            self._with_alpha(images), labels, noise=noise
        )
        terms = {"reconstruction": reconstruction, "kl": kl, "mask_and_label": nelbo - kl - reconstruction}
        return terms | {"acyclicity": self.network.acyclicity_penalty()}

    def recipe(self, rows: int) -> Recipe:
        groups, steps = [{"params": [*self.parameters()], "lr": _RATE}], _EPOCHS * math.ceil(rows / _BATCH)
        return Recipe(groups, steps, (0.9, 0.999), constant_rate=True, local_optimiser=lambda: Adam(self, _RATE))

    def infer(self, images: Tensor) -> Latents:
        eps = self.network.encode(self._with_alpha(images))
        return Latents(self.network.mix(eps)[1], eps)

    def values_of(self, latents: Latents) -> Tensor:
        return latents.z.mean(2) * self.network.label_scale + self.network.label_centre

    def draw(self, latents: Latents) -> Tensor:
        return self.network.decode(latents.z).unflatten(1, self.network.image_shape)[:, :3].sigmoid()

    def intervene(self, latents: Latents, chosen: Tensor, values: Tensor) -> Latents:
        scaled = (values - self.network.label_centre) / self.network.label_scale
        return latents._replace(z=self.network.mix(latents.extra, chosen[..., None], scaled[..., None])[1])

    def generate(self, chosen: Tensor, values: Tensor, generator: torch.Generator | None) -> Latents:
        eps = torch.randn(*values.shape, self.architecture.d, generator=generator).to(values.device)
        return self.intervene(Latents(eps, eps), chosen, values)

    def _with_alpha(self, images: Tensor) -> Tensor:
        return torch.cat([images, torch.ones_like(images[:, :1])], 1) if images.shape[1] == 3 else images
