"""Values and gradients against the definition in float64."""

import math
from itertools import compress

import pytest
import torch

from bench import accuracy
from bench.operators import cases
from bench.operators.cases import PAPER, STRUCTURAL, Shape
from cvae_fast import ops
from cvae_fast.ops import dispatch, reference
from cvae_fast.ops.problem import CAUSAL_BLOCK, OPERATORS, Operator

SMALL_SHAPES = [
    PAPER,
    Shape(64, 4, 4, 32, paired=False),
    Shape(1, 1, 1, 1),
    Shape(0, 3, 2, 5),
    Shape(0, 3, 2, 5, paired=False),
    Shape(0, 3, 17, 2),
    Shape(2, 2, 3, 4, G=0),
    Shape(3, 5, 3, 7, paired=False, G=2, d_out=6),
    Shape(19, 2, 1, 16, G=3, d_out=2),
    Shape(35, 7, 5, 9, G=1, d_out=1),
    Shape(5, 3, 37, 70),
    Shape(6, 12, 9, 170, paired=False, d_out=40),
    Shape(9, 18, 2, 3),
    Shape(6, 32, 1, 4, paired=False),
    Shape(2, 35, 3, 5),
    Shape(3, 70, 2, 4, paired=False),
    Shape(70, 3, 17, 25, G=2, d_out=3),
]
# These reach blocking, several tiles and each way of sharing work among threads.
LARGE_SHAPES = [
    Shape(4099, 3, 2, 16),
    Shape(1030, 9, 17, 130, paired=False),
    Shape(70, 40, 5, 33, G=3, d_out=2),
    Shape(131, 17, 1, 16, G=9),
    Shape(5, 150, 3, 16, paired=False),
    Shape(1, 32, 64, 128),
    Shape(300, 30, 4, 32),
    Shape(33, 257, 1, 8),
]
# With the above, these reach each form of the CPU kernels on every instruction set.
CPU_SHAPES = [
    Shape(5, 3, 2, 4, G=19),  # vectors across graphs, and some graphs left over
    Shape(23, 9, 1, 8, paired=False, G=17, d_out=2),
    Shape(0, 1, 2, 4, G=16),
    Shape(70, 2, 2, 8, G=16),  # across graphs only what depends on A
    Shape(40, 6, 6, 6, paired=False, G=18),
    Shape(100, 3, 2, 8),  # networks in registers, with three and with two vectors left over
    Shape(90, 19, 2, 12, paired=False, d_out=3),
    Shape(37, 11, 3, 17),  # bfloat16 pairs, with every depth odd
    Shape(16, 40, 2, 4, paired=False),  # a solve from factors, on a transposed tile
    Shape(140, 130, 4, 2, paired=False),  # a large inverse
    Shape(530, 130, 1, 2, paired=False),
]


@pytest.mark.parametrize("shape", SMALL_SHAPES, ids=str)
def test_small_shapes(target, name, shape):
    target.check(name, target.arguments(name, shape))


@pytest.mark.parametrize("shape", [Shape(300, 2, 1, 2, G=2), Shape(300, 3, 2, 3, paired=False)], ids=str)
def test_many_tiles_for_each_gpu_block(target, shape):
    target.check("causal_block", target.arguments("causal_block", shape))


@pytest.mark.large
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", LARGE_SHAPES, ids=str)
def test_large_shapes(target, name, shape, dtype):
    target.check(name, target.arguments(name, shape, dtype))


@pytest.mark.large
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", CPU_SHAPES, ids=str)
@pytest.mark.parametrize("name", OPERATORS)
def test_each_form_of_the_cpu_kernels(kernel_target, name, shape, dtype):
    kernel_target.check(name, kernel_target.arguments(name, shape, dtype))


@pytest.mark.large
def test_every_chain_of_powers(kernel_target):
    for n in range(2, 52):
        (A,) = kernel_target.arguments("acyclicity", Shape(0, n, 1, 1))
        kernel_target.check("acyclicity", [(2 * A).detach().requires_grad_()])


@pytest.mark.large
def test_a_result_of_many_pages(kernel_target):
    eps = torch.ones(1 << 19, 1, 17, device=kernel_target.device)
    assert kernel_target.operator("causal_solve")(eps.new_full((1, 1), 0.5), eps).aminmax() == (2, 2)


