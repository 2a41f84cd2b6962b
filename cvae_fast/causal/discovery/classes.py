"""Categorical concepts in a family, as parents and as the effect."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from cvae_fast.causal.discovery.columns import Columns
from cvae_fast.causal.discovery.regression import Mechanism, Regressions
from cvae_fast.descent import Adam

_MOST_GROUPS = 12  # an effect's classes are merged with their like down to this many, and so are its parents'
_STEPS, _BATCH, _RATE, _WEIGHT_DECAY = 250, 128, 0.05, 0.1
_ROUNDS = 3


def class_means(columns: Columns, parents: Tensor, targets: Tensor, usable: Tensor) -> tuple[Tensor, Tensor]:
    """The inputs `[F,N,parents]` for a regression on numbers, and how many free numbers `[F,1]` went into them.

    A class stands for its share in the best additive fit of the target, however many classes there are.
    """
    inputs, categorical = columns.values[parents].mT.clone(), columns.categorical[parents]
    if not categorical.any():
        return inputs, torch.zeros(())
    classes, count = columns.classes[parents], int(columns.classes.max()) + 1
    centres = (targets * usable).sum(1, keepdim=True) / usable.sum(1, keepdim=True).clamp(min=1)
    parts, left = torch.zeros_like(inputs), (targets - centres) * usable
    free = torch.zeros(len(parents), 1)
    for round_ in range(_ROUNDS):
        for k in range(parents.shape[1]):
            left += parts[..., k]
            sums, sizes = (torch.zeros(len(parents), count).scatter_add_(1, classes[:, k], x) for x in (left, usable))
            own = inputs[..., k] * usable
            line = own * (own * left).sum(1, keepdim=True) / own.square().sum(1, keepdim=True).clamp(min=1e-6)
            means = (sums / sizes.clamp(min=1)).gather(1, classes[:, k]) * usable
            parts[..., k] = torch.where(categorical[:, k, None], means, line)
            left -= parts[..., k]
            free += (round_ == 0) * ((sizes > 0).sum(1, keepdim=True) - 1).clamp(min=0)
    scaled = parts / parts.square().mean(1, keepdim=True).sqrt().clamp(min=1e-6)
    return torch.where(categorical[:, None], scaled, inputs), free


def class_surprise(
    columns: Columns,
    blurred: Tensor,
    effects: Tensor,
    parents: Tensor,
    usable: Tensor,
    mechanism: Mechanism,
    backend: str,
    seed: int,
) -> tuple[Tensor, Tensor]:
    """`[F,N]`: −log p(each row's class | its parents), from a network that was fitted to the other half of the rows;
    and the same with the parents' `blurred` values."""
    counts = (columns.classes.amax(1, keepdim=True) + 1).clamp(min=_MOST_GROUPS)
    groups = columns.classes * _MOST_GROUPS // counts
    targets, (families, rows), outputs = groups[effects], usable.shape, int(groups[effects].max()) + 1
    frequencies = torch.full((families, outputs), 0.5).scatter_add_(1, targets, usable)
    base = (frequencies / frequencies.sum(1, keepdim=True)).log()
    if not parents.shape[1]:
        return (-base.gather(1, targets),) * 2
    width = int(groups[parents].max()) + 1
    plain_codes, blurred_codes = (
        torch.where(
            columns.categorical[:, None, None],
            2.0 * one_hot(groups.clamp(max=width - 1), width),
            values[..., None] * (torch.arange(width) == 0),
        )
        for values in (columns.values, blurred)
    )
    generator = torch.Generator().manual_seed(seed)
    halves = torch.arange(rows) // (32 if rows >= 256 else 1) % 2
    regressions = Regressions(2 * families, 1, parents.shape[1] * width, mechanism, backend, generator, outputs)
    adam = Adam(regressions.parameters, (0.9, 0.98), _WEIGHT_DECAY * 1000 / rows)
    sides = [(halves == side).nonzero()[:, 0] for side in (0, 1)]

    def surprise(batch: Tensor, codes: Tensor) -> Tensor:
        """For rows `[2,B]`, one set for each half's network."""
        inputs = codes[parents[None, :, None], batch[:, None, :, None]].flatten(0, 1).flatten(2)[:, :, None]
        logits = regressions(torch.ones(2 * families, 1, 1), inputs).view(2, families, -1, outputs) + base[:, None]
        return cross_entropy(logits.movedim(3, 1), targets[:, batch].movedim(1, 0), reduction="none")

    for step in range(_STEPS):
        batch = torch.stack([side[torch.randint(len(side), (_BATCH,), generator=generator)] for side in sides])
        (surprise(batch, plain_codes) * usable[:, batch].movedim(1, 0)).sum().backward()
        adam.step(_RATE * min(1, 2 * (1 - step / _STEPS)))

    @torch.no_grad()
    def held_out(codes: Tensor) -> Tensor:
        both = torch.cat([surprise(part.expand(2, -1), codes) for part in torch.arange(rows).split(4 * _BATCH)], 2)
        return torch.where(halves == 0, both[1], both[0])

    return held_out(plain_codes), held_out(blurred_codes)
