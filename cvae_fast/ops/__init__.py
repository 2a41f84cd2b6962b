"""The causal operators. `A[j, i] != 0` means that j causes i.

Each also takes one leading axis G on all its arguments, for G independent graphs. `backend` is "auto",
"reference", "cpu", "triton" or "cuda"; a named backend runs or raises.
"""

from torch import Tensor

from cvae_fast.ops.dispatch import call
from cvae_fast.ops.problem import ACYCLICITY, CAUSAL_BLOCK, CAUSAL_SOLVE, MASKED_MIX

__all__ = ["acyclicity", "causal_block", "causal_solve", "masked_mix"]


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
