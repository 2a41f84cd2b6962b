"""Finds the best DAG among scored families by searching causal orders, for every bootstrap sample at once.

Given an order, each concept takes its best parents among those before it, so the result is always a DAG.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cvae_fast.causal.discovery.families import Family, FamilyScorer

Integers = NDArray[np.intp]
Mask = NDArray[np.bool_]

_MOST_FREE_PARENTS = 6
_DEAR_EDGE, _DEAR_SHARE = 0.15, 0.75  # nats, and that score's share
_BROKEN_RULE = 1e4  # nats, for an order that puts a required edge backwards
_SWEEPS, _HOTTEST, _COLDEST = 30, 0.2, 0.003


class OrderSearch:
    """`candidates[i]` may be parents of i. A set of them is a bit mask."""

    def __init__(
        self, candidates: Sequence[Sequence[int]], required: Mask, scorer: FamilyScorer, samples: int | None = None
    ) -> None:
        n, width = len(candidates), max(map(len, candidates))
        self._required = required
        self._bits = np.zeros((n, n), dtype=np.intp)  # [j, i]: j's bit among i's candidates
        for i, chosen in enumerate(candidates):
            self._bits[list(chosen), i] = 1 << np.arange(len(chosen))
        places = [
            (i, mask)
            for i, chosen in enumerate(candidates)
            for mask in range(1 << len(chosen))
            if mask.bit_count() <= _MOST_FREE_PARENTS
        ]
        scores = scorer(
            [
                Family(i, tuple(np.flatnonzero(required[:, i] | (self._bits[:, i] & mask > 0)).tolist()))
                for i, mask in places
            ]
        )
        self.samples = samples or scores.fit.shape[1]
        fit, direction = np.full((2, self.samples, n, 1 << width), np.inf, dtype=np.float32)
        effects, masks = np.array(places).T
        fit[:, effects, masks], direction[:, effects, masks] = scores.fit.T[:samples], scores.direction.T[:samples]
        sizes = np.bitwise_count(np.arange(1 << width))
        # A family stands only if it fits better than every part of it. Where it leaves ill-behaved residuals,
        # as rounded labels and kinked mechanisms do, a small gain may only be a better approximation.
        margin = np.zeros(fit.shape[1:], dtype=np.float32)
        margin[effects, masks] = scores.misfit
        best_within, every = _least_over_subsets(fit), np.arange(1 << width)
        for bit in 1 << np.arange(width):
            direction[(every & bit > 0) & (fit + margin > best_within[..., every & ~bit])] = np.inf
        cost, self._direction = _least_over_subsets(direction), direction
        # A wrong order needs extra edges, and that evidence holds even where the noise model does not.
        # So orders are judged mostly by a score that pays dearly for each edge.
        dear = _least_over_subsets(np.add(direction, _DEAR_EDGE * sizes, dtype=np.float32))
        self._cost = (1 - _DEAR_SHARE) * cost + _DEAR_SHARE * dear

    def graphs(self, starts: Integers, rng: np.random.Generator) -> tuple[Mask, Integers]:
        """Each sample's best DAG `[samples,n,n]`, from orders `starts`; and the order found for all the rows."""
        everyone = np.arange(self.samples)
        pool = starts[everyone % len(starts)]
        annealed = pool
        for temperature in np.geomspace(_HOTTEST, _COLDEST, _SWEEPS):
            annealed = self._sweep(annealed, everyone, temperature, rng)
        pool = np.concatenate([self._settle(orders, everyone, rng) for orders in (pool, annealed)])
        # The samples are alike, so each may do better by starting from what another has found.
        totals = np.stack([self._totals(np.broadcast_to(order, annealed.shape), everyone) for order in pool])
        best = self._settle(pool[totals.argmin(0)], everyone, rng)
        within = np.arange(self._direction.shape[2]) & ~self._available(best)[..., None] == 0
        chosen = np.where(within, self._direction, np.inf).argmin(2)
        return self._required | (self._bits & chosen[:, None, :] > 0), best[0]

    def _available(self, orders: Integers) -> Integers:
        """For each order and concept, which of its candidates come before it."""
        position = np.argsort(orders)
        causes, effects = np.nonzero(self._bits)
        available = np.zeros(orders.shape, dtype=np.intp)
        np.add.at(available.T, effects, ((position[:, causes] < position[:, effects]) * self._bits[causes, effects]).T)
        return available

    def _totals(self, orders: Integers, samples: Integers) -> NDArray[np.float64]:
        return self._cost[samples[:, None], np.arange(orders.shape[1]), self._available(orders)].sum(
            1, dtype=np.float64
        )

    def _settle(self, orders: Integers, samples: Integers, rng: np.random.Generator) -> Integers:
        for _ in range(5):
            orders = self._sweep(orders, samples, 1e-6, rng)
        return orders

    def _sweep(self, orders: Integers, samples: Integers, temperature: float, rng: np.random.Generator) -> Integers:
        """Takes out each concept in turn, and puts it back at a place drawn with weight exp(−cost / temperature)."""
        count, n = orders.shape
        sample, chain, places = samples[:, None], np.arange(count)[:, None], np.arange(n)
        available = self._available(orders)
        for moved in rng.permutation(n):
            others = orders[orders != moved].reshape(count, n - 1)
            bit = self._bits[moved, others]
            without = available[chain, others] & ~bit
            # What it costs each of the others to come before the moved concept and not after it.
            passing = self._cost[sample, others, without] - self._cost[sample, others, without | bit]
            rules = self._required[moved, others] * _BROKEN_RULE - self._required[others, moved] * _BROKEN_RULE
            own = _sums_before(self._bits[others, moved])
            cost = _sums_before(passing + rules) + self._cost[sample, moved, own]
            place = (cost - temperature * rng.gumbel(size=cost.shape)).argmin(1)[:, None]
            available[chain, others] = without | bit * (places[:-1] >= place)
            available[:, moved] = own[chain, place][:, 0]
            orders = np.full((count, n), moved)
            orders[places != place] = others.ravel()
        return orders


def _sums_before(terms: NDArray[Any]) -> NDArray[Any]:
    sums = np.zeros((len(terms), terms.shape[1] + 1), dtype=terms.dtype)
    terms.cumsum(1, out=sums[:, 1:])
    return sums


def _least_over_subsets(table: NDArray[np.float32]) -> NDArray[np.float32]:
    """For each mask on the last axis, the least entry among its subsets."""
    least = np.moveaxis(table, -1, 0).copy()
    for bit in range(len(least).bit_length() - 1):
        halves = least.reshape(len(least) >> bit + 1, 2, -1)
        np.minimum(halves[:, 1], halves[:, 0], out=halves[:, 1])
    return np.ascontiguousarray(np.moveaxis(least, 0, -1))
