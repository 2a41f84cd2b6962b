"""What the baselines share: no graph, and a concept is one latent, chosen and scaled after training."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from cvae_fast.causal.discovery.columns import check_columns
from cvae_fast.causal.graph import from_records
from cvae_fast.causal.units import Units
from cvae_fast.data.dataset import Data, Split
from cvae_fast.models.backbone import BackboneModel
from cvae_fast.models.interface import GraphLearner, Latents, Options
from cvae_fast.models.recipe import Recipe
from cvae_fast.nets.encoder import Features, log_deviation_of
from cvae_fast.nets.parts import Groups
from cvae_fast.scoring.disentanglement import best_pairs
from cvae_fast.scoring.metrics import mic_tic

_MATCHING_ROWS = 1000


class Gaussian(NamedTuple):
    mean: Tensor
    log_deviation: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        return self.mean + self.log_deviation.exp() * noise


class Baseline(BackboneModel):
    """`Latents.z` `[B,code_size,1]` is the code: the decoder's inputs, then any latents above them.
    `Latents.extra` is empty."""

    place: Tensor  # [n]: each concept's latent
    centre: Tensor  # [n]: a latent is centre + scale · the standardised label
    scale: Tensor

    def build(self) -> int:
        n = len(self.concepts)
        self._units, self.decoded_size = Units(self.variables), n * self.config.d + self.config.extra
        self.register_buffer("place", torch.arange(n))
        self.register_buffer("centre", torch.zeros(n))
        self.register_buffer("scale", torch.ones(n))
        return n * self.config.d

    @classmethod
    def for_data(cls, data: Data, learn_graph: GraphLearner, options: Options) -> Self:
        options.refuse("mechanism", networks=("auto", "scene"))
        check_columns(data.train.labels.double().numpy(), data.concepts)
        return cls.calibrated(data, from_records(data.concepts, []), options)

    @property
    def units(self) -> Units:
        return self._units

    @property
    def code_size(self) -> int:
        return self.decoded_size

    @property
    def noise_size(self) -> int:
        return self.code_size

    def parameter_groups(self) -> Groups:
        own = [x for name, x in self.named_parameters() if not name.startswith(("encoder.", "decoder."))]
        return [{"params": own, "lr": self.config.networks.rates.own_module}]

    def posterior(self, features: Features) -> Gaussian:
        """Over all of the decoder's inputs."""
        mean, spread = self.encoder.concepts(features)
        extra, log_deviation = self.encoder.extras(features, mean)
        return Gaussian(torch.cat([mean, extra], 1), torch.cat([log_deviation_of(spread), log_deviation], 1))

    def reconstruction(self, inputs: Tensor, images: Tensor, progress: Tensor) -> dict[str, Tensor]:
        return self.decoder.losses(inputs, images, inputs[:, :0], progress)

    def latents_from(self, code: Tensor) -> Latents:
        return Latents(code[..., None], code[:, :0])

    def infer(self, images: Tensor) -> Latents:
        return self.latents_from(self.posterior(self.encoder(images)).mean)

    def decode(self, latents: Latents) -> Tensor:
        return super().decode(latents._replace(z=latents.z[:, : self.decoded_size]))

    def finish(self, split: Split, steps: int) -> Recipe | None:
        self.align(split)
        return super().finish(split, steps)

    def align(self, split: Split) -> None:
        """Gives each concept's latent the mean and deviation of its labels, on training pictures."""
        latents, labels = self.latents_of(split, _MATCHING_ROWS)
        code, labels = latents.z[..., 0].cpu(), self.units.standardise(labels).cpu()
        if self.unsupervised:
            self.place.copy_(best_assignment(code, labels))
        for i, label in enumerate(labels.T):
            latent, label = code[~label.isnan(), int(self.place[i])], label[~label.isnan()]
            if len(label) > 1 and label.std() > 0:
                scale = (latent.std().clamp(min=1e-6) / label.std()).copysign(torch.stack([latent, label]).cov()[0, 1])
                self.centre[i], self.scale[i] = latent.mean() - scale * label.mean(), scale

    def values_of(self, latents: Latents) -> Tensor:
        return self.units.restore((latents.z[:, self.place, 0] - self.centre) / self.scale)

    def intervene(self, latents: Latents, chosen: Tensor, values: Tensor) -> Latents:
        code = latents.z[..., 0]
        fixed, targets = torch.zeros_like(code, dtype=torch.bool), torch.zeros_like(code)
        fixed[:, self.place], targets[:, self.place] = chosen, self.centre + self.scale * self.units.standardise(values)
        return latents._replace(z=self.propagate(code, fixed, targets)[..., None])

    def propagate(self, code: Tensor, fixed: Tensor, targets: Tensor) -> Tensor:
        """The code with its `fixed` latents at their `targets`."""
        return torch.where(fixed, targets, code)

    def prior_sample(self, noise: Tensor) -> Tensor:
        return noise

    def generate(self, chosen: Tensor, values: Tensor, generator: torch.Generator | None) -> Latents:
        noise = torch.randn(len(values), self.code_size, generator=generator).to(values.device)
        return self.intervene(self.latents_from(self.prior_sample(noise)), chosen, values)


def best_assignment(code: Tensor, labels: Tensor) -> Tensor:
    """A different column of `code` for each column of `labels`, so that their MICs have the largest sum."""
    mics = np.zeros((labels.shape[1], code.shape[1]))
    for i, label in enumerate(labels.T):
        if (known := ~label.isnan()).sum() > 1:
            mics[i] = [mic_tic(latent, label[known])[0] for latent in code[known].T]
    return torch.tensor([latent for _, latent in best_pairs(mics)])
