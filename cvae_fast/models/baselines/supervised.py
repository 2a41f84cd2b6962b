"""Baselines that use the labels, but know no causes. The first latents are the concepts, one for each."""

from dataclasses import replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cvae_fast.data.dataset import Data, Split
from cvae_fast.errors import InputError
from cvae_fast.models.baselines.base import Baseline, Gaussian
from cvae_fast.models.interface import GraphLearner, Options
from cvae_fast.models.losses import SUPERVISION, gaussian_loss, kl_to_standard, mean_total
from cvae_fast.models.recipe import Recipe
from cvae_fast.nets.encoder import log_deviation_of

_GROUP = 8
_INVARIANCE = 0.01  # the paper's scale for the clamped latents' gradient


class _Supervised(Baseline):
    @classmethod
    def for_data(cls, data: Data, learn_graph: GraphLearner, options: Options) -> Self:
        if options.d not in (None, 1):
            raise InputError(f"this method has one latent for each concept, so d must be 1, got {options.d}")
        return super().for_data(data, learn_graph, options)


class ConditionalVAE(_Supervised):
    """Kingma et al., 2014, model M2: the decoder reads the labels, and q(u|x) supplies those that are unknown."""

    def forward(self, images: Tensor, labels: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        n, features, u = len(self.concepts), self.encoder(images), self.units.standardise(labels)
        known, u = ~u.isnan(), u.nan_to_num()
        mean, spread = self.encoder.concepts(features)
        q_labels = Gaussian(mean, log_deviation_of(spread + 2))
        given = torch.where(known, u, q_labels.sample(noise[:, :n]))
        q = Gaussian(*self.encoder.extras(features, given))
        terms = self.reconstruction(torch.cat([given, q.sample(noise[:, n:])], 1), images, progress)
        kl = mean_total(kl_to_standard(*q)) + mean_total(~known * kl_to_standard(*q_labels))
        label = mean_total(known * gaussian_loss(mean - u, q_labels.log_deviation))
        return terms | {"kl": kl, "label": SUPERVISION * label}

    def align(self, split: Split) -> None:
        """Its latents are in the standardised labels' units already."""


class InverseGraphicsNetwork(_Supervised):
    """DC-IGN, Kulkarni et al., 2015. It trains on groups of pictures in which one concept changes, or none.
    All other latents are clamped to the group's mean, and pulled towards it.

    The paper renders such groups. Observed data has none, so we take the nearest that the labels offer.
    """

    _labels: NDArray[np.float32]

    @classmethod
    def for_data(cls, data: Data, learn_graph: GraphLearner, options: Options) -> Self:
        model = super().for_data(data, learn_graph, options)
        model._labels = model.units.standardise(data.train.labels).numpy()
        if (complete := (~np.isnan(model._labels).any(1)).sum()) < _GROUP:
            raise InputError(f"the method dc-ign needs {_GROUP} images with every label, got {complete}")
        return model

    @property
    def noise_size(self) -> int:
        """The largest of a group's last n + 1 numbers says what changes in it: a concept, or all else."""
        return super().noise_size + len(self.concepts) + 1

    def recipe(self, rows: int) -> Recipe:
        return replace(super().recipe(rows), choose_rows=self._groups)

    def forward(self, images: Tensor, labels: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        n, q = len(self.concepts), self.posterior(self.encoder(images))
        first = torch.arange(len(images), device=images.device) // _GROUP * _GROUP
        kinds = torch.arange(q.mean.shape[1], device=images.device).clamp(max=n)
        active = kinds == noise[first, -n - 1 :].argmax(1, keepdim=True)
        z, together = q.sample(noise[:, : -n - 1]), (first[:, None] == first).float()
        centres = (together @ z / together.sum(1, keepdim=True)).detach().float()
        terms = self.reconstruction(torch.where(active, z, centres), images, progress)
        terms["kl"] = mean_total(kl_to_standard(*q))
        return terms | {"invariance": _INVARIANCE * mean_total(~active * (z - centres).square() / 2)}

    def _groups(
        self, rows: NDArray[np.int64], noise: NDArray[np.float32], rng: np.random.Generator
    ) -> NDArray[np.int64]:
        n = len(self.concepts)
        candidates = np.unique(rows[~np.isnan(self._labels[rows]).any(1)])
        candidates = np.resize(candidates, max(_GROUP, len(candidates)))
        labels, groups = self._labels[candidates].T.copy(), []
        for active in noise[::_GROUP, -n - 1 :].argmax(1):
            changes = np.square(labels - labels[:, rng.integers(len(candidates)), None])
            wanted = changes[active] if active < n else 0
            strays = (changes.sum(0) - wanted) / (wanted + 1e-12)
            groups.append(candidates[np.argpartition(strays, _GROUP - 1)[:_GROUP]])
        return np.concatenate(groups)[: len(noise)]
