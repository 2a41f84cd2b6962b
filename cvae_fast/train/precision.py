"""Mixed precision with two launches for all the weights' casts, where autocast has two for each."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_PRODUCTS = (torch.conv2d, torch.nn.functional.linear, torch.baddbmm)


class NarrowWeights(TorchFunctionMode):
    """While it is entered, products under autocast get bfloat16 copies in place of these `weights`."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self._copies = dict(zip(map(id, weights), _Narrowed.apply(*weights), strict=True))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and args and torch.is_autocast_enabled(args[0].device.type):
            args = [self._copies.get(id(x), x) for x in args]
        return func(*args, **(kwargs or {}))


class _Narrowed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(_as(weights, torch.bfloat16))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        widened = iter(_as([x for x in grads if x is not None], torch.float32))
        return tuple(None if x is None else next(widened) for x in grads)


def _as(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(x, dtype=dtype) for x in tensors]
    if copies:
        torch._foreach_copy_(copies, [*tensors])
    return copies
