"""What only the GPU backends have: launches, streams, graph capture, and the choice between them."""

import ctypes

import pytest
import torch

from bench import accuracy
from bench.operators import cases
from bench.operators.cases import PAPER, Shape
from cvae_fast import ops
from cvae_fast.ops import backends
from cvae_fast.ops.problem import OPERATORS, describe
from cvae_fast.ops.wide import AdamStep
from tests.emulation import STREAM, forget_plans, pretend_cpu_is_gpu


@pytest.fixture
def on_gpu(target):
    if target.device != "cuda":
        pytest.skip("needs a GPU")
    return target


@pytest.fixture
def cuda_target(target):
    if target.backend != "cuda":
        pytest.skip("about the CUDA kernels")
    return target


@pytest.fixture
def shim(cuda_target):
    if cuda_target.device != "cpu":
        pytest.skip("needs the thread shim")
    return ctypes.CDLL(backends._cuda.__file__)


@pytest.mark.parametrize(
    "shape", [PAPER, Shape(70, 32, 3, 16, paired=False, G=2), Shape(9, 70, 2, 8), Shape(3, 130, 1, 2, G=20)], ids=str
)
def test_graph_capture_and_replay_on_new_numbers(on_gpu, name, shape):
    inputs, others = on_gpu.arguments(name, shape), on_gpu.arguments(name, shape, seed=5)

    def step(tensors):
        outputs = accuracy.as_tuple(on_gpu.operator(name)(*tensors))
        return [*outputs, *torch.autograd.grad(outputs, tensors, [x.detach() for x in outputs])]

    expected, graph, stream = step(others), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=stream):
        results = step(inputs)
    for recorded, other in zip(inputs, others, strict=True):
        recorded.detach().copy_(other.detach())
    graph.replay()
    assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=str)
def test_adam_in_one_pass_is_torchs(target, precision):
    if target.backend != "triton":
        pytest.skip("about the Triton kernels")
    from cvae_fast_kernels import wide

    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(70, 131, generator=generator).to(target.device)
    expected, moments = weights.clone(), weights.new_zeros(2, 70, 131)
    adam = torch.optim.Adam([expected], 0.1, (0.9, 0.99), 1.0)
    for count in (1, 2, 3):
        grads, inputs = (
            torch.randn(x, generator=generator).to(target.device, precision) for x in ((70, 37), (37, 131))
        )
        step = AdamStep.at(weights.new_tensor(count), 0.1, (0.9, 0.99), 1.0)
        wide.adam(weights, *moments, grads, inputs, step[:2], step.step_size, step.eps)
        expected.grad = grads.float() @ inputs.float()
        adam.step()
    accuracy.assert_close([weights, moments[1]], [expected, adam.state[expected]["exp_avg_sq"]], torch.float32)


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(37, 700), (700, 37)], ids=str)
def test_a_wide_layers_products(target, shape, precision):
    if target.backend != "triton":
        pytest.skip("about the Triton kernels")
    weights, batch = (torch.randn(x, generator=torch.Generator().manual_seed(0)) for x in (shape, (700, 21)))
    for left in (weights.to(target.device), weights.to(target.device).T):
        right = batch[: left.shape[1]].to(target.device, precision)
        accuracy.assert_close([backends.triton_product(left, right)], [left.double() @ right.double()], precision)


def test_a_side_stream_is_used(on_gpu, name):
    inputs, others = on_gpu.arguments(name, PAPER), on_gpu.arguments(name, PAPER, seed=5)
    expected = accuracy.outputs_and_gradients(on_gpu.operator(name), others)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would now run before the copy
        inputs[0].detach().copy_(others[0].detach())
        found = accuracy.outputs_and_gradients(on_gpu.operator(name), [inputs[0], *others[1:]])
    torch.cuda.synchronize()
    assert all(map(torch.equal, found, expected))


