"""The operators as parts of torch: derivatives, autocast and tracing."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from bench import accuracy
from bench.operators import cases
from bench.operators.cases import Shape
from cvae_fast.ops import structural
from cvae_fast.ops.problem import OPERATORS

TINY = Shape(3, 3, 2, 3)
BOTH_FORMS = [TINY, Shape(2, 2, 2, 3, paired=False, G=2)]


@pytest.mark.parametrize("shape", BOTH_FORMS, ids=str)
def test_gradcheck(target, name, shape):
    assert torch.autograd.gradcheck(target.operator(name), target.arguments(name, shape, torch.float64))


@pytest.mark.parametrize("shape", BOTH_FORMS, ids=str)
def test_gradgradcheck(target, name, shape):
    inputs = target.arguments(name, shape, torch.float64)
    assert torch.autograd.gradgradcheck(target.operator(name), inputs, fast_mode=True)


def test_second_derivatives_when_one_argument_depends_on_another(target):
    def penalty_of(block):
        def penalty(A, eps, *weights):
            total = sum(x.square().sum() for x in block(A, eps * A.sum(), *weights))
            return torch.autograd.grad(total, A, create_graph=True)[0]

        return penalty

    inputs = target.arguments("causal_block", TINY)
    found = accuracy.outputs_and_gradients(penalty_of(target.operator("causal_block")), inputs)
    definition = penalty_of(OPERATORS["causal_block"].definition)
    accuracy.assert_close(found, accuracy.outputs_and_gradients(definition, accuracy.in_float64(inputs)), torch.float32)


@pytest.mark.parametrize("shape", BOTH_FORMS, ids=str)
@pytest.mark.parametrize("name", ["masked_mix", "causal_block"])
def test_a_batch_that_needs_no_gradient(target, name, shape):
    inputs = target.arguments(name, shape)
    expected = accuracy.outputs_and_gradients(target.operator(name), inputs)
    A, x, *weights = inputs
    found = accuracy.outputs_and_gradients(lambda A, *w: target.operator(name)(A, x.detach(), *w), [A, *weights])
    del expected[-5]
    accuracy.assert_close(found, expected, torch.float32)


@pytest.mark.parametrize("used", range(3))
def test_one_output_of_the_block(target, used):
    inputs = target.arguments("causal_block", TINY)
    found, expected = (
        torch.autograd.grad(block(*inputs)[used].sum(), inputs, allow_unused=True, materialize_grads=True)
        for block in (target.operator("causal_block"), OPERATORS["causal_block"].definition)
    )
    accuracy.assert_close(found, expected, torch.float32)


def test_autocast_leaves_float32_alone(target, name):
    target.check(
        name, target.arguments(name, TINY), torch.autocast(target.device, torch.bfloat16)(target.operator(name))
    )


def test_autocast_mixes_float32_parameters_with_bf16_activations(target):
    A, eps, *weights = target.arguments("causal_block", TINY)
    inputs = [A, eps.detach().bfloat16().requires_grad_(), *weights]
    block = torch.autocast(target.device, torch.bfloat16)(target.operator("causal_block"))
    found = accuracy.outputs_and_gradients(block, inputs)
    assert [x.dtype for x in found] == [torch.bfloat16, torch.bfloat16, torch.float32, *(x.dtype for x in inputs)]
    expected = accuracy.outputs_and_gradients(OPERATORS["causal_block"].definition, accuracy.in_float64(inputs))
    accuracy.assert_close(found, expected, torch.bfloat16)


@pytest.mark.tracing
@pytest.mark.parametrize("shape", BOTH_FORMS, ids=str)
def test_opcheck(kernel_target, name, shape):
    inputs = [x.detach().mT.contiguous().mT.requires_grad_() for x in kernel_target.arguments(name, shape)]
    options = {"backend": kernel_target.backend}
    if name == cases.STRUCTURAL:
        inputs.insert(1, cases.fixed_for(inputs[0]))
        options = structural.registered_options(cases.parents_for(shape.n), **options)
    results = torch.library.opcheck(getattr(torch.ops.cvae_fast, name), inputs, options)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.tracing
def test_fullgraph_compile_with_a_changing_batch(target, name):
    torch.compiler.reset()
    compiled = torch.compile(target.operator(name), fullgraph=True)
    for batch in (3, 5, 6):
        target.check(name, target.arguments(name, TINY._replace(B=batch)), compiled)


@pytest.mark.tracing
def test_fake_tensors_show_no_host_sync(target, name):
    if target.device != "cpu":
        pytest.skip("on a GPU, graph capture shows this")
    real = target.arguments(name, TINY)
    with FakeTensorMode() as mode:
        fake = [mode.from_tensor(x) for x in real]
        outputs = accuracy.as_tuple(target.operator(name)(*fake))
        grads = torch.autograd.grad(sum(x.sum() for x in outputs), fake)
    assert [x.shape for x in grads] == [x.shape for x in real]
