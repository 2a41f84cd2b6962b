"""Does counterfactual augmentation help a classifier that is trained on a biased set? Does it beat resampling?

In 97% of the training pictures a ring is red and a disc is blue. In the test pictures colour says nothing.
"""

import pandas as pd
import torch
from torch import Tensor, nn

import cvae_fast as cf

SEEDS = range(3)


def draw(count: int, bias: float) -> tuple[Tensor, Tensor, Tensor]:
    """Noisy pictures `[count,3,16,16]`, whether each shows a ring, and whether it is red."""
    ring = torch.rand(count) < 0.5
    red = ring == (torch.rand(count) < bias)
    x, y, radius = 7.5 + 4 * (torch.rand(3, count, 1, 1) - 0.5)
    distance = torch.hypot(torch.arange(16) - x, torch.arange(16)[:, None] - y)
    shape = (radius / 2 + 1 - distance).clamp(0, 1) - ring[:, None, None] * (2 - distance).clamp(0, 1)
    colour = torch.stack([0.2 + 0.7 * red, torch.full((count,), 0.2), 0.9 - 0.7 * red], 1)
    images = shape[:, None] * colour[..., None, None] + 0.1 * torch.rand(count, 3, 16, 16)
    return images, ring, red


def classifier(images: Tensor, ring: Tensor, weights: Tensor, seed: int) -> nn.Module:
    """The same network and the same steps, whatever it is given."""
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Conv2d(3, 8, 5), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.ReLU(), nn.Linear(8, 2))
    optimiser = torch.optim.Adam(network.parameters(), 0.01, fused=True)
    for rows in torch.multinomial(weights, 150 * 32, replacement=True).split(32):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(images[rows]), ring[rows].long()).backward()
        optimiser.step()
    return network


torch.manual_seed(0)
(images, ring, red), (test_images, test_ring, test_red) = draw(800, bias=0.97), draw(1000, bias=0.5)

# Ring and colour go together, but neither causes the other: say so, or setting one would move both.
labels = pd.DataFrame({"ring": ring.numpy(), "red": red.numpy()})
model = cf.fit(cf.load_data(images, labels), graph=[], steps=200)
recoloured = model.counterfactual(images, {"red": ~red}, labels=labels).images

group = 2 * ring + red
training_sets = {
    "as it is": (images, ring, torch.ones(len(images))),
    "resampled": (images, ring, 1 / group.bincount()[group]),
    "augmented": (torch.cat([images, recoloured]), ring.repeat(2), torch.ones(2 * len(images))),
    "a new, unbiased one": (*draw(len(images), bias=0.5)[:2], torch.ones(len(images))),
}
rows = []
for name, training_set in training_sets.items():
    for seed in SEEDS:
        right = (classifier(*training_set, seed)(test_images).argmax(1) == test_ring).float()
        worst = min(right[2 * test_ring + test_red == k].mean().item() for k in range(4))
        rows.append({"training set": name, "accuracy": right.mean().item(), "worst group": worst})
results = pd.DataFrame(rows).groupby("training set", sort=False).agg(["mean", "std"])
print(results.round(3))
