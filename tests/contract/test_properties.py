"""Laws that hold for any graph."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from bench import accuracy
from bench.operators.cases import Shape

shapes = st.tuples(st.integers(1, 20), st.integers(1, 9), st.integers(1, 5), st.integers(1, 9), st.booleans()).map(
    lambda sizes: Shape(*sizes)
)
seeds = st.integers(0, 2**16)


def shuffled(n, seed):
    return torch.randperm(n, generator=torch.Generator().manual_seed(seed))


@given(shapes, seeds)
def test_relabelling_the_nodes_relabels_the_results(target, shape, seed):
    A, eps, w1, b1, w2, b2 = target.arguments("causal_block", shape, seed=seed)
    order = shuffled(shape.n, seed)
    z, y, h = target.operator("causal_block")(A, eps, w1, b1, w2, b2)
    w1 = w1[order][:, order] if shape.paired else w1[order]
    relabelled = target.operator("causal_block")(A[order][:, order], eps[:, order], w1, b1[order], w2[order], b2[order])
    accuracy.assert_close(relabelled, [z[:, order], y[:, order], h], torch.float32)


@given(st.integers(2, 24), seeds)
def test_acyclicity_is_zero_exactly_on_dags(target, n, seed):
    (A,) = target.arguments("acyclicity", Shape(0, n, 1, 1), seed=seed)
    order = shuffled(n, seed)
    dag = (10 * A.detach()).triu(1)
    assert target.operator("acyclicity")(dag[order][:, order]).item() == 0
    dag[0, -1] = dag[-1, 0] = 0.01
    assert target.operator("acyclicity")(dag[order][:, order]).item() > 0


@given(shapes, seeds)
def test_multiplying_back_undoes_the_solve(target, shape, seed):
    A, eps = target.arguments("causal_solve", shape, seed=seed)
    z = target.operator("causal_solve")(A, eps)
    accuracy.assert_close([z - A.T @ z], [eps], torch.float32)


@given(shapes, seeds)
def test_graphs_in_one_call_are_independent(target, shape, seed):
    inputs = target.arguments("causal_block", shape._replace(G=2), seed=seed)
    together = target.operator("causal_block")(*inputs)
    alone = target.operator("causal_block")(*(x[1] for x in inputs))
    accuracy.assert_close(alone, [x[1] for x in together], torch.float32)
