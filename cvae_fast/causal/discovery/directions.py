"""Which way an edge runs, where neither the graph's independences nor independent noise say."""

import math
from functools import cache
from statistics import fmean

import torch

from cvae_fast.causal.discovery import pairwise
from cvae_fast.causal.discovery.columns import FEWEST_ROWS, Columns
from cvae_fast.causal.discovery.equivalence import turned_where
from cvae_fast.causal.discovery.families import Family, family_of
from cvae_fast.causal.discovery.independence import NoiseTests
from cvae_fast.causal.discovery.orders import Mask

_CLEAR_LEADS = (0.045, 0.1, 0.015)  # for each of `pairwise.costs`; a larger lead counts little more
_KIND_VOTES = 2  # for the likelihoods of each kind, beside those for measurements
_CLEAR_GAIN = 0.01  # nats for each row

Leads = dict[tuple[int, int], float]  # from −1 to 1


def oriented(edges: Mask, samples: Mask, allowed: Mask, columns: Columns, tests: NoiseTests) -> tuple[Mask, Leads]:
    """An equivalent DAG, and the lead of each edge that was put to the vote. The bootstrap `samples` have one vote."""
    shares, leads = samples.mean(0), Leads()

    @cache
    def lead(forward: Family, cause: int) -> float | None:
        """None where the noise settles it."""
        effect, shared = forward.without(cause)
        rows = columns.rows_of(*forward)
        is_exact = tests.can_test(effect) and tests.left_in_noise(forward).is_exact
        if is_exact or rows.sum() < FEWEST_ROWS or not columns.measured[[cause, effect]].any():
            return None
        (a, b), others = columns.raw[[cause, effect]][:, rows], columns.values[[*shared]][:, rows]
        votes, is_measured = list[float](), tests.are_measured(cause, effect)
        if not is_measured:
            ahead = pairwise.gain(a, b, others, tests.are_measured(effect))
            votes += [(ahead - pairwise.gain(b, a, others, tests.are_measured(cause))) / _CLEAR_GAIN] * _KIND_VOTES
        if columns.fine[[cause, effect]].all():
            a, b = (pairwise.residuals(others, x) for x in (a, b))
            votes += ((pairwise.costs(b, a) - pairwise.costs(a, b)) / torch.tensor(_CLEAR_LEADS)).tolist()
        if is_measured:
            if limited := pairwise.saturates(a, b) - pairwise.saturates(b, a):  # all else takes it for an even cause
                return limited / 2
            if max(votes) > 0 and tests.is_one_way(forward, Family(cause, tuple(sorted([*shared, effect])))):
                return None
        own = (shares[cause, effect] - shares[effect, cause]) / max(shares[cause, effect] + shares[effect, cause], 1e-3)
        return fmean([*map(math.tanh, votes), *[own] * is_measured])

    def should_turn(edges: Mask, cause: int, effect: int) -> bool:
        if (found := lead(family_of(edges, effect), cause)) is not None:
            leads[cause, effect], leads[effect, cause] = found, -found
        return found is not None and found < 0

    return turned_where(edges, allowed, should_turn), leads
