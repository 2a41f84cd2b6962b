"""The authors' network. Modules and parameters have their names, so that state dicts pass both ways."""

import re
import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss

from cvae_fast import ops
from cvae_fast.models.original import parts

# Each concept's (centre, scale), as the authors fixed them.
LABEL_SCALES = {
    "pendulum": ((0, 44), (100, 40), (6.5, 3.5), (10, 5)),
    "flow": ((20, 15), (2, 2), (59.5, 26.5), (10.5, 4.5)),
}
# The concepts whose interventions come after the mask layer. The others come before it.
_SET_AFTER_MIXING = {"pendulum": (2, 3), "flow": (2,)}
_INITIAL_EDGES = ((0, 1), (0, 2), (0, 3), (1, 2), (1, 3))
_WHICH_SCENE = (
    "the authors have a model for each scene, and this is Pendulum's: import CausalVAE from "
    "cvae_fast.original.pendulum or cvae_fast.original.flow, or give scene= or label_scale="
)
_NEVER_USED = re.compile(r"(enc\.fc\d|dec\.net[56]|mask_[zu]\.net)\.|dag\.[BI]$")


class CausalVAE(Module):
    """`z1_dim` concepts of width `z2_dim`. The positional arguments are the authors', in their order.

    `label_scale` gives each concept's (centre, scale) for data other than the two scenes. It becomes
    `scale`, an array that may be assigned or changed in place.
    """

    _scales: Tensor

    def __init__(
        self,
        nn: str = "mask",
        name: str = "vae",
        z_dim: int = 16,
        z1_dim: int = 4,
        z2_dim: int = 4,
        inference: bool = False,
        alpha: float = 0.3,
        beta: float = 1,
        initial: bool = True,
        *,
        scene: str | None = None,
        label_scale: ArrayLike | None = None,
        image_shape: tuple[int, int, int] = (4, 96, 96),
    ) -> None:
        super().__init__()
        n, d, pixels = z1_dim, z2_dim, image_shape[0] * image_shape[1] * image_shape[2]
        if scene is None and label_scale is None and n == 4:
            warnings.warn(_WHICH_SCENE, FutureWarning, stacklevel=2)
        if (scene := scene or "pendulum") not in LABEL_SCALES:
            raise ValueError(f"scene must be one of {', '.join(LABEL_SCALES)}, got {scene!r}")
        if z_dim not in (16, n * d):  # 16 is the default
            raise ValueError(f"z_dim must be z1_dim × z2_dim = {n * d}, got {z_dim}")
        self.name, self.z_dim, self.z1_dim, self.z2_dim = name, n * d, n, d
        self.scene, self.image_shape, self.channel = scene, image_shape, image_shape[0]
        usual = LABEL_SCALES[scene] if n == 4 else [(0, 1)] * n
        self.scale: Any = np.array(usual if label_scale is None else np.asarray(label_scale), dtype=np.float64)
        self.register_buffer("_scales", torch.zeros(n, 2), persistent=False)
        self._sent = np.empty(0)
        self.label_scales()
        A = torch.zeros(n, n)
        for cause, effect in _INITIAL_EDGES if initial else ():
            A[cause : cause + 1, effect : effect + 1] = 1
        self.enc, self.dec = parts.Encoder(pixels, n * d), parts.Decoder(n, d, pixels)
        self.dag, self.attn = parts.Dag(A), parts.Attention(d)
        self.mask_z, self.mask_u = parts.Mask(n, d), parts.Mask(n, 1)
        self.register_load_state_dict_pre_hook(_drop_unused)

    def label_scales(self) -> tuple[Tensor, ...]:
        """`scale` as centres and scales on the model's device, where it is sent only when it has changed."""
        if not np.array_equal(self.scale, self._sent):
            scale = np.array(np.asarray(self.scale), dtype=np.float64)
            if scale.shape != (self.z1_dim, 2):
                raise ValueError(f"label_scale must hold a (centre, scale) for each of the {self.z1_dim} concepts")
            self._sent, self._scales = scale, torch.from_numpy(scale).to(self._scales)
        return self._scales.unbind(1)

    def negative_elbo_bound(
        self,
        x: Tensor,
        label: Tensor,
        mask: int | None = None,
        sample: bool = False,
        adj: float | Tensor | None = None,
        alpha: float = 0.3,
        beta: float = 1,
        lambdav: float = 0.001,
        *,
        noise: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """(nelbo, kl, rec, logits, z), for images `x` in 0..1 and `label` `[B,n]` in raw units.

        `mask=i, adj=v` sets concept i to v. `noise` `[B,n,d]` is drawn unless it is given.
        """
        if label.shape != (len(x), self.z1_dim):
            raise ValueError(f"label must have shape [{len(x)}, {self.z1_dim}], got {list(label.shape)}")
        if mask is not None and (adj is None or mask not in range(self.z1_dim)):
            raise ValueError(f"mask must be a concept from 0 to {self.z1_dim - 1}, with its value in adj")
        centre, scale = self.label_scales()
        label, eps = label.to(scale), self.encode(x)
        chosen = None if mask is None else torch.arange(self.z1_dim, device=eps.device)[:, None] == mask
        z, mixed = self.mix(eps, chosen, 0 if adj is None else adj)
        drawn = mixed + lambdav**0.5 * (torch.randn_like(mixed) if noise is None else noise)
        logits = self.decode(drawn).view(x.shape)
        rec = binary_cross_entropy_with_logits(logits, x.to(logits.dtype)) * x.shape[-1]
        centred = ((label - centre) / scale)[..., None]
        kl = (alpha * eps.square() + beta * (z - centred).square()).sum() / (2 * len(x))
        mask_loss = (mixed - centred).square().sum() / (2 * len(x))
        label_loss = mse_loss(
            ops.masked_mix(self.dag.A, label[..., None], *self.mask_u.mixing_weights())[..., 0], label
        )
        return rec + kl + mask_loss + label_loss, kl, rec, logits, drawn

    def acyclicity_penalty(self) -> Tensor:
        """What the authors' scripts add to nelbo."""
        h = ops.acyclicity(self.dag.A)
        return 3 * h + h * h / 2

    def encode(self, x: Tensor) -> Tensor:
        """ε `[B,n,d]`."""
        return self.enc.encode(x)[0].unflatten(1, (self.z1_dim, self.z2_dim)).to(self.dag.A.dtype)

    def mix(self, eps: Tensor, chosen: Tensor | None = None, value: Tensor | float = 0) -> tuple[Tensor, Tensor]:
        """z, and what the decoder reads. The `chosen` concepts `[..,n,1]` are set to `value`."""

        def with_set(x: Tensor, where: Tensor | None) -> Tensor:
            return x if where is None else torch.where(where, value, x)

        early = late = None
        if chosen is not None:
            after = [self.z1_dim == 4 and i in _SET_AFTER_MIXING[self.scene] for i in range(self.z1_dim)]
            late = chosen & torch.tensor(after, device=eps.device)[:, None]
            early = chosen & ~late
        z = with_set(ops.causal_solve(self.dag.A, eps), early)
        attention = self.attn.attention(z, eps)[0]
        attention = with_set(attention, early if self.scene == "pendulum" else None)
        return z, with_set(ops.masked_mix(self.dag.A, z, *self.mask_z.mixing_weights()) + attention, late)

    def decode(self, z: Tensor) -> Tensor:
        return self.dec.decode_sep(z)[0]


def _drop_unused(model: CausalVAE, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Their checkpoints hold 88 M weights that nothing reads. With five concepts or more, dec.net5 is ours."""
    own = model.state_dict().keys()
    for key in list(state):
        name = key.removeprefix(prefix)
        if key.startswith(prefix) and name not in own and _NEVER_USED.match(name):
            del state[key]