def test_the_block_takes_one_launch_forward_and_two_backward(cuda_target, shim):
    launches, inputs = ctypes.c_int.in_dll(shim, "shim_launches"), cuda_target.arguments("causal_block", PAPER)
    launches.value = 0
    outputs = cuda_target.operator("causal_block")(*inputs)
    assert launches.value == 1
    torch.autograd.grad(outputs, inputs, accuracy.upstream_gradients(outputs))
    assert launches.value == 3
    assert ctypes.c_void_p.in_dll(shim, "shim_stream").value == STREAM


def test_a_failed_launch_is_an_exception(shim):
    problem = backends._cuda.Problem(
        False, False, True, 1, 0, 2, 0, 0, 0, False, 1.0, 1, 1 << 16, False, "torch.float32"
    )
    with pytest.raises(RuntimeError, match=r"CUDA could not select the device: invalid device ordinal"):
        backends._cuda.forward(problem, (None,) * 10, 99, 0)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (PAPER, "cuda"),
        (Shape(2, 33, 1, 2), "triton"),
        (Shape(2, 2, 1, 2000), "triton"),
        (PAPER._replace(B=65536), "triton"),
        (Shape(1, 4, 64, 32), "triton"),
    ],
)
def test_auto_chooses_by_shape(cuda_target, shape, expected):
    inputs = cases.arguments("causal_block", shape, device=cuda_target.device)
    assert backends.choose(describe(OPERATORS["causal_block"], inputs, None, "auto")) == expected
    if shape.B < 100:
        cuda_target.check("causal_block", inputs, ops.causal_block)


def test_a_card_with_little_shared_memory_is_given_no_more(cuda_target, shim, monkeypatch):
    shape, large = Shape(5, 4, 24, 32), cases.arguments("masked_mix", Shape(1, 2, 1, 1200))
    for shared_bytes, backend in ((99 << 10, "cuda"), (64 << 10, "triton")):
        pretend_cpu_is_gpu(monkeypatch, shared_bytes=shared_bytes)
        forget_plans()
        inputs = cuda_target.arguments("causal_block", shape)
        assert backends.choose(describe(OPERATORS["causal_block"], inputs, None, "auto")) == backend
        assert backends.cuda_takes(describe(OPERATORS["masked_mix"], large, None, "cuda")) == (backend == "cuda")
        cuda_target.check("causal_block", inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_weights_that_do_not_fit_on_chip(cuda_target, dtype):
    cuda_target.check("masked_mix", cuda_target.arguments("masked_mix", Shape(3, 2, 70, 64), dtype))


def test_more_parts_than_are_summed_at_once(cuda_target, shim, monkeypatch):
    pretend_cpu_is_gpu(monkeypatch, multiprocessors=132)
    cuda_target.check("masked_mix", cuda_target.arguments("masked_mix", Shape(75, 2, 1, 2)))


def test_auto_leaves_float64_to_the_reference(cuda_target):
    inputs = cases.arguments("causal_block", PAPER, torch.float64, cuda_target.device)
    cuda_target.check("causal_block", inputs, ops.causal_block)
    with pytest.raises(TypeError, match="but A is float64"):
        cuda_target.operator("causal_block")(*inputs)


def test_sizes_past_the_limit_are_refused(cuda_target):
    with pytest.raises(ValueError, match="takes n up to 32"):
        cuda_target.operator("acyclicity")(torch.zeros(33, 33, device=cuda_target.device))


def test_offsets_past_32_bits(on_gpu):
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB on the GPU")
    A, tail, *weights = (x.detach() for x in on_gpu.arguments("causal_block", PAPER, torch.bfloat16))
    eps = tail.new_zeros((1 << 27) + 64, 4, 4)
    eps[-64:] = tail
    found, expected = (on_gpu.operator("causal_block")(A, x, *weights)[1][-64:] for x in (eps, tail))
    accuracy.assert_close([found], [expected], torch.bfloat16)
