"""The search for tables that are linear, which needs only their covariance, and so has no limit on parents.

Under Gaussian noise every causal order fits equally well with all its edges, so the best one is that with the fewest.
Tensors have a leading axis for starts, or for bootstrap samples.
"""

import math
from collections.abc import Iterable

import networkx as nx
import numpy as np
import torch
from torch import Tensor

from cvae_fast.causal.discovery.columns import Columns
from cvae_fast.causal.discovery.equivalence import turned, turned_where
from cvae_fast.causal.discovery.independence import between_all
from cvae_fast.causal.discovery.orders import Integers, Mask
from cvae_fast.causal.graph import Knowledge

_MOST_COLUMNS, _ROWS_FOR_EACH = 64, 5
_FEWEST_STARTS, _SWEEPS, _SAMPLES = 8, 8, 40
_CELLS_IN_STARTS = 16_000  # small graphs get more of them
_CELLS_IN_TRIALS, _STALLS = 20_000, 4  # of the polishing: for each round, and rounds without a gain
_RIDGE = 1e-9
_BROKEN_RULE = 1e9  # nats
_DEPENDENT = 7.0  # in standard deviations of chance, which the largest of 2,000 pairs seldom reaches
_HOPELESS = 25.0  # more than a few wrong edges leave


def linear_graphs(columns: Columns, knowledge: Knowledge, insist: bool, generator: torch.Generator) -> Mask | None:
    """`[1 + samples,n,n]`: the DAG for all the rows, and for bootstrap samples. None if the table is of another kind
    or, unless we `insist`, if the noises that its DAG leaves are not independent."""
    (n, rows), values = columns.values.shape, columns.values.double()
    plain = columns.measured.all() and columns.known.all() and not columns.repeated.any()
    if not (plain and 1 < n <= min(_MOST_COLUMNS, rows / _ROWS_FOR_EACH)):
        return None
    search, whole = _Search(knowledge, rows), values.cov()[None]
    starts = torch.rand(max(_FEWEST_STARTS, min(8 * n, _CELLS_IN_STARTS // n**2)), n, generator=generator).argsort(1)
    starts[0] = _order_by_noise(values)
    orders, costs = search.improved(whole, starts, _SWEEPS, generator)
    finalists = torch.cat([starts[:1], orders[:1], orders[costs.argsort()[:2]]])

    def best_of(orders: Tensor) -> tuple[Mask | None, float]:
        """Its DAG, and how plainly the noises that this leaves depend on each other."""
        found = (_least_gaussian(x, values, knowledge) for x in search.edges(whole, orders)[0].numpy())
        edges = min(filter(_is_acyclic, found), key=lambda x: _cost(x, values), default=None)
        return edges, 0 if insist or edges is None else between_all(_noises(values, edges, range(n)))[1].max().item()

    if best_of(finalists)[1] > _HOPELESS:
        return None
    edges, dependence = best_of(torch.cat([finalists, search.polished(whole, finalists, generator)]))
    if edges is None or dependence > _DEPENDENT:
        return None
    resampled = torch.stack(
        [values[:, own].cov() for own in torch.randint(rows, (_SAMPLES, rows), generator=generator)]
    )
    # A bootstrap sample has the table's chance correlations as well as its own, so an edge costs it more.
    search, order = _Search(knowledge, rows, 1.5), torch.from_numpy(_order_of(edges)).expand(_SAMPLES, -1)
    others = search.edges(resampled, search.improved(resampled, order, 1, generator)[0])[0]
    return np.concatenate([edges[None], others.numpy()])


class _Search:
    def __init__(self, knowledge: Knowledge, rows: int, strictness: float = 1) -> None:
        self._required, self._allowed = map(torch.from_numpy, (knowledge.required, knowledge.allowed))
        self._rows, self._edge_cost = rows, strictness * math.log(rows)
        self._most = torch.where(self._allowed, self._edge_cost, torch.inf).T.double()  # [effect,cause]

    def improved(
        self, covariance: Tensor, orders: Tensor, sweeps: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Moves each concept in turn to its best place, as BOSS does (Andrews et al., 2023). Also returns the costs."""
        (count, n), costs = orders.shape, torch.full((len(orders),), torch.inf)
        for _ in range(sweeps):
            before = costs
            for moved in torch.randperm(n, generator=generator).tolist():
                others = orders[orders != moved].view(count, n - 1)
                totals = self._costs_of_places(covariance, others, moved)
                # The current place wins a tie, so that a sample keeps what its covariance has no say in.
                place = (totals - 1e-6 * (orders == moved)).argmin(1, keepdim=True)
                costs, orders = totals.amin(1), torch.full_like(orders, moved)
                orders[torch.arange(n) != place] = others.flatten()
            if (costs > before - 0.5).all():
                break
        return orders, costs

    def polished(self, covariance: Tensor, orders: Tensor, generator: torch.Generator) -> Tensor:
        """The best order `[1,n]` near these, by the exact cost, which `improved` only estimates. It turns random
        edges round, by moving the effect and its ancestors ahead of the cause, as GRaSP does (Lam et al., 2022)."""
        n, least, stalls = orders.shape[1], math.inf, 0
        count = _CELLS_IN_TRIALS // n**2
        while True:
            edges, costs = self.edges(covariance, orders)
            places = orders.argsort(1)
            costs += _BROKEN_RULE * (self._required & (places[:, :, None] > places[:, None])).sum((1, 2))
            stalls, least = (stalls + 1) * int(costs.min() > least - 0.5), costs.min().item()
            if stalls == _STALLS or not edges.any((1, 2)).all():
                return orders[costs.argmin(), None]
            kept = (costs < least + self._edge_cost / 2).nonzero()[:, 0]
            chosen, each = kept[torch.randint(len(kept), (count,), generator=generator)], torch.arange(count)
            reaches, place = torch.linalg.inv_ex(torch.eye(n) - edges[chosen].double())[0] > 0.5, places[chosen]
            turning = edges[chosen].flatten(1).float().multinomial(1, generator=generator)[:, 0]
            cause, effect = turning // n, turning % n
            ahead = (place < place[each, cause, None]) | reaches[each, :, effect]
            ahead[each, cause] = False
            orders = torch.cat([orders[costs.argmin(), None], (place + n * ~ahead).argsort(1)])

    def edges(self, covariance: Tensor, orders: Tensor) -> tuple[Tensor, Tensor]:
        """Each concept starts with all that come before it, and loses the weakest until the rest earn their place.
        Also returns the costs."""
        (count, n), place = orders.shape, orders.argsort(1)
        edges, each = (place[:, :, None] < place[:, None]) & self._allowed, torch.arange(count)
        costs = torch.zeros(count, dtype=torch.float64)
        for i, parents in enumerate(edges.unbind(2)):
            kept = parents | (torch.arange(n) == i)
            identity = torch.eye(n, dtype=torch.float64)
            precision = torch.linalg.inv(
                torch.where(kept[:, :, None] & kept[:, None], covariance + _RIDGE * identity, identity)
            )
            while True:
                gains = self._gains(precision[:, i].square() / (precision[:, i, i, None] * precision.diagonal(0, 1, 2)))
                gain, weakest = gains.where(parents & ~self._required[:, i], torch.inf).min(1)
                if not (weak := gain < self._edge_cost).any():
                    break
                column, pivot = precision[each, weakest], precision[each, weakest, weakest].where(weak, torch.inf)
                precision.baddbmm_(column[:, :, None], (column / pivot[:, None])[:, None], alpha=-1)
                parents[each, weakest] &= ~weak
            costs += self._edge_cost * parents.sum(1) - self._rows / 2 * precision[:, i, i].abs().log()
        return edges | self._required, costs

    def _costs_of_places(self, covariance: Tensor, others: Tensor, moved: int) -> Tensor:
        """A row of the inverse Cholesky factor is a concept's regression on those before it. With the moved one
        first and with it last, that gives every other concept's cost on either side of it."""
        own = torch.full_like(others[:, :1], moved)
        first, last = torch.cat([own, others], 1), torch.cat([others, own], 1)
        (_, with_it), (factor, without) = (_factors(covariance, order) for order in (first, last))
        after, before = (self._row_costs(*x) for x in ((with_it, first), (without, last)))
        loadings, without = factor[:, -1, :-1, None], without[:, :-1, :-1]
        slopes, left = (loadings * without).cumsum(1).square(), factor[:, -1].square().sum(1)[:, None, None]
        left = (left - loadings.square().cumsum(1)).clamp(min=_RIDGE)
        gains = self._gains(slopes / (slopes + left * without.square().cumsum(1) + 1e-300))
        itself = gains.minimum(self._most[moved, others][:, None]).sum(2)
        rules = self._required[moved, others].double() - self._required[others, moved].double()
        passing = (before[:, :-1] - after[:, 1:] + _BROKEN_RULE * rules).cumsum(1)
        start = after.sum(1, keepdim=True) + _BROKEN_RULE * self._required[:, moved].sum()
        return start + torch.nn.functional.pad(passing + itself, (1, 0))

    def _row_costs(self, inverse: Tensor, order: Tensor) -> Tensor:
        squares = inverse.square()
        gains = self._gains((squares / (squares.cumsum(1) + 1e-300)).tril_(-1))
        return gains.minimum(self._most[order[:, :, None], order[:, None]]).sum(2)

    def _gains(self, squared_correlations: Tensor) -> Tensor:
        return -self._rows / 2 * (1 - squared_correlations).clamp(min=1e-15).log()


def _factors(covariance: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    identity = torch.eye(order.shape[1], dtype=torch.float64)
    ordered = covariance[torch.arange(len(covariance))[:, None, None], order[:, :, None], order[:, None]]
    factor = torch.linalg.cholesky_ex(ordered + _RIDGE * identity).L
    return factor, torch.linalg.solve_triangular(factor, identity, upper=False)


def _noises(values: Tensor, edges: Mask, concepts: Iterable[int]) -> Tensor:
    def noise(effect: int) -> Tensor:
        causes = values[torch.from_numpy(edges[:, effect])]
        gram = causes @ causes.T + _RIDGE * torch.eye(len(causes))
        return values[effect] - torch.linalg.solve(gram, causes @ values[effect]) @ causes

    return torch.stack([*map(noise, concepts)])


def _standardised(noises: Tensor) -> Tensor:
    return noises / noises.std(1, keepdim=True).clamp(min=1e-12)


def _negentropies(noises: Tensor) -> Tensor:
    """The nats that each gains by not being Gaussian, as Hyvärinen approximates them. A mixture gains less."""
    standard = _standardised(noises)
    bell = (-standard.square() / 2).exp()
    return 7.4 * (standard * bell).mean(1).square() + 33.7 * (bell.mean(1) - 0.5**0.5).square()


def _cost(edges: Mask, values: Tensor) -> float:
    noises, rows = _noises(values, edges, range(len(edges))), values.shape[1]
    return (
        rows * (noises.std(1).clamp(min=1e-12).log() - _negentropies(noises)).sum().item()
        + math.log(rows) * edges.sum()
    )


def _order_by_noise(values: Tensor) -> Tensor:
    """Next comes the concept that is least Gaussian, once those before it are taken out."""
    left, order = values.clone(), list[int]()
    for _ in values:
        order.append(int(_negentropies(left).index_fill_(0, torch.tensor(order, dtype=torch.int64), -1).argmax()))
        unit = left[order[-1]] / left[order[-1]].norm().clamp(min=1e-12)
        left -= (left @ unit)[:, None] * unit
    return torch.tensor(order)


def _least_gaussian(edges: Mask, values: Tensor, knowledge: Knowledge) -> Mask:
    """The equivalent DAG whose noises are furthest from Gaussian."""

    def distance(graph: Mask, concepts: tuple[int, int]) -> float:
        return _negentropies(_noises(values, graph, concepts)).sum().item()

    return turned_where(
        edges, knowledge.allowed, lambda x, j, i: distance(turned(x, j, i), (j, i)) > distance(x, (j, i))
    )


def _is_acyclic(edges: Mask) -> bool:
    """One from an order that puts a required edge backwards may not be."""
    return nx.is_directed_acyclic_graph(nx.from_numpy_array(edges, create_using=nx.DiGraph))


def _order_of(edges: Mask) -> Integers:
    return np.array([*nx.topological_sort(nx.from_numpy_array(edges, create_using=nx.DiGraph))])
