"""CausalLayer and MaskLayer inside your own model and training loop."""

import torch
from torch import Tensor, nn

from cvae_fast.layers import CausalLayer, MaskLayer


class Model(nn.Module):
    def __init__(self, features: int, n: int, d: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(features, n * d), nn.Unflatten(1, (n, d)))
        self.causal, self.mask = CausalLayer(n), MaskLayer(n, d)
        self.decoder = nn.Sequential(nn.Flatten(), nn.Linear(n * d, features))

    def loss(self, x: Tensor, labels: Tensor) -> Tensor:
        z = self.causal(self.encoder(x))
        reconstruction = (self.decoder(z) - x).square().mean()
        supervision = (z - labels[..., None]).square().mean()
        from_parents = (self.mask(self.causal.A, z) - z).square().mean()
        return reconstruction + supervision + 0.1 * from_parents + 1000 * self.causal.acyclicity()


torch.manual_seed(0)
cause = torch.randn(512)
labels = torch.stack([cause, cause.square() - 1 + 0.1 * torch.randn(512)], 1)
x = labels @ torch.randn(2, 10)

model = Model(features=10, n=2, d=4)
optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(600):
    optimiser.zero_grad()
    loss = model.loss(x, labels)
    loss.backward()
    optimiser.step()
print(f"loss {loss.item():.3f}; A =\n{model.causal.A.detach()}")
