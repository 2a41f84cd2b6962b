"""The models that `fit` can train and `load` can open, by name."""

from cvae_fast.errors import InputError
from cvae_fast.models import baselines
from cvae_fast.models.causal_vae import CausalVAE, PlainCausalVAE
from cvae_fast.models.interface import ConceptModel
from cvae_fast.models.original.method import AuthorsMethod
from cvae_fast.models.paper import PaperCausalVAE

DEFAULT = "causalvae"
# These share one backbone and one budget.
COMPARED: dict[str, type[ConceptModel]] = {
    DEFAULT: CausalVAE,
    "causalvae-plain": PlainCausalVAE,
    "causalvae-paper": PaperCausalVAE,
    "conditional-vae": baselines.ConditionalVAE,
    "dc-ign": baselines.InverseGraphicsNetwork,
    "causalvae-unsup": baselines.UnsupervisedCausalVAE,
    "beta-vae": baselines.BetaVAE,
    "ladder-vae": baselines.LadderVAE,
}
METHODS = COMPARED | {"original": AuthorsMethod}


def named(method: str) -> type[ConceptModel]:
    if method not in METHODS:
        raise InputError(f"unknown method {method!r}; the methods are {', '.join(METHODS)}")
    return METHODS[method]