@pytest.mark.large
def test_a_thousand_concepts(target):
    target.check("causal_block", target.arguments("causal_block", Shape(4, 1024, 2, 4, paired=False)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "shape", [Shape(20, 4, 4, 32), Shape(7, 5, 3, 7, paired=False, G=2), Shape(5, 3, 17, 9, G=2)], ids=str
)
def test_other_dtypes(target, name, shape, dtype):
    target.check(name, target.arguments(name, shape, dtype))


@pytest.mark.large
@pytest.mark.parametrize("threads", [1, 3, 7])
@pytest.mark.parametrize("shape", LARGE_SHAPES[:5], ids=str)
@pytest.mark.parametrize("name", ["causal_block", STRUCTURAL])
def test_thread_counts(kernel_target, name, shape, threads):
    inputs, before = kernel_target.arguments(name, shape), torch.get_num_threads()

    def with_threads(*tensors):
        torch.set_num_threads(threads)
        return kernel_target.operator(name)(*tensors)

    try:
        kernel_target.check(name, inputs, with_threads)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("stages", [(True, True, False), (True, False, True), (False, True, True)], ids=str)
def test_any_two_stages_are_an_operator_too(target, stages):
    solves, mixes, has_h = stages

    def definition(A, x, *rest):
        z = reference.causal_solve(A, x) if solves else x
        y = mixes and reference.masked_mix(A, z, *rest[:4])
        return tuple(compress((z, y, has_h and reference.acyclicity(A)), stages))

    count = 6 if mixes else 2
    operator = Operator("two_stages", CAUSAL_BLOCK.arguments[:count], definition, *stages)
    inputs = target.arguments("causal_block", Shape(5, 3, 2, 4))[:count]
    found = accuracy.outputs_and_gradients(lambda *x: dispatch.call(operator, x, None, target.backend), inputs)
    accuracy.assert_close(found, accuracy.outputs_and_gradients(definition, accuracy.in_float64(inputs)), torch.float32)


def test_mixing_follows_its_formula(target):
    A, z, w1, b1, w2, b2 = target.arguments("masked_mix", Shape(5, 3, 2, 4))
    hidden = [torch.nn.functional.elu(sum(A[j, i] * z[:, j] @ w1[i, j] for j in range(3)) + b1[i]) for i in range(3)]
    expected = torch.stack([hidden[i] @ w2[i] + b2[i] for i in range(3)], dim=1)
    torch.testing.assert_close(target.operator("masked_mix")(A, z, w1, b1, w2, b2), expected)


def test_the_structural_solve_is_a_fixed_point_of_mixing(target):
    x, w1, b1, w2, b2 = (each.detach() for each in target.arguments(STRUCTURAL, Shape(150, 9, 2, 4)))
    w2[..., -1], b2[..., -1] = 0, 0  # a spread of one
    z, y = target.operator(STRUCTURAL)(x, w1, b1, w2, b2)
    effects, causes = zip(*((i, j) for i, own in enumerate(cases.parents_for(9)) for j in own), strict=True)
    A, paired = x.new_zeros(9, 9), x.new_ones(9, 9, 2, 4)
    A[causes, effects], paired[effects, causes] = 1, w1
    mixed = ops.masked_mix(A, z, paired, b1, w2, b2, backend="reference")
    accuracy.assert_close([y, z], [mixed, x + mixed[..., :-1] * ~cases.fixed_for(x)[..., None]], torch.float32)


def test_many_tiles_and_parents_in_the_structural_solve(target):
    x, w1, *weights = target.arguments(STRUCTURAL, Shape(300, 8, 3, 5))
    parents = [range(i) for i in range(8)]
    inputs, fixed = [x, w1.detach().repeat(3, 1, 1)[:28].requires_grad_(), *weights], cases.fixed_for(x)
    found, expected = (
        accuracy.outputs_and_gradients(
            lambda x, *w, b=backend: ops.structural_solve(parents, x, fixed, *w, backend=b), own
        )
        for backend, own in ((target.backend, inputs), ("reference", accuracy.in_float64(inputs)))
    )
    accuracy.assert_close(found, expected, torch.float32)


@pytest.mark.parametrize("n", [1, 2, 3, 6, 12])
@pytest.mark.parametrize("scale", [None, 1.0, 0.3])
def test_acyclicity_follows_its_formula(target, n, scale):
    (A,) = target.arguments("acyclicity", Shape(0, n, 1, 1))

    def formula(A):
        return torch.matrix_power(torch.eye(n, device=A.device) + (scale or 1 / n) * A * A, n).trace() - n

    found = accuracy.outputs_and_gradients(lambda A: target.operator("acyclicity")(A, scale), [A])
    accuracy.assert_close(found, accuracy.outputs_and_gradients(formula, accuracy.in_float64([A])), torch.float32)


def test_a_faint_cycle_keeps_its_relative_accuracy(target):
    A = torch.zeros(4, 4, device=target.device)
    A[0, 1] = A[1, 0] = 0.02
    assert target.operator("acyclicity")(A).item() == pytest.approx(1.2e-7, rel=1e-5)


@pytest.mark.parametrize(("n", "weight"), [(2, 1e30), (9, 1e6), (30, 1e3), (70, 100.0)])
def test_acyclicity_past_the_range_is_zero_on_a_dag_and_infinite_on_a_cycle(target, n, weight):
    (A,) = target.arguments("acyclicity", Shape(0, n, 1, 1))
    acyclicity, dag = target.operator("acyclicity"), torch.full_like(A, weight).triu(1)
    assert acyclicity(dag).item() == 0
    assert acyclicity(dag + dag.T).item() == math.inf
    dag[-1, 0] = 1
    assert acyclicity(dag).item() == math.inf
    dag[-1, 0] = math.nan
    assert acyclicity(dag).isnan()


@pytest.mark.parametrize("n", [2, 5, 20, 40])
def test_the_solve_pivots(target, n):
    A, eps = target.arguments("causal_solve", Shape(3, n, 2, 1))
    # I - A^T is nearly a cyclic shift, with exact zeros on its diagonal.
    A = (0.1 * A + torch.eye(n, device=A.device).roll(1, 0)).detach().fill_diagonal_(1)
    target.check("causal_solve", [A.requires_grad_(), eps])


def test_many_large_systems_pivot(target):
    A, eps = target.arguments("causal_solve", Shape(2, 67, 1, 1, G=2))
    shift = torch.eye(67, device=A.device)
    target.check("causal_solve", [((0.1 * A + shift.roll(1, 0)) * (1 - shift) + shift).detach().requires_grad_(), eps])


@pytest.mark.large
@pytest.mark.parametrize(
    "shape", [Shape(2, 7, 1, 1, G=18), Shape(50, 7, 1, 1, G=18), Shape(2, 150, 1, 1, G=3)], ids=str
)
def test_each_graph_has_its_own_pivots(target, shape):
    A, eps = target.arguments("causal_solve", shape)
    identity, generator = torch.eye(shape.n, device=A.device), torch.Generator().manual_seed(0)
    permutations = torch.stack([identity[torch.randperm(shape.n, generator=generator)] for _ in A])
    target.check("causal_solve", [(identity - permutations + 0.1 * A).detach().requires_grad_(), eps])


@pytest.mark.large
def test_a_graph_past_the_range_leaves_the_others_alone(target):
    A, eps, *weights = (x.detach() for x in target.arguments("causal_block", Shape(3, 4, 2, 4, G=16)))
    before = target.operator("causal_block")(A, eps, *weights)
    A[0], A[1], A[2] = torch.eye(4), torch.full((4, 4), 1e30).triu(1), 1e30
    z, y, h = target.operator("causal_block")(A, eps, *weights)
    assert not z[0].isfinite().any()
    assert h[1:3].tolist() == [0, math.inf]
    assert all(torch.equal(new[3:], old[3:]) for new, old in zip((z, y, h), before, strict=True))


def test_a_singular_system_is_not_finite(target):
    A = torch.tensor([[0.0, 1.0], [1.0, 0.0]], device=target.device)
    assert not target.operator("causal_solve")(A, torch.ones(3, 2, 2, device=target.device)).isfinite().any()


def test_nan_stays_in_its_own_sample(target):
    A, eps, *weights = target.arguments("causal_block", Shape(6, 3, 2, 4))
    eps.detach()[4, 1, 0] = math.nan
    _, y, _ = target.operator("causal_block")(A, eps, *weights)
    assert y.isnan().flatten(1).any(1).tolist() == [False, False, False, False, True, False]


def test_elu_over_its_whole_range(target):
    z = torch.tensor([-1e30, -100, -20, -3, -0.35, -1e-3, -1e-9, 0, 1e-9, 2, 1e30], device=target.device)
    ones, zeros = z.new_ones, z.new_zeros
    y = target.operator("masked_mix")(
        ones(1, 1), z[:, None, None], ones(1, 1, 1, 1), zeros(1, 1), ones(1, 1, 1), zeros(1, 1)
    )
    torch.testing.assert_close(y.flatten(), torch.nn.functional.elu(z), rtol=2e-6, atol=0)


@pytest.mark.large
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_number_converts_as_in_torch(target, dtype):
    eps = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=target.device).view(dtype)
    if dtype == torch.bfloat16:  # its subnormals are float32's too, which the kernels may flush
        eps = eps[~(eps.abs() < 1e-37)]
    z = target.operator("causal_solve")(eps.new_full((1, 1), 0.25), eps[:, None, None])
    torch.testing.assert_close(z.flatten(), (eps.float() / 0.75).to(dtype), rtol=0, atol=0, equal_nan=True)
