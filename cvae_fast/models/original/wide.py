"""The five layers that hold all but 1% of the weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cvae_fast.ops import wide


class WideLinear(nn.Linear):
    """A linear layer that can hand its gradient to `original.Adam` as two thin factors."""

    precision = torch.float32  # of the products; the weights stay as they are
    # None, unless that optimiser has the layer: then each backward's (output gradient [rows,B], input [B,columns]).
    factors: list[tuple[Tensor, Tensor]] | None = None

    def forward(self, input: Tensor) -> Tensor:
        return averaged([self], [input])

    def __getstate__(self) -> dict[str, Any]:
        """A copy does not belong to the optimiser."""
        return super().__getstate__() | {"factors": None}


def averaged(layers: Sequence[WideLinear], inputs: Sequence[Tensor]) -> Tensor:
    """The mean of layers[i](inputs[i]), accumulated as one product."""
    for layer, x in zip(layers, inputs, strict=True):
        if x.dim() != 2 or x.shape[1] != layer.in_features:
            raise ValueError(f"expected inputs [B, {layer.in_features}], got {list(x.shape)}")
    weights = [layer.weight for layer in layers]
    bias, thin = torch.stack([layer.bias for layer in layers]).mean(0), [x.to(weights[0].dtype) for x in inputs]
    if len(layers) > 1:  # dividing the result would be two more passes over all the pixels
        thin = [x / len(layers) for x in thin]
    return _Summed.apply(layers, bias, *thin, *weights)


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layers: Sequence[WideLinear], bias: Tensor, *tensors: Tensor) -> Tensor:
        ctx.layers = layers
        ctx.save_for_backward(*tensors)
        out = bias[:, None].repeat(1, len(tensors[0]))
        for layer, x in zip(layers, tensors, strict=False):
            wide.add_forward(layer.weight, wide.transposed(x), out, layer.precision)
        return wide.transposed(out)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        count, grads = len(ctx.layers), wide.transposed(grad)
        tensors, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        results: list[Tensor | None] = [None for _ in tensors]
        for i, layer in enumerate(ctx.layers):
            if needed[i]:
                results[i] = wide.input_gradient(tensors[count + i], grads, layer.precision)
            if needed[count + i] and layer.factors is None:
                results[count + i] = grads @ tensors[i]
            elif needed[count + i]:
                layer.factors.append((grads, tensors[i].detach()))
        return None, grad.sum(0), *results
