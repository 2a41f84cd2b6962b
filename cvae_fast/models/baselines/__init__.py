"""The methods that the paper compares with, on our backbone. docs/comparison.md describes each."""

from cvae_fast.models.baselines.supervised import ConditionalVAE, InverseGraphicsNetwork
from cvae_fast.models.baselines.unsupervised import BetaVAE, LadderVAE, UnsupervisedCausalVAE

__all__ = ["BetaVAE", "ConditionalVAE", "InverseGraphicsNetwork", "LadderVAE", "UnsupervisedCausalVAE"]
