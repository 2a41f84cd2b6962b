"""The models that `fit` can train and `load` can open, by name. None is imported until it is asked for."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from cvae_fast.errors import InputError

if TYPE_CHECKING:
    from cvae_fast.models.interface import ConceptModel

DEFAULT = "causalvae"
# These share one backbone and one budget.
COMPARED = {
    DEFAULT: "causal_vae:CausalVAE",
    "causalvae-plain": "causal_vae:PlainCausalVAE",
    "causalvae-paper": "paper:PaperCausalVAE",
    "conditional-vae": "baselines:ConditionalVAE",
    "dc-ign": "baselines:InverseGraphicsNetwork",
    "causalvae-unsup": "baselines:UnsupervisedCausalVAE",
    "beta-vae": "baselines:BetaVAE",
    "ladder-vae": "baselines:LadderVAE",
}
_ALL = COMPARED | {"original": "original.method:AuthorsMethod"}


def named(method: str) -> "type[ConceptModel]":
    if method not in _ALL:
        raise InputError(f"unknown method {method!r}; the methods are {', '.join(_ALL)}")
    return resolve_name(f"cvae_fast.models.{_ALL[method]}")
