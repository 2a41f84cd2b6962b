"""Short polynomials in a few of many gauges, chosen from very few labels."""

from typing import NamedTuple

import torch
from torch import Tensor

_COMMITTEE, _GAUGES_SEEN = 15, 0.6  # each member misses one fold of the labels, and sees this fraction of the gauges
_MOST_DEGREE, _ROWS_FOR_EACH_TERM, _MOST_TERMS = 3, 4, 16
# To be worth its place, a term must shrink the leave-one-out error by this factor. A new gauge is one of hundreds.
_NEW_GAUGE, _NEW_PRODUCT = 0.8, 0.92


class _Formula(NamedTuple):
    terms: list[list[int]]  # each is a product of gauges
    weights: Tensor

    def __call__(self, gauges: Tensor) -> Tensor:
        return _design(gauges, self.terms) @ self.weights


class Committee:
    """Reads one concept from standardised `gauges` `[N,F]`. Its `error` is the mean absolute one on labels that
    a member did not see, so it includes the luck of choosing among the gauges."""

    def __init__(self, gauges: Tensor, labels: Tensor, generator: torch.Generator) -> None:
        self._members, unseen = [], torch.empty_like(labels)
        for fold in range(_COMMITTEE):
            used = torch.arange(len(labels)) % _COMMITTEE != fold
            offered = (torch.rand(gauges.shape[1], generator=generator) < _GAUGES_SEEN).nonzero()[:, 0].tolist()
            self._members.append(formula := _select(gauges[used], labels[used], offered))
            unseen[~used] = formula(gauges[~used])
        self.error = (unseen - labels).abs().mean().item()

    def __call__(self, gauges: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of the middle half of the members, and how far those disagree."""
        middle = (
            torch.stack([member(gauges) for member in self._members])
            .sort(0)
            .values[_COMMITTEE // 4 : -(_COMMITTEE // 4)]
        )
        return middle.mean(0), (middle[-1] - middle[0]) / 2


def _design(gauges: Tensor, terms: list[list[int]]) -> Tensor:
    return torch.stack([gauges[:, term].prod(1) for term in terms], 1)


def _select(gauges: Tensor, labels: Tensor, offered: list[int]) -> _Formula:
    """Forward selection. The candidates are kept orthogonal to the chosen terms, so that each one's leave-one-out
    error comes in closed form."""
    terms, candidates = [list[int]()], [[gauge] for gauge in offered]
    basis = torch.full_like(labels, len(labels) ** -0.5)[:, None]
    columns, errors, least = gauges[:, offered], labels - labels.mean(), torch.inf
    while candidates and len(terms) <= min(_MOST_TERMS, len(labels) // _ROWS_FOR_EACH_TERM + 1):
        columns = columns - basis @ (basis.T @ columns)
        directions, leverage = columns / (sizes := columns.norm(dim=0)), basis.square().sum(1, keepdim=True)
        left_out = (errors[:, None] - directions * (errors @ directions)) / (1 - leverage - directions.square())
        scores = left_out.square().mean(0).sqrt().where(sizes > 1e-3, torch.inf).nan_to_num(torch.inf, torch.inf)
        hurdles = torch.where(torch.arange(len(scores)) < len(offered), _NEW_GAUGE, _NEW_PRODUCT)
        if not scores[best := int((scores / hurdles).argmin())] < hurdles[best] * least:
            break
        terms.append(candidates[best])
        least, basis = scores[best].item(), torch.cat([basis, directions[:, best, None]], 1)
        errors = errors - basis[:, -1] * (errors @ basis[:, -1])
        products = {tuple(sorted(a + b)) for a in terms if 0 < len(a) < _MOST_DEGREE for b in terms if len(b) == 1}
        if new := [list(term) for term in sorted(products) if list(term) not in candidates[len(offered) :]]:
            candidates, columns = candidates + new, torch.cat([columns, _design(gauges, new)], 1)
    return _Formula(terms, torch.linalg.lstsq(_design(gauges, terms), labels[:, None]).solution[:, 0])
