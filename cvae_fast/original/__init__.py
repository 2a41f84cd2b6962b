"""The authors' CausalVAE (Yang et al., 2021) on our operators: change one import, and keep your checkpoints."""

from cvae_fast.models.original.network import CausalVAE
from cvae_fast.models.original.training import Adam, Trainer

__all__ = ["Adam", "CausalVAE", "Trainer"]
