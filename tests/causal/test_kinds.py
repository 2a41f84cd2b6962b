"""Each kind of concept, from a table's column to its counterfactual."""

import numpy as np
import pandas as pd
import pytest
import torch

import cvae_fast as cf
from cvae_fast.causal.kinds import read_labels
from cvae_fast.causal.variables import Categorical, Ordered


def test_kinds_need_no_flag():
    rng = np.random.default_rng(0)
    code, rating, age = rng.integers(6, size=3000), rng.integers(1, 6, 3000), rng.integers(18, 80, 3000)
    columns = {
        "code": code,
        "rating": rating,
        "age": age,
        "word": rng.choice(["oak", "ash", "elm"], 3000),
        "flag": rng.choice(["yes", "no"], 3000),
        "by_code": np.array([3, -2, 1, -3, 2, 0])[code] + rng.normal(size=3000),
        "by_both": rating + age / 20 + rng.normal(size=3000),
    }
    variables = read_labels(pd.DataFrame(columns)).variables
    kinds = ["categorical", "ordered", "continuous", "categorical", "binary", "continuous", "continuous"]
    assert [variable.kind for variable in variables] == kinds
    assert variables[3].levels == ("ash", "elm", "oak")


def test_kinds_can_be_overruled_and_words_put_in_order():
    table = pd.DataFrame({"size": ["small", "large", "medium"] * 10, "count": [1, 2, 3] * 10})
    (size, count), values = read_labels(table, {"size": ["small", "medium", "large"], "count": "continuous"})
    assert (size.kind, count.kind, values[:3].tolist()) == ("ordered", "continuous", [[0, 1], [2, 2], [1, 3]])
    with pytest.raises(cf.InputError, match="lacks"):
        read_labels(table, {"size": ["small", "large"]})


def uniform_levels(logits):
    uniform = torch.rand(400_000, 1)
    return [(x.softmax(0).cumsum(0) < uniform).sum(1).clamp(max=len(x) - 1) for x in logits]


def gumbel_levels(logits):
    gumbel = -(-torch.rand(400_000, logits.shape[1]).log()).log()
    return [(x + gumbel).argmax(1) for x in logits]


@pytest.mark.parametrize(("kind", "simulate"), [(Ordered, uniform_levels), (Categorical, gumbel_levels)])
def test_counterfactual_chances_match_a_simulation_of_the_noise(kind, simulate):
    torch.manual_seed(0)
    logits = torch.randn(2, 4, dtype=torch.float64)
    first, second = simulate(logits)
    counts = (4 * first + second).bincount(minlength=16).view(4, 4).double()
    chances = kind("x", (0, 1, 2, 3)).counterfactual(torch.arange(4), *logits.log_softmax(1)[:, None].expand(2, 4, 4))
    torch.testing.assert_close(chances, counts / counts.sum(1, keepdim=True), atol=0.015, rtol=0)


def test_the_graph_search_takes_classes_whatever_their_names():
    rng = np.random.default_rng(0)
    kind, other = rng.integers(5, size=1500), rng.integers(4, size=1500)
    weight = np.array([2, -1, 0, 3, -2])[kind] + 0.5 * rng.normal(size=1500)
    for words in ("abcde", "dbeac"):
        table = pd.DataFrame({"kind": np.array([*words])[kind], "weight": weight, "shop": np.array([*"wxyz"])[other]})
        assert list(cf.discover(table).edges) == [("kind", "weight")]
