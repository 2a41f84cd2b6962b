"""The causal operators. `A[j, i] != 0` means that j causes i.

Each also takes one leading axis G on all its arguments, for G independent graphs. `backend` is "auto",
"reference", "cpu", "triton" or "cuda"; a named backend runs or raises.
"""

from collections.abc import Sequence

from torch import Tensor

from cvae_fast.ops import structural
from cvae_fast.ops.dispatch import call
from cvae_fast.ops.problem import ACYCLICITY, CAUSAL_BLOCK, CAUSAL_SOLVE, MASKED_MIX

__all__ = ["acyclicity", "causal_block", "causal_solve", "masked_mix", "structural_solve"]


def causal_solve(A: Tensor, eps: Tensor, *, backend: str = "auto") -> Tensor:
    """z = (I − Aᵀ)⁻¹ ε, for A `[n,n]` and eps `[B,n,d]`. A singular system gives non-finite numbers."""
    return call(CAUSAL_SOLVE, (A, eps), None, backend)[0]


def acyclicity(A: Tensor, scale: float | None = None, *, backend: str = "auto") -> Tensor:
    """H(A) = tr((I + scale·A∘A)ⁿ) − n, which is zero exactly when A is a DAG. `scale` defaults to 1/n."""
    return call(ACYCLICITY, (A,), scale, backend)[0]


def masked_mix(
    A: Tensor, z: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, *, backend: str = "auto"
) -> Tensor:
    """Each concept from its parents: y[:, i] = elu(Σⱼ A[j,i] z[:, j] @ w1[i,j] + b1[i]) @ w2[i] + b2[i].

    z is `[B,n,d]`; w1 is `[n,n,d,H]`, or `[n,1,d,H]` to give all parents the same weights; b1 is `[n,H]`;
    w2 is `[n,H,d_out]`; b2 is `[n,d_out]`. The result is `[B,n,d_out]`.
    """
    return call(MASKED_MIX, (A, z, w1, b1, w2, b2), None, backend)[0]


def causal_block(
    A: Tensor,
    eps: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor,
    b2: Tensor,
    scale: float | None = None,
    *,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """`z = causal_solve(A, eps)`, `masked_mix(A, z, ...)` and `acyclicity(A, scale)` as one autograd node."""
    z, y, h = call(CAUSAL_BLOCK, (A, eps, w1, b1, w2, b2), scale, backend)
    return z, y, h


def structural_solve(
    parents: Sequence[Sequence[int]],
    x: Tensor,
    fixed: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor,
    b2: Tensor,
    *,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Solves a nonlinear structural causal model in one sweep. Each concept comes after its `parents`.

    y[:, i] = elu(Σ over the edges e = (j → i) of z[:, j] @ w1[e] + b1[i]) @ w2[i] + b2[i]
    z[:, i] = x[:, i] where fixed[:, i], and elsewhere y[:, i, :d] + (1 + 0.9·elu(y[:, i, d])) · x[:, i]

    So x `[B,n,d]` holds the values of the `fixed` `[B,n]` concepts, and the noise of the others. w1 is `[E,d,H]`, with
    the edges as `parents` lists them; b1 is `[n,H]`; w2 is `[n,H,d+1]`; b2 is `[n,d+1]`. Returns z and y `[B,n,d+1]`.
    """
    z, y = structural.call(tuple(map(tuple, parents)), (x, fixed, w1, b1, w2, b2), backend)
    return z, y
