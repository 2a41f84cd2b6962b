"""The one tolerance table, and the comparison with the float64 definition that uses it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# The largest error and the RMS error, as shares of the expected tensor's largest and RMS magnitude.
TOLERANCES = {
    torch.float64: (1e-11, 1e-12),
    torch.float32: (1e-4, 3e-5),
    torch.float16: (6e-3, 3e-3),
    torch.bfloat16: (4e-2, 2e-2),
}


def as_tuple(outputs: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


def upstream_gradients(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The same numbers whatever the outputs' dtype, since bfloat16 holds them exactly."""
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(x.shape, generator=generator) + 0.5).bfloat16().to(x.device, x.dtype) for x in outputs]


def outputs_and_gradients(function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    outputs = as_tuple(function(*inputs))
    return [*(x.detach() for x in outputs), *torch.autograd.grad(outputs, inputs, upstream_gradients(outputs))]


def in_float64(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [x.detach().double().requires_grad_() for x in inputs]


def assert_close(actual: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> None:
    largest, rms = TOLERANCES[dtype]
    for position, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        if found.shape != wanted.shape:
            raise AssertionError(f"result {position} has shape {found.shape}, not {wanted.shape}")
        if wanted.numel() == 0:
            continue
        error = found.detach().double() - wanted.detach().double()
        for norm, tolerance in ((torch.inf, largest), (2, rms)):
            size, scale = (torch.linalg.vector_norm(x.detach().double(), norm) for x in (error, wanted))
            if not size <= tolerance * scale:
                raise AssertionError(f"result {position}: {norm}-norm error {size / scale:.2e} exceeds {tolerance}")
