"""The authors' network and recipe behind the common interface, for `--method original` and their checkpoints."""

import math
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from cvae_fast.causal.discovery.columns import check_columns
from cvae_fast.causal.graph import from_records, strongest_edges
from cvae_fast.causal.units import Units
from cvae_fast.causal.variables import Continuous
from cvae_fast.data.dataset import Data, Split
from cvae_fast.data.preparation import Preparation
from cvae_fast.data.scenes import SCENES
from cvae_fast.errors import InputError
from cvae_fast.models.interface import ConceptModel, GraphLearner, Latents, Options, Subject
from cvae_fast.models.original.network import LABEL_SCALES, CausalVAE
from cvae_fast.models.original.training import Adam
from cvae_fast.models.recipe import Recipe

_EPOCHS, _BATCH, _RATE = 101, 64, 1e-3
_WEAKEST_EDGE = 0.3


@dataclass(frozen=True)
class Config:
    d: int
    scene: str
    label_scale: list[tuple[float, float]]


class AuthorsMethod(ConceptModel):
    def __init__(self, subject: Subject, config: Config) -> None:
        super().__init__(subject)
        self.config, self._units = config, Units(self.variables)
        channels, height, width = self.image_shape
        # Their colour pictures are RGBA, and opaque.
        shape = (4 if channels == 3 else channels, height, width)
        self.network = CausalVAE(
            z1_dim=len(self.concepts),
            z2_dim=config.d,
            scene=config.scene,
            label_scale=config.label_scale,
            image_shape=shape,
        )

    @classmethod
    def for_data(cls, data: Data, learn_graph: GraphLearner, options: Options) -> Self:
        labels = data.train.labels
        options.refuse("encoder", "decoder", "extra", "mechanism", networks=("auto",))
        if labels.isnan().any():
            raise InputError("the method original needs every label of every image")
        if labels.dtype == torch.float64:
            raise InputError("the method original works in float32, too coarse for these labels; subtract their offset")
        check_columns(labels.double().numpy(), data.concepts)
        # The authors scale their own two scenes by constants. Other labels are brought to -1..1 likewise.
        scene = next((name for name, scene in SCENES.items() if list(scene.concepts) == data.concepts), None)
        low, high = labels.aminmax(dim=0)
        scales = LABEL_SCALES[scene] if scene else torch.stack([high + low, high - low], 1).div(2).tolist()
        model = cls(
            Subject(data.variables, from_records(data.concepts, []), data.preparation),
            Config(options.d or 4, scene or "pendulum", list(scales)),
        )
        model.units.calibrate(labels)
        return model

    @classmethod
    def from_config(
        cls, subject: Subject, config: dict[str, Any], encoder: nn.Module | None, decoder: nn.Module | None
    ) -> Self:
        return cls(subject, Config(**config))

    @classmethod
    def from_checkpoint(cls, path: Path, scene: str) -> Self:
        """Opens one of the authors' .pt files. Only tensors are read from it; no code in it can run."""
        if scene not in LABEL_SCALES:
            raise InputError(f"unknown scene {scene!r}; the authors' scenes are {' and '.join(LABEL_SCALES)}")
        names = SCENES[scene].concepts
        subject = Subject([*map(Continuous, names)], from_records(names, []), Preparation((3, 96, 96)))
        model = cls(subject, Config(4, scene, list(LABEL_SCALES[scene])))
        try:
            model.network.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
        except (pickle.UnpicklingError, RuntimeError, EOFError, TypeError, KeyError, IndexError) as error:
            raise InputError(
                f"{path} is not one of the authors' checkpoints: {' '.join(str(error).split())[:200]}"
            ) from None
        model.units.calibrate(torch.from_numpy(SCENES[scene].values()))
        model._read_graph()
        return model.eval()

    def finish(self, split: Split, steps: int) -> None:
        self._read_graph()

    def _read_graph(self) -> None:
        self.graph = strongest_edges(self.concepts, self.network.dag.A.detach().cpu().numpy(), _WEAKEST_EDGE)

    @property
    def units(self) -> Units:
        return self._units

    def forward(self, images: Tensor, labels: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        noise = noise.unflatten(1, (len(self.concepts), -1))
        nelbo, kl, reconstruction, _, _ = self.network.negative_elbo_bound(
            self._with_alpha(images), labels, noise=noise
        )
        terms = {"reconstruction": reconstruction, "kl": kl, "mask_and_label": nelbo - kl - reconstruction}
        return terms | {"acyclicity": self.network.acyclicity_penalty()}

    def recipe(self, rows: int) -> Recipe:
        groups, steps = [{"params": [*self.parameters()], "lr": _RATE}], _EPOCHS * math.ceil(rows / _BATCH)
        return Recipe(
            self, groups, steps, self.network.z_dim, _BATCH, (0.9, 0.999), local_optimiser=lambda: Adam(self, _RATE)
        )

    def infer(self, images: Tensor) -> Latents:
        eps = self.network.encode(self._with_alpha(images))
        return Latents(self.network.mix(eps)[1], eps)

    def values_of(self, latents: Latents) -> Tensor:
        centre, scale = self.network.label_scales()
        return latents.z.mean(2) * scale + centre

    def decode(self, latents: Latents) -> Tensor:
        return self.network.decode(latents.z).unflatten(1, self.network.image_shape)[:, : self.image_shape[0]].sigmoid()

    def intervene(self, latents: Latents, chosen: Tensor, values: Tensor) -> Latents:
        centre, scale = self.network.label_scales()
        scaled = ((values - centre) / scale).float()
        return latents._replace(z=self.network.mix(latents.extra, chosen[..., None], scaled[..., None])[1])

    def generate(self, chosen: Tensor, values: Tensor, generator: torch.Generator | None) -> Latents:
        eps = torch.randn(*values.shape, self.config.d, generator=generator).to(values.device)
        return self.intervene(Latents(eps, eps), chosen, values)

    def _with_alpha(self, images: Tensor) -> Tensor:
        return torch.cat([images, torch.ones_like(images[:, :1])], 1) if images.shape[1] == 3 else images
