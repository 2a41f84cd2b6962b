"""Where the extra latents of real pictures lie. They fill little of N(0, I), and the rest decodes to nonsense."""

import torch
from torch import Tensor, nn

_COMPONENTS, _POINTS_FOR_EACH, _ROUNDS = 32, 100, 20


def k_means(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Better `centres` `[K,D]`, and each point's own as one-hot `[N,K]`."""
    for _ in range(_ROUNDS):
        members = nn.functional.one_hot(torch.cdist(points, centres).argmin(1), len(centres)).to(points.dtype)
        centres = members.T @ points / members.sum(0).clamp(min=1)[:, None]
    return centres, members


class Mixture(nn.Module):
    """Gaussians with full covariance, one for each k-means cluster."""

    MOST_POINTS = 4096
    shares: Tensor
    centres: Tensor
    factors: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("shares", torch.full((_COMPONENTS,), 1 / _COMPONENTS))
        self.register_buffer("centres", torch.zeros(_COMPONENTS, size))
        self.register_buffer("factors", torch.eye(size).repeat(_COMPONENTS, 1, 1))

    def fit(self, points: Tensor) -> None:
        points, count = points.cpu().double(), min(_COMPONENTS, max(1, len(points) // _POINTS_FOR_EACH))
        if not points.shape[1]:
            return
        centres, members = k_means(points, points[:: len(points) // count][:count])
        weights = members / members.sum(0).clamp(min=1)
        offsets = (points - centres[:, None]) * weights.T.sqrt()[..., None]
        self.shares.zero_()
        self.shares[:count], self.centres[:count] = members.mean(0), centres
        self.factors[:count] = torch.linalg.cholesky(offsets.mT @ offsets + 1e-6 * torch.eye(points.shape[1]))

    def sample(self, count: int, generator: torch.Generator | None) -> Tensor:
        uniform = torch.rand(count, generator=generator).to(self.shares.device)
        normal = torch.randn(count, self.centres.shape[1], 1, generator=generator).to(self.shares.device)
        bounds = self.shares.cumsum(0)
        chosen = torch.searchsorted(bounds, uniform * bounds[-1]).clamp(max=len(bounds) - 1)
        return self.centres[chosen] + (self.factors[chosen] @ normal)[..., 0]
