"""The authors' network. Modules and parameters have their names, so that state dicts pass both ways."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import ELU, Linear, Module, ModuleDict, Parameter, Sequential
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss

from cvae_fast import ops
from cvae_fast.models.original.wide import WideLinear, summed

# Each concept's (centre, scale), as the authors fixed them.
LABEL_SCALES = {
    "pendulum": ((0, 44), (100, 40), (6.5, 3.5), (10, 5)),
    "flow": ((20, 15), (2, 2), (59.5, 26.5), (10.5, 4.5)),
}
# The concepts whose interventions come after the mask layer. The others come before it.
_SET_AFTER_MIXING = {"pendulum": (2, 3), "flow": (2,)}
_INITIAL_EDGES = ((0, 1), (0, 2), (0, 3), (1, 2), (1, 3))
_NEVER_USED = re.compile(r"(enc\.fc\d|dec\.net[56]|mask_[zu]\.net)\.|dag\.[BI]$")


def _network(*sizes: int, wide: int | None = None) -> Sequential:
    layers = [(WideLinear if i == wide else Linear)(*pair) for i, pair in enumerate(itertools.pairwise(sizes))]
    return Sequential(*[module for layer in layers for module in (layer, ELU())][:-1])


class _Dag(Module):
    def __init__(self, A: Tensor) -> None:
        super().__init__()
        self.A = Parameter(A)


class _Attention(Module):
    def __init__(self, d: int) -> None:
        super().__init__()
        self.M = Parameter(torch.randn(d, d))

    def forward(self, z: Tensor, eps: Tensor) -> Tensor:
        return (z @ self.M @ eps.mT).sigmoid().softmax(1) @ eps


class _PerConcept(ModuleDict):
    def __init__(self, n: int, *sizes: int, wide: int | None = None) -> None:
        super().__init__({f"net{i + 1}": _network(*sizes, wide=wide) for i in range(n)})

    @property
    def nets(self) -> list[Any]:
        return list(self.values())

    def mixing_weights(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The two-layer networks as `masked_mix` takes them, with summed parents."""
        w1, b1, w2, b2 = map(torch.stack, zip(*(net.parameters() for net in self.nets), strict=True))
        return w1.mT[:, None], b1, w2.mT, b2


class CausalVAE(Module):
    """`z1_dim` concepts of width `z2_dim`. The positional arguments are the authors', in their order.

    `label_scale` gives each concept's (centre, scale) for data other than the two scenes.
    """

    label_centre: Tensor
    label_scale: Tensor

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
        scene: str = "pendulum",
        label_scale: Sequence[Sequence[float]] | None = None,
        image_shape: tuple[int, int, int] = (4, 96, 96),
    ) -> None:
        super().__init__()
        n, d, pixels = z1_dim, z2_dim, image_shape[0] * image_shape[1] * image_shape[2]
        if scene not in LABEL_SCALES:
            raise ValueError(f"scene must be one of {', '.join(LABEL_SCALES)}, got {scene!r}")
        if z_dim not in (16, n * d):  # 16 is the default
            raise ValueError(f"z_dim must be z1_dim × z2_dim = {n * d}, got {z_dim}")
        scales = torch.tensor(label_scale or (LABEL_SCALES[scene] if n == 4 else [(0, 1)] * n), dtype=torch.float32)
        if scales.shape != (n, 2):
            raise ValueError(f"label_scale must hold a (centre, scale) for each of the {n} concepts")
        self.name, self.z_dim, self.z1_dim, self.z2_dim = name, n * d, n, d
        self.scene, self.image_shape = scene, image_shape
        self.register_buffer("label_centre", scales[:, 0].clone(), persistent=False)
        self.register_buffer("label_scale", scales[:, 1].clone(), persistent=False)
        A = torch.zeros(n, n)
        for cause, effect in _INITIAL_EDGES if initial else ():
            A[cause : cause + 1, effect : effect + 1] = 1
        self.enc = ModuleDict({"net": _network(pixels, 900, 300, 2 * n * d, wide=0)})
        self.dec = _PerConcept(n, d, 300, 300, 1024, pixels, wide=3)
        self.dag = _Dag(A)
        self.attn = _Attention(d)
        self.mask_z, self.mask_u = _PerConcept(n, d, 32, d), _PerConcept(n, 1, 32, 1)
        self.register_load_state_dict_pre_hook(_drop_unused)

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
        label, eps = label.to(self.label_scale), self.encode(x)
        chosen = None if mask is None else torch.arange(self.z1_dim, device=eps.device)[:, None] == mask
        z, mixed = self.mix(eps, chosen, 0 if adj is None else adj)
        drawn = mixed + lambdav**0.5 * (torch.randn_like(mixed) if noise is None else noise)
        logits = self.decode(drawn).view(x.shape)
        rec = binary_cross_entropy_with_logits(logits, x.to(logits.dtype)) * x.shape[-1]
        centred = ((label - self.label_centre) / self.label_scale)[..., None]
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
        """ε `[B,n,d]`. The network's other outputs are variances that the authors never use."""
        return (
            self.enc["net"](x.flatten(1))[:, : self.z_dim].unflatten(1, (self.z1_dim, self.z2_dim)).to(self.dag.A.dtype)
        )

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
        attention = self.attn(z, eps)
        attention = with_set(attention, early if self.scene == "pendulum" else None)
        return z, with_set(ops.masked_mix(self.dag.A, z, *self.mask_z.mixing_weights()) + attention, late)

    def decode(self, z: Tensor) -> Tensor:
        """Flat logits: the mean of each concept's own network."""
        nets = self.dec.nets
        return summed([net[-1] for net in nets], [net[:-1](x) for net, x in zip(nets, z.unbind(1), strict=True)]) / len(
            nets
        )


def _drop_unused(model: CausalVAE, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Their checkpoints hold 88 M weights that nothing reads. With five concepts or more, dec.net5 is ours."""
    own = model.state_dict().keys()
    for key in list(state):
        name = key.removeprefix(prefix)
        if key.startswith(prefix) and name not in own and _NEVER_USED.match(name):
            del state[key]
