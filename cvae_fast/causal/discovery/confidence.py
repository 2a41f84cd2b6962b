"""How sure each edge is. The bootstrap covers sampling; tests of the noise cover a model that does not fit."""

import math
from functools import cache, cached_property
from itertools import combinations
from typing import Any

import networkx as nx
import numpy as np

from cvae_fast.causal.discovery.directions import Leads
from cvae_fast.causal.discovery.equivalence import compelled
from cvae_fast.causal.discovery.families import FamilyScorer, family_of
from cvae_fast.causal.discovery.independence import NoiseTests
from cvae_fast.causal.discovery.orders import Mask
from cvae_fast.causal.graph import Knowledge

CONFIDENT = 0.9
# How much of the bootstrap's lead for a direction counts: if nothing identifies it; and if the effect's noise cannot be
# tested, so that it is confident only when every sample agrees.
_TRUST_WITHOUT_GROUNDS, _TRUST_UNTESTED = 0.5, 0.8
_DECISIVE, _MOST_FAILED = 5.0, 0.3  # nats of evidence; a fraction of the checks
_ODDS_POWER = 1.5
_TO_KEEP_IN_A_MISFIT = 0.85  # of the samples; where the noise does not fit, nearly any parent gains something


def checked(edges: Mask, samples: Mask, knowledge: Knowledge, tests: NoiseTests) -> Mask:
    """Without the doubtful edges of families whose noise does not fit. Parts of the graph that plainly depend on
    each other are then joined, as when one only sets the other's spread."""
    shares, edges = samples.mean(0), edges.copy()
    doubtful = edges & ~knowledge.required & (shares + shares.T < _TO_KEEP_IN_A_MISFIT)
    for i in np.flatnonzero(doubtful.any(0)).tolist():
        if tests.can_test(i) and not tests.left_in_noise(family_of(edges, i)).is_additive:
            edges[:, i] &= ~doubtful[:, i]
    parts = nx.utils.UnionFind(range(len(edges)))
    for pair in np.argwhere(edges).tolist():
        parts.union(*pair)
    plain = tests.plain_dependences * knowledge.allowed
    for j, i in sorted(np.argwhere(plain).tolist(), key=lambda pair: (-plain[*pair].round(2), -shares[*pair])):
        if parts[j] != parts[i]:
            parts.union(j, i)
            edges[j, i] = True
    return edges


class Confidence:
    """Of the `edges` of one DAG, given the bootstrap `samples`' own."""

    def __init__(
        self, edges: Mask, samples: Mask, knowledge: Knowledge, tests: NoiseTests, scorer: FamilyScorer, leads: Leads
    ) -> None:
        self._edges, self._knowledge, self._tests, self._scorer = edges, knowledge, tests, scorer
        self._shares, self._compelled = samples.mean(0), compelled(edges, ~knowledge.allowed.T)
        self._leads, self._is_complete = leads, cache(self._has_all_parents)
        self._dag = nx.from_numpy_array(edges, create_using=nx.DiGraph)
        self._bridges = {*map(frozenset, nx.bridges(self._dag.to_undirected()))}

    def of(self, cause: int, effect: int) -> dict[str, Any]:
        given, misfit, direction = bool(self._knowledge.required[cause, effect]), False, 1.0
        joined = self._shares[cause, effect] + self._shares[effect, cause]
        if self._knowledge.allowed[effect, cause]:
            grounded, misfit = self._grounds(cause, effect)
            lead = self._shares[cause, effect] / joined - 0.5 if joined else 0
            if (cause, effect) in self._leads or not (grounded and self._model_holds):
                direction = 0.5 + _TRUST_WITHOUT_GROUNDS * max(0, self._leads.get((cause, effect), 2 * lead) / 2)
            elif not self._tests.can_test(effect):
                direction = 0.5 + _TRUST_UNTESTED * lead
            elif self._compelled[cause, effect]:
                direction, joined = _sharpened(0.5 + lead), _sharpened(joined)
            else:
                direction = 0.5 + lead
        if given:  # its posterior probability, from even odds
            joined = 0.5 + math.tanh(self._scorer.evidence_for(cause, family_of(self._edges, effect)) / 2) / 2
        if self._tests.plain_dependences[cause, effect] and {cause, effect} in self._bridges:
            joined = 1.0
        shares = {"confidence": joined * direction, "reverse_confidence": joined * (1 - direction)}
        fields = {name: round(float(x), 3) for name, x in (shares | {"joined": joined, "direction": direction}).items()}
        return fields | {"uncertain": fields["confidence"] < CONFIDENT, "given": given, "misfit": misfit}

    @cached_property
    def _model_holds(self) -> bool:
        """Hidden causes and feedback seldom spare one part of a table, and where they fail many checks, an edge
        that passes its own has probably been lucky. The checks are that noise is additive, and that two parents
        without an edge are independent given their own."""
        edges, tests = self._edges, self._tests
        effects = [i for i in self._dag if edges[:, i].any() and tests.can_test(i)]
        misfits = [not tests.left_in_noise(family_of(edges, i)).is_additive for i in effects]
        return all(sum(x) < max(2, _MOST_FAILED * len(x)) for x in (misfits, [*self._missed_edges.values()]))

    @cached_property
    def _missed_edges(self) -> dict[tuple[int, int], bool]:
        """For each two parents without an edge, whether they depend on each other even so."""
        place = {i: k for k, i in enumerate(nx.topological_sort(self._dag))}
        pairs = {pair for i in self._dag for pair in combinations(sorted(self._dag.pred[i], key=place.__getitem__), 2)}
        joined = {(j, k): family_of(self._edges, k, j) for j, k in sorted(pairs) if not self._edges[j, k]}
        self._scorer.fit(joined.values())
        return {(j, k): self._scorer.evidence_for(j, family) > _DECISIVE for (j, k), family in joined.items()}

    def _grounds(self, cause: int, effect: int) -> tuple[bool, bool]:
        """Whether something identifies the direction, and whether the noise fits in neither.

        Independences do at a collider, unless the noise shows that the model is wrong there. Otherwise only noise that
        fits one way and not the other does, which takes two measurements: any table of levels fits both ways.
        """
        tests, is_compelled = self._tests, bool(self._compelled[cause, effect])
        complete = self._is_complete(cause) and self._is_complete(effect)
        if not tests.can_test(effect):
            near = {cause, *self._dag.pred[cause], *self._dag.pred[effect]}
            holds_here = not any(missed for pair, missed in self._missed_edges.items() if near.issuperset(pair))
            return is_compelled and complete and holds_here, False
        families = family_of(self._edges, effect), family_of(self._edges, cause, effect)
        (forward, backward), one_way = map(tests.left_in_noise, families), tests.is_one_way(*families)
        fits = forward.is_additive or one_way
        misfit = not (fits or forward.scaled.is_negligible or (tests.can_test(cause) and backward.scaled.is_negligible))
        by_collider = is_compelled and (fits or forward.nearly_fits)
        return complete and (by_collider or (one_way and tests.are_measured(cause, effect))), misfit

    def _has_all_parents(self, i: int) -> bool:
        return self._tests.is_complete(
            family_of(self._edges, i), sorted({*self._dag} - {i} - nx.descendants(self._dag, i))
        )


def _sharpened(share: float) -> float:
    """A bootstrap sample has the table's own chance as well as its own, so where the model holds the share of samples
    that agree understates the odds."""
    return share**_ODDS_POWER / (share**_ODDS_POWER + max(0, 1 - share) ** _ODDS_POWER)
